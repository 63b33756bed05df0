"""Find the task or the stage that a user names."""

from collections.abc import Callable, Sequence

from ..core.messages import MiniclError
from ..data.files.paths import match_name, match_whole_name
from .manifest import TaskRecord


def find_task(name: str, records: Sequence[TaskRecord], is_whole: bool = False) -> TaskRecord:
    """With `is_whole`, as for a command that changes the task, a prefix is not enough."""
    names = [record.name for record in records]
    return records[find_name(name, names, match_whole_name if is_whole else match_name)]


def find_stage(after: str | int, names: list[str]) -> int:
    """Return a stage's number, from 1. A name means its task's last stage, even if it is digits."""
    is_digits = isinstance(after, str) and after.isdecimal() and match_name(after, names) is None
    if type(after) is not int and not is_digits:
        return find_name(str(after), names) + 1
    if not 1 <= int(after) <= len(names):
        raise MiniclError(f"There is no stage {after}. The run has {len(names)}, counted from 1.")
    return int(after)


def find_name(
    name: str, names: list[str], match: Callable[[str, list[str]], int | None] = match_name
) -> int:
    index = match(name, names) if isinstance(name, str) else None
    if index is None:
        known = ", ".join(names) or "none yet"
        raise MiniclError(f"{name!r} does not name one learned task. The tasks are: {known}.")
    return index
