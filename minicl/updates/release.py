"""The release check, which keeps a stage only if no old or watched task loses too much."""

from typing import Any

from ..core.messages import MiniclError, join_first, warn
from ..evaluation.matrix import weighted_mean
from ..evaluation.scoring import score_stage, score_untrained
from ..evaluation.standing import Standing, changes, last_changes, standing
from ..store.run import Run


class UpdateRejected(MiniclError):
    """An update lost more than `max_drop` allows. `summary` has its scores and changes."""

    def __init__(self, message: str, summary: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.summary = summary


def score_before(run: Run) -> None:
    """Score all that the next stage could harm, whatever `--score` says."""
    manifest = run.manifest
    if manifest.stages:
        score_stage(run, (*manifest.tasks, *manifest.watched))
    else:
        score_untrained(run, manifest.watched)
    scored = standing(run.manifest)
    if untested := [x.name for x in manifest.tasks if x.name not in scored]:
        warn(f"--max-drop cannot protect {join_first(untested)}: there are no test rows.")


def check_release(run: Run, max_drop: float) -> None:
    """Score the last stage, and raise `UpdateRejected` if a task has fallen."""
    score_stage(run, (*run.manifest.tasks, *run.manifest.watched))
    manifest = run.manifest
    falls = [
        f"{name!r} fell {change}"
        for name, change in last_changes(manifest).items()
        if -change.points > max_drop
    ]
    if falls:
        before = standing(manifest, len(manifest.stages) - 1)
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
