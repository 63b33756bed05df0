"""Read a saved run for `Learner.load`, and check that it can be opened as asked."""

import os
from collections.abc import Mapping
from typing import Any

from .core.distributed import Distributed
from .core.messages import MiniclError
from .core.methods import Method
from .core.utils.options import names_of
from .inference.routing import find_stage
from .settings import Settings
from .store.folder import RunFolder
from .store.history import History
from .store.manifest import Manifest


def read_history(
    run: RunFolder, dist: Distributed, after: str | int | None, keep_progress: bool
) -> History:
    """Return a run's history up to the stage `after`, or all of it."""

    def stage_count(manifest: Manifest) -> int:
        names = [stage.name for stage in manifest.stages]
        return len(names) if after is None else find_stage(after, names)

    history = dist.on_main(lambda: History.read(run, stage_count))
    history.go_back_to(stage_count(history.manifest), keep_progress=keep_progress)
    return history


def check_can_open(
    history: History,
    model: str | os.PathLike | None,
    method: Method | None,
    settings: Mapping[str, Any],
) -> None:
    old, source = history.manifest, history.store.source
    if old.has_own_method and method is None:
        raise MiniclError(
            f"{source} was saved with a {old.method} object, and holds no code. "
            f"Pass a new one as method=, or name it with --method FILE.py:{old.method}."
        )
    if model is None and os.path.isabs(old.model) and not os.path.isdir(old.model):
        raise MiniclError(
            f"The run's base model is no longer at {old.model}. Give its place with --model."
        )
    for name in names_of(Settings, "fixed"):
        trained_with = getattr(old.settings, name)
        if settings[name] != trained_with:
            raise MiniclError(
                f"{source} was trained with {name} {trained_with}, which cannot be changed."
            )
