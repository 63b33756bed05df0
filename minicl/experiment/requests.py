"""The tasks that a command names, each with the settings that hold for it alone."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..core.messages import MiniclError
from ..core.utils.options import flag, refuse_unknown
from ..data.task import Task
from ..settings import TASK_SETTINGS
from .commands import OPTION_NAMES, READING

MOST_TASKS = 1000


@dataclass(frozen=True)
class Request:
    """A task that a command names, and the settings that hold for it alone."""

    source: str | Task
    own: Mapping[str, Any] = field(default_factory=dict)
    name: str | None = None

    @classmethod
    def of(cls, item: Any) -> "Request":
        """Convert a task, a path, or a mapping with a `path` or a `task`."""
        own = dict(item) if isinstance(item, Mapping) else {"path": item}
        source = own.pop("path", own.pop("task", None))
        name = own.pop("name", None)
        if not isinstance(source, str | os.PathLike | Task):
            raise MiniclError(
                f"A task is a Task, a path, or a table with a `path`, not {item!r:.80}."
            )
        allowed = [*READING, *TASK_SETTINGS]
        for key in own:
            if key in OPTION_NAMES and key not in allowed:
                raise MiniclError(
                    f"{key} holds for the whole run, so the task {source} cannot have its own."
                )
        refuse_unknown(own, allowed)
        return cls(source if isinstance(source, Task) else os.fspath(source), own, name)

    @property
    def asked_as(self) -> str:
        return self.source.name if isinstance(self.source, Task) else self.source


def requests_of(key: str, value: Any) -> list[Request]:
    """Convert the value of `tasks`, `add` or `watch`."""
    is_one = isinstance(value, str | Mapping) or not isinstance(value, Iterable)
    requests = [Request.of(item) for item in ([value] if is_one else value)]
    if not 0 < len(requests) <= MOST_TASKS:
        raise MiniclError(f"{flag(key)} takes from 1 to {MOST_TASKS} tasks, not {len(requests)}.")
    return requests
