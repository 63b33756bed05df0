"""Execute a run: a loop over `Learner.learn` and `save`, from wherever its folder left off."""

import os
import time
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from ..core.distributed import Distributed
from ..core.messages import MiniclError, UpdateRejected, log
from ..core.methods import Method
from ..evaluation.matrix import format_results
from ..evaluation.outputs import write_outputs
from ..evaluation.standing import standing
from ..preparing import PreparedTask
from ..updates.release import summary_of
from . import amend, tensorboard
from .setup import Setup, set_up
from .signals import Stopped, deferred_signals

SECONDS_BETWEEN_SAVES = 300
SECONDS_BETWEEN_PRIVATE_SAVES = 10  # a private step that is lost cannot be repeated
SECONDS_BETWEEN_REPORTS = 30  # once a run has more stages than `FEW_STAGES`
FEW_STAGES = 10


def run(
    tasks: Iterable[Any] | None = None, method: str | Method | None = None, **options: Any
) -> dict[str, Any]:
    """Do what train.py does, with its flags as keywords, and return the content of `results.json`.

        run(["reviews.csv", "tickets.csv"], method="olora", out="run", epochs=3)

    A task is a `Task`, a path, or a dict with a `path` or a `task` and settings of its own.
    Repeating a call resumes it. With `max_drop`, it may raise `UpdateRejected`.
    """
    options |= {"tasks": tasks, "method": method}
    values = {name: value for name, value in options.items() if value is not None}
    dist = Distributed(values.pop("distributed", "WORLD_SIZE" in os.environ))
    with ExitStack() as stack:
        try:
            command = Run(set_up(values, dist, stack), stack)
            results = command.execute()
            return command.summary() if command.plan.json else results
        except Stopped as stop:
            message = f"Stopped by signal {stop.number}. The same call resumes."
            raise KeyboardInterrupt(message) from None


class Run:
    def __init__(self, setup: Setup, stack: ExitStack) -> None:
        self.plan, self.folder, self.learner = setup.plan, setup.folder, setup.learner
        self.setup, self.work, self.stack = setup, setup.work, stack
        self.history, self.dist = setup.learner.history, setup.learner.network.dist
        self.last_report = time.monotonic()
        self.restore = setup.restore
        self.removed: dict[str, int] = {}  # by --forget-rows
        self.first_stage = len(self.history.manifest.stages)  # the index of this command's first

    def execute(self) -> dict[str, Any]:
        forgotten = None
        if self.plan.forget is not None:
            forgotten = amend.forget(self.folder, self.learner, self.plan.forget)
        elif self.plan.relabels:
            amend.relabel(self.plan, self.learner)
        elif self.plan.forget_rows is not None:
            self.removed = amend.forget_rows(self.plan, self.learner, self.setup.given)
        if self.plan.dry_run:
            return self.learner.results()
        self.dist.on_main(self.lock)
        if self.plan.overwrite or forgotten:
            self.dist.on_main(lambda: tensorboard.remove_curves(self.folder.path, forgotten))
        if not self.work and self.plan.trains:
            log.info(f"{self.folder.path} has already learned these tasks.")
        while self.work:
            step = self.work.pop(0)
            if prepared := step if isinstance(step, PreparedTask) else step():
                self.learn(prepared)
            if self.work:
                is_due = time.monotonic() - self.last_report > SECONDS_BETWEEN_REPORTS
                self.save(outputs=is_due or len(self.history.manifest.stages) <= FEW_STAGES)
                self.restore = self.history.snapshot()
        return self.save(outputs=True)

    def summary(self) -> dict[str, Any]:
        """Return the scores, and how this command changed them."""
        manifest, before = self.history.manifest, self.setup.before
        if self.plan.trains or self.plan.relabels:  # a repeated command reports its last stage
            before = standing(manifest, min(self.first_stage, len(manifest.stages) - 1))
        if self.plan.relabels:  # scores on other labels or rows cannot be compared
            before.pop(manifest.stages[-1].name, None)
        if self.plan.forget_rows is not None:
            return summary_of(standing(manifest), standing(manifest)) | {"removed": self.removed}
        return summary_of(before, standing(manifest))

    def lock(self) -> None:
        """Lock a new folder. One that held a run was locked before it was read."""
        if not self.folder.is_locked:
            self.stack.enter_context(self.folder.locked())
            if self.folder.has_run:
                raise MiniclError(
                    f"Another run has just started in {self.folder.path}. Use another --out."
                )

    def learn(self, prepared: PreparedTask) -> None:
        manifest = self.history.manifest
        if prepared.is_more:
            log.info(f"More data for {prepared.name}")
        elif manifest.planned:
            done = len(manifest.tasks)
            log.info(f"Task {done + 1} of {done + len(manifest.planned)}: {prepared.name}")
        else:
            log.info(f"Task {prepared.name}")
        try:
            with ExitStack() as stack:
                callback = Checkpointer(self, prepared, stack)
                self.learner.learn(prepared, callback, max_drop=self.plan.max_drop)
        except UpdateRejected:
            if self.restore:
                self.restore()
            self.history.set_progress(None)
            self.history.plan([])
            self.learner.write(self.folder, False, write_outputs)
            raise

    def save(self, outputs: bool) -> dict[str, Any]:
        self.learner.save(self.folder, self.plan.overwrite, outputs=outputs)
        if outputs:
            self.last_report = time.monotonic()
        results = self.learner.results()
        log.info(format_results(results, final=not self.work))
        return results


class Checkpointer:
    """The callback of one `learn`. It logs steps, saves checkpoints and stops at a signal."""

    def __init__(self, run: Run, prepared: PreparedTask, stack: ExitStack) -> None:
        self.run, self.is_private = run, prepared.training.is_private
        self.last_save, self.total_steps = time.monotonic(), 0
        self.signals: list[int] = []
        self.add_to_curves = None
        if run.plan.tensorboard and run.dist.is_main:
            curves = tensorboard.curves(run.folder.path, prepared.name)
            self.add_to_curves = stack.enter_context(curves)
        self.deferring = stack.enter_context(ExitStack())

    def __call__(self, event: dict[str, Any]) -> None:
        kind = event.pop("event")
        if kind == "task_begin" and event["steps"]:
            self.total_steps = event["steps"]
            self.signals = self.deferring.enter_context(deferred_signals())
            self.save_if(self.is_private or self.run.history.is_new_here(self.run.folder))
        elif kind == "step":
            self.after_step(event)

    def after_step(self, line: dict[str, Any]) -> None:
        run = self.run
        run.dist.on_main(lambda: run.folder.append_log(line))
        if self.add_to_curves:
            self.add_to_curves(line)
        signal = run.dist.all_max(max(self.signals, default=0))
        # The last step is saved because statistics and scoring may take long.
        is_last = line["step"] == self.total_steps
        self.save_if(self.is_due(line["step"]) or is_last or bool(signal))
        if signal:
            raise Stopped(signal)
        if is_last:
            self.deferring.close()  # from here on, a signal stops the run at once

    def is_due(self, step: int) -> bool:
        if self.run.plan.save_every:
            return step % self.run.plan.save_every == 0
        interval = SECONDS_BETWEEN_PRIVATE_SAVES if self.is_private else SECONDS_BETWEEN_SAVES
        return time.monotonic() - self.last_save > interval

    def save_if(self, is_due: bool) -> None:
        if self.run.dist.on_main(lambda: is_due):  # the processes' clocks may disagree
            self.run.learner.checkpoint(self.run.folder, self.run.plan.overwrite)
            self.last_save = time.monotonic()
