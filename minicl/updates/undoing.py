"""Take back a run's last stage."""

from ..general.examples import remove_examples
from ..store.manifest import Stage
from ..store.run import Run


def undo(run: Run) -> Stage:
    """Return the stage. The model and the tasks are then exactly as they were before it."""
    stage = run.history.undo()
    if not stage.relabelled:
        left = len(run.manifest.stages)
        remove_examples(run.history, lambda example: example.added_after >= left)
    run.reload_weights()
    return stage
