"""Execute a run: a loop over `Learner.learn` and `save`, from wherever its folder left off."""

import os
import time
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from ..checkpoint.folder import RESULTS
from ..data.paths import match_whole_name
from ..engine.distributed import Distributed
from ..evaluation.matrix import format_results
from ..messages import MiniclError, log
from ..methods import Method
from ..training.prepare import PreparedTask
from ..utils.files import read_json
from . import tensorboard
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
    Repeating a call resumes it.
    """
    options |= {"tasks": tasks, "method": method}
    values = {name: value for name, value in options.items() if value is not None}
    dist = Distributed(values.pop("distributed", "WORLD_SIZE" in os.environ))
    with ExitStack() as stack:
        try:
            return Run(set_up(values, dist, stack), stack).execute()
        except Stopped as stop:
            message = f"Stopped by signal {stop.number}. The same call resumes."
            raise KeyboardInterrupt(message) from None


class Run:
    def __init__(self, setup: Setup, stack: ExitStack) -> None:
        self.plan, self.folder, self.learner = setup.plan, setup.folder, setup.learner
        self.work, self.stack = setup.work, stack
        self.history, self.dist = setup.learner.history, setup.learner.network.dist
        self.last_report = time.monotonic()

    def execute(self) -> dict[str, Any]:
        forgotten = None if self.plan.forget is None else self.forget(self.plan.forget)
        if self.plan.dry_run:
            return self.learner.results()
        self.dist.on_main(self.lock)
        if self.plan.overwrite or forgotten:
            self.dist.on_main(lambda: tensorboard.remove_curves(self.folder.path, forgotten))
        if not self.work and self.plan.forget is None and not self.plan.amends:
            log.info(f"{self.folder.path} has already learned these tasks.")
        while self.work:
            self.learn(self.work.pop(0))
            if self.work:
                is_due = time.monotonic() - self.last_report > SECONDS_BETWEEN_REPORTS
                self.save(outputs=is_due or len(self.history.manifest.stages) <= FEW_STAGES)
        return self.save(outputs=True)

    def lock(self) -> None:
        """Lock a new folder. One that held a run was locked before it was read."""
        if not self.folder.is_locked:
            self.stack.enter_context(self.folder.locked())
            if self.folder.has_run:
                raise MiniclError(
                    f"Another run has just started in {self.folder.path}. Use another --out."
                )

    def forget(self, name: str) -> str | None:
        """Forget a task in memory, and return its full name."""

        def is_in_outputs() -> bool:
            path = self.folder.path / RESULTS
            names = read_json(path).get("tasks", []) if path.exists() else []
            return match_whole_name(name, names) is not None

        before = self.learner.tasks
        if match_whole_name(name, before) is None and self.dist.on_main(is_in_outputs):
            return None  # the same command was killed between its checkpoint and its outputs
        self.learner.forget(name)
        (forgotten,) = set(before) - set(self.learner.tasks)
        return forgotten

    def learn(self, prepared: PreparedTask) -> None:
        manifest = self.history.manifest
        if prepared.is_more:
            log.info(f"More data for {prepared.name}")
        else:
            done = len(manifest.tasks)
            log.info(f"Task {done + 1} of {done + len(manifest.planned)}: {prepared.name}")
        with ExitStack() as stack:
            self.learner.learn(prepared, Checkpointer(self, prepared, stack))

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
        if kind == "task_begin":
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
