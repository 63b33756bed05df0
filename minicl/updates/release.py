"""The release gate, which keeps a stage only if no old or watched task loses too much."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..core.messages import UpdateRejected, join_first, warn
from ..core.network import Network
from ..evaluation.matrix import weighted_mean
from ..evaluation.scoring import score_all
from ..evaluation.standing import Standing, changes, last_changes, standing
from ..store.history import History


@contextmanager
def gated(network: Network, history: History, max_drop: float | None) -> Iterator[None]:
    """Take back the stage that the block adds, and raise `UpdateRejected`, if a task falls."""
    if max_drop is None:
        yield
        return
    score_all(network, history)
    before, restore = standing(history.manifest), history.snapshot()
    if untested := [x.name for x in history.manifest.tasks if x.name not in before]:
        warn(f"--max-drop cannot protect {join_first(untested)}: there are no test rows.")
    try:
        with network.undone_on_error():
            yield
            score_all(network, history)
            check_drops(history, before, max_drop)
    except BaseException as error:
        restore()
        if isinstance(error, UpdateRejected):
            history.set_progress(None)
        raise


def check_drops(history: History, before: Standing, max_drop: float) -> None:
    manifest = history.manifest
    falls = [
        f"{name!r} fell {change}"
        for name, change in last_changes(manifest).items()
        if -change.points > max_drop
    ]
    if falls:
        raise UpdateRejected(
            f"The update of {manifest.stages[-1].name!r} was rejected, and the model is as it was "
            f"before it: {join_first(falls)}, and --max-drop allows {max_drop:g} points.",
            summary_of(before, standing(manifest), is_accepted=False),
        )


def summary_of(before: Standing, after: Standing, is_accepted: bool = True) -> dict[str, Any]:
    """Return what `train.py --json` prints. A change is measured on the rows that both had."""
    found = changes(before, after)
    return {
        "accepted": is_accepted,
        "scores": {name: weighted_mean(parts) for name, parts in after.items()},
        "changes": {name: found[name].points if name in found else None for name in after},
    }
