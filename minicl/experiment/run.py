"""A whole run: a loop over a `Learner`'s `learn` and `save`, from wherever its folder says it stopped."""

import os
import time
from collections.abc import Iterable
from contextlib import ExitStack, nullcontext
from typing import Any

from ..checkpoint.folder import RESULTS
from ..checkpoint.outputs import make_results
from ..data.paths import match_whole_name
from ..engine.distributed import Distributed
from ..evaluation.matrix import format_results
from ..messages import log
from ..methods import Method
from ..training.prepare import PreparedTask
from ..utils.files import read_json
from . import tensorboard
from .setup import Setup
from .signals import Stopped, deferred_signals

SECONDS_BETWEEN_SAVES = 300
SECONDS_BETWEEN_PRIVATE_SAVES = 10  # a private step that is lost cannot be repeated
SECONDS_BETWEEN_REPORTS = 30  # once a run has more stages than `FEW_STAGES`
FEW_STAGES = 10


def run(
    tasks: Iterable[Any] | None = None, method: str | Method | None = None, **options: Any
) -> dict[str, Any]:
    """What train.py does, with its flags as keywords. Returns the content of `results.json`. The same call resumes.

    Each of `tasks`, or of `add`, is a `Task`, a path, or a dict with a `path` or a `task` and settings of its own.
    """
    options |= {"tasks": tasks, "method": method}
    values = {name: value for name, value in options.items() if value is not None}
    dist = Distributed(values.pop("distributed", "WORLD_SIZE" in os.environ))
    with ExitStack() as stack:
        setup = Setup(values, dist, stack)
        try:
            return (
                make_results(setup.learner.history) if setup.plan.dry_run else Run(setup).execute()
            )
        except Stopped as stop:
            raise KeyboardInterrupt(
                f"Stopped by signal {stop.number}. The same call resumes."
            ) from None


class Run:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.plan, self.folder, self.dist = setup, setup.plan, setup.folder, setup.dist
        self.learner, self.history = setup.learner, setup.learner.history
        self.last_report = time.monotonic()

    def execute(self) -> dict[str, Any]:
        self.dist.on_main(self.setup.lock)
        if self.plan.overwrite:
            self.dist.on_main(lambda: tensorboard.remove_curves(self.folder.path))
        if self.plan.forget is not None:
            self.forget(self.plan.forget)
        elif not self.setup.work and not self.plan.amends:
            log.info(f"{self.folder.path} has already learned these tasks.")
        while self.setup.work:
            self.learn(self.setup.work.pop(0))
            if self.setup.work:
                is_due = time.monotonic() - self.last_report > SECONDS_BETWEEN_REPORTS
                self.save(outputs=is_due or len(self.history.manifest.stages) <= FEW_STAGES)
        return self.save(outputs=True)

    def forget(self, name: str) -> None:
        def is_in_outputs() -> bool:  # a kill may have come between the checkpoint and its outputs
            path = self.folder.path / RESULTS
            return (
                path.exists()
                and match_whole_name(name, read_json(path).get("tasks", [])) is not None
            )

        if match_whole_name(name, self.learner.tasks) is not None or not self.dist.on_main(
            is_in_outputs
        ):
            before = self.learner.tasks
            self.learner.forget(name)
            (forgotten,) = set(before) - set(self.learner.tasks)
            self.dist.on_main(lambda: tensorboard.remove_curves(self.folder.path, forgotten))

    def learn(self, prepared: PreparedTask) -> None:
        manifest, every = self.history.manifest, self.plan.save_every
        if prepared.is_more:
            log.info(f"More data for {prepared.name}")
        else:
            done = len(manifest.tasks)
            log.info(f"Task {done + 1} of {done + len(manifest.planned)}: {prepared.name}")
        is_private = prepared.training.dp_epsilon is not None
        interval = SECONDS_BETWEEN_PRIVATE_SAVES if is_private else SECONDS_BETWEEN_SAVES
        last_save, steps, signals = time.monotonic(), 0, list[int]()

        def on_event(event: dict[str, Any]) -> None:
            nonlocal last_save, steps, signals
            kind, signal = event.pop("event"), 0
            if kind == "task_begin":
                signals, steps = stack.enter_context(deferred_signals()), event["steps"]
                is_due = is_private or self.history.is_new_here(self.folder)
            elif kind == "step":
                self.dist.on_main(lambda: self.folder.append_log(event))
                if add_to_curves:
                    add_to_curves(event)
                signal = self.dist.all_max(max(signals, default=0))
                is_due = (
                    event["step"] % every == 0 if every else time.monotonic() - last_save > interval
                )
                # What follows the last step may take long: the method's statistics, and scoring.
                is_due = is_due or bool(signal) or event["step"] == steps
            else:
                return
            if self.dist.on_main(lambda: is_due):
                self.learner.checkpoint(self.folder, self.plan.overwrite)
                last_save = time.monotonic()
            if signal:
                raise Stopped(signal)
            if event.get("step") == steps:
                stack.close()  # from here on, a signal stops the run at once

        has_curves = self.plan.tensorboard and self.dist.is_main
        curves = (
            tensorboard.curves(self.folder.path, prepared.name) if has_curves else nullcontext()
        )
        with curves as add_to_curves, ExitStack() as stack:
            self.learner.learn(prepared, on_event)

    def save(self, outputs: bool) -> dict[str, Any]:
        self.learner.save(self.folder, self.plan.overwrite, outputs=outputs)
        if outputs:
            self.last_report = time.monotonic()
        results = self.learner.results()
        log.info(format_results(results, final=not self.setup.work))
        return results
