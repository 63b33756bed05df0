"""A whole run: tasks in order, each trained, scored and saved, from wherever its folder says it stopped."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from ..checkpoint.folder import LOG, Manifest, RunFolder
from ..data.loading import warn_about_overlap
from ..engine.distributed import Distributed
from ..engine.network import open_model
from ..evaluation.matrix import format_matrix
from ..generation.generate import generate, mean_score
from ..learner import Learner
from ..messages import MiniclError, log, warn
from ..metrics.scores import warn_about_labels
from ..settings import Settings, Training, paper_preset
from ..training.prepare import PreparedTask, join, prepare
from ..training.privacy import make_trainer, plan_budget, refuse_idle_privacy
from ..training.trainer import Trainer
from ..utils.options import value_for_task
from .outputs import versions, write_outputs
from .plan import Plan, data_options, gather_tasks, recorded, refuse_differences, store_task
from .stopping import Stopped, deferred_signals

SECONDS_BETWEEN_SAVES = 300
SECONDS_BETWEEN_PRIVATE_SAVES = 10  # a private step that is lost cannot be repeated


class Run:
    """`values` holds the flags that were given. Making a `Run` checks everything, and `execute` does the work."""

    def __init__(self, values: Mapping[str, Any], dist: Distributed, stack: ExitStack) -> None:
        self.dist, self.stack, self.plan = dist, stack, Plan.among(values)
        self.folder, self.is_locked = RunFolder(self.plan.out), False
        self.is_private = Training.among(values).dp_epsilon is not None
        refuse_idle_privacy(values)
        Settings.among(values)  # a mistake should not wait for a download
        options = data_options(values)
        self.old = dist.on_main(self.open_folder)
        self.compare(recorded(self.plan, options))
        old_run = self.old["run"] if self.old else None
        found = dist.on_main(lambda: gather_tasks(self.plan, options, self.is_private, self.folder, old_run))
        self.tasks, self.entries = [task for task, _ in found], [entry for _, entry in found]
        if self.plan.preset:
            is_t5 = open_model(self.plan.model, dist).is_encoder_decoder
            values = paper_preset(is_t5, {task.layout for task in self.tasks}) | dict(values)
        settings, training = Settings.among(values), Training.among(values)
        self.settings = recorded(self.plan, options, settings, training)
        self.compare(self.settings)
        for name in ("lambda1", "lambda2"):
            value_for_task(name, self.settings[name], len(self.tasks))
        self.learner = Learner(self.plan.model, self.plan.method, distributed=True, **vars(settings))
        self.network = self.learner.network
        if self.old:
            self.learner._check_base(self.old)
        self.run: dict[str, Any] = old_run or {"matrix": [], "snapshots": [], "progress": None}
        self.state = self.old["state"] if self.old else None  # the model after its last whole task
        self.answers: list[list[str] | None] = []  # of the last row, if this process scored it
        self.learned = len(self.run["matrix"])
        self.lessons = self.prepare_lessons(training)
        undo = self.learner.adapters.snapshot()
        self.learner.adapters.grow()  # settings that do not fit the model are found before --overwrite removes anything
        undo()
        self.prompts = []
        for index, task in enumerate(self.tasks):
            where = f"Task {task.name!r}, test" if index >= self.learned else None
            self.prompts.append([pair.prompt for pair in self.network.encoder.encode(task.test, where, answers=False)])
            self.network.encoder.check_context(max(map(len, self.prompts[-1])) + settings.max_target_length)

    def open_folder(self) -> Manifest | None:
        self.folder.check_usable()
        if not self.folder.has_run:
            return None
        if not self.plan.dry_run:
            self.lock()
        if self.plan.overwrite:
            return None
        manifest = self.folder.read()
        if "run" not in manifest:
            raise MiniclError(f"{self.folder.path} was saved from Python. Use another --out, or --overwrite.")
        run = manifest["run"]
        if self.plan.restart_task and run["progress"]:
            if run["settings"]["dp_epsilon"] is not None:
                raise MiniclError("--restart-task would spend the task's privacy budget twice. Resume it instead.")
            run["log_lines"] = max(0, run["log_lines"] - run["progress"]["position"]["step"])
            run["progress"] = None
        self.folder.verify(manifest)
        return manifest if run["matrix"] or run["progress"] else None

    def lock(self) -> None:
        self.stack.enter_context(self.folder.locked())
        self.is_locked = True

    def compare(self, settings: Mapping[str, Any]) -> None:
        if self.old:
            run = self.old["run"]
            refuse_differences(self.folder, run["settings"], settings, len(run["matrix"]) + bool(run["progress"]))

    def prepare_lessons(self, training: Training) -> list[PreparedTask]:
        lessons = []
        for task in self.tasks[self.learned :]:
            lessons.append(prepare(task, training, self.network.encoder))
            warn_about_labels(task.metric, (answer for example in task.test for answer in example.answers), task.name)
            if self.is_private:
                plan_budget(self.network, lessons[-1])
            else:
                warn_about_overlap(task)
        return [join(lessons)] if lessons and self.learner.adapters.method.learns_jointly else lessons

    def execute(self) -> None:
        self.run |= {"tasks": self.entries, "settings": self.settings, "versions": versions(self.network)}
        lost_steps = self.dist.on_main(self.start)
        self.score_untrained()
        saved = self.restore(lost_steps)
        for lesson in self.lessons:
            log.info(f"Task {len(self.run['matrix']) + 1} of {len(self.tasks)}: {lesson.name}")
            trainer, saved = make_trainer(self.network, lesson, saved), None
            self.train(trainer)
            self.learner._finish(trainer)
            del trainer
            count = len(self.tasks) if self.learner.adapters.method.learns_jointly else len(self.run["matrix"]) + 1
            self.run["matrix"] += [[None] * (row + 1) for row in range(len(self.run["matrix"]), count)]
            self.score_last_row(everything=self.plan.score == "all" or count == len(self.tasks))
            self.dist.on_main(self.save_task)
        if not self.lessons:
            log.info(f"{self.folder.path} has already learned these tasks.")
            if None in self.run["matrix"][-1]:
                self.score_last_row(everything=True)
            self.dist.on_main(self.publish)

    def start(self) -> int:
        """Makes the folder agree with its last checkpoint. Returns how many private steps were lost."""
        if not self.is_locked:
            self.lock()
            if self.folder.has_run:
                raise MiniclError(f"Another run has just started in {self.folder.path}. Use another --out.")
        if self.old:
            # A private step counts once it is in the log, which is written before anything else shows its result.
            lines = self.folder.cut_log(None if self.is_private else self.run["log_lines"])
            if lines < self.run["log_lines"]:
                lost = f"{self.folder.path / LOG} has lost {self.run['log_lines'] - lines} lines"
                if self.is_private and self.run["progress"]:
                    raise MiniclError(f"{lost}, and it counts the private steps spent. Restore it from a copy.")
                warn(f"{lost}. Only the loss curves depend on them.")
            lost_steps = max(0, lines - self.run["log_lines"])
            if self.lessons and self.run["matrix"]:  # it now says that the run is not complete
                write_outputs(self.folder, self.old, self.tasks)
            return lost_steps
        with self.folder.writing():
            self.folder.remove_outputs()
        self.state = self.learner._put_state(self.folder)
        self.commit()
        return 0

    def score_untrained(self) -> None:
        for index, (task, entry) in enumerate(zip(self.tasks, self.entries)):
            if "untrained" not in entry:
                answers = [] if self.plan.skip_untrained else generate(self.network, self.prompts[index], None)
                entry["untrained"] = mean_score(task.metric, task.test, answers) if answers else None

    def restore(self, lost_steps: int) -> tuple[dict, dict[str, torch.Tensor]] | None:
        if not self.old:
            return None
        progress = self.run["progress"]
        self.learner._restore(self.folder, (progress or self.old)["state"], self.old["tasks"], self.old["privacy"])
        if not progress:
            return None
        position = progress["position"] | {"step": progress["position"]["step"] + lost_steps}
        if lost_steps:
            warn(f"{lost_steps} private steps were not saved. They count as spent, and are not repeated.")
        log.info(f"Resuming after step {position['step']}.")
        return position, self.dist.on_main(lambda: self.folder.get_tensors(progress["trainer"]))

    def train(self, trainer: Trainer) -> None:
        every, last_save = self.plan.save_every, time.monotonic()
        interval = SECONDS_BETWEEN_PRIVATE_SAVES if self.is_private else SECONDS_BETWEEN_SAVES

        def after_step(record: dict[str, Any], must_stop: bool) -> None:
            nonlocal last_save
            self.folder.append_log(record)
            is_due = record["step"] % every == 0 if every else time.monotonic() - last_save > interval
            if is_due or must_stop or record["step"] == trainer.total_steps:
                self.save_progress(trainer)
                last_save = time.monotonic()

        with deferred_signals() as signals:
            if self.is_private:
                self.dist.on_main(lambda: self.save_progress(trainer))
            for record in trainer.steps():
                signal = self.dist.all_max(max(signals, default=0))
                self.dist.on_main(lambda: after_step(record, bool(signal)))  # noqa: B023
                if signal:
                    raise Stopped(signal)

    def score_last_row(self, everything: bool) -> None:
        row = self.run["matrix"][-1]
        self.answers = [None] * len(row)
        self.run["gates"] = [None] * len(row)
        for index in range(0 if everything else len(row) - 1, len(row)):
            task, hint = self.tasks[index], self.learner._hint(self.tasks[index].name)
            self.answers[index] = answers = generate(self.network, self.prompts[index], hint)
            row[index] = mean_score(task.metric, task.test, answers)
            with torch.no_grad():
                gates = self.network.gates(self.prompts[index], hint)
            self.run["gates"][index] = None if gates is None else gates.mean(0).tolist()

    def save_progress(self, trainer: Trainer) -> None:
        position, tensors = trainer.state()
        files = {"state": self.learner._put_state(self.folder), "trainer": self.folder.put_tensors("trainer", tensors)}
        self.run["progress"] = files | {"position": position}
        self.commit()

    def save_task(self) -> None:
        self.state = self.learner._put_state(self.folder)
        self.run["snapshots"].append(self.state["weights"])
        self.run["progress"] = None
        self.publish()

    def publish(self) -> None:
        if self.answers:
            self.run["answers"] = self.folder.put_json("answers", self.answers)
        write_outputs(self.folder, self.commit(), self.tasks)
        names, untrained = [task.name for task in self.tasks], [entry["untrained"] for entry in self.entries]
        log.info(format_matrix(names, self.run["matrix"], None if self.plan.skip_untrained else untrained))

    def commit(self) -> Manifest:
        for task, entry in zip(self.tasks, self.entries):
            entry["test"] = entry.get("test") or store_task(self.folder, task)
        self.run["log_lines"] = self.folder.sync_log()
        manifest = self.learner._describe() | {"state": self.state, "run": self.run}
        self.folder.commit(manifest)
        return manifest
