"""One stage: check a task, train on it, and record it. `loop.py` calls these steps in order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from ..core.messages import MiniclError, log
from ..core.training.trainer import TrainerState
from ..data.cleaning import cleaned
from ..data.example import fingerprint
from ..data.task import Task
from ..general.examples import add_prompts
from ..general.writing import general_examples
from ..head.learning import check_head, learn_head
from ..inference.answering import answer
from ..inference.router import teach_router
from ..inference.routing import Route
from ..preparing import PreparedTask, define, join, prepare
from ..privacy.trainer import PrivateTrainer, make_trainer, plan_budget
from ..settings import TaskSettings
from ..store.manifest import Delivery, Progress, Stage, TaskRecord
from ..store.run import Run
from ..updates.rehearsal import more_data, record_after
from .cost import Stopwatch, time_and_memory


def prepare_stage(
    run: Run, tasks: Sequence[Task], settings: TaskSettings, into: TaskRecord | None = None
) -> PreparedTask:
    """Check and tokenize a task, more data for the task `into`, or all tasks of `joint`."""
    check_can_learn(run, tasks, into)
    training, rehearsed = settings.training, list[Any]()
    if into:
        more, rehearsed = more_data(run.history, into, tasks[0], training)
        tasks = [more]
    elif not training.is_private:
        tasks = list(map(cleaned, tasks))
    parts = [prepare(task, settings, run.network.vocabulary, rehearsed) for task in tasks]
    prepared = join(parts) if run.method.learns_jointly else replace(parts[0], is_more=bool(into))
    check_head(run, prepared, into)
    if training.is_private:
        plan_budget(run.network, prepared)
    return prepared


def check_can_learn(run: Run, tasks: Sequence[Task], into: TaskRecord | None) -> None:
    method, learned = run.method, run.manifest.branches
    is_right_count = len(tasks) == 1 or (tasks and method.learns_jointly)
    if not is_right_count or not all(isinstance(task, Task) for task in tasks):
        raise MiniclError(
            "learn takes one Task(name, train=[(prompt, answer), ...]), "
            "or a list of them for joint."
        )
    if method.learns_jointly and learned:
        raise MiniclError(
            f"The method {run.manifest.method} learns once, from all tasks: "
            "give a new Learner the whole list."
        )
    name = tasks[0].name
    if method.uses_one_branch and not into and name in learned:
        raise MiniclError(
            f"{name!r} already has its branch. To train that further, give into={name!r}. "
            "To learn it anew, call forget first."
        )
    if run.lacks_memory:
        raise MiniclError(
            "This model cannot learn more: an official checkpoint, or a run as it was after "
            "an earlier task, lacks the subspace memory that protects old tasks."
        )


def describe(run: Run, task: Task, settings: TaskSettings) -> TaskRecord:
    """Return what a run stores about a task. None of it depends on private training data."""
    splits = {name: fingerprint(getattr(task, name)) for name in ("train", "dev", "test")}
    task, definition = define(task, settings, run.network.vocabulary)
    test = run.history.store.put_examples("test", task.test)
    record = TaskRecord(task.name, definition, task.options, settings.training, test)
    record = replace(record, deliveries=(Delivery(len(task.test), task.held_out),))
    if settings.training.is_private:
        return replace(record, test_fingerprint=splits["test"])
    fingerprints = splits | {"held_out": task.held_out}
    return replace(record, baseline=task.baseline(), fingerprints=fingerprints)


class OpenStage:
    """Begins or resumes a stage. Iterate over `steps()`, and then call `finish()`."""

    def __init__(
        self, run: Run, prepared: PreparedTask, may_checkpoint: bool, max_drop: float | None = None
    ) -> None:
        self.run, self.prepared, self.max_drop = run, prepared, max_drop
        training, progress = prepared.training, run.manifest.progress
        names = tuple(task.name for task in prepared.tasks)
        if progress and progress.stage.tasks != names:
            raise MiniclError(
                f"{progress.stage.name!r} is unfinished. Learn that first, or load without resume."
            )
        is_new = not (prepared.is_more and run.method.uses_one_branch)
        self.stage = Stage(prepared.name, names, training, is_new, prepared.data, code=run.code)
        self.into = None if is_new else run.manifest.branch_of(prepared.name)
        used = progress.stage.cost.get("fast_paths", ()) if progress else ()
        run.network.tuning.fast.used = set(used)

        if prepared.tokenizer.is_chatting:  # later changes to the model's files must not move it
            run.network.tokenizer.kept_template = run.network.tokenizer.chat_template()[0]
            run.history.change(chat_template=run.network.tokenizer.kept_template)

        extra_loss = None
        if training.has_general:
            if run.kept_prompts:
                add_prompts(run.history, run.kept_prompts)
            general = general_examples(run, to_train=bool(training.base_kl))
            if training.base_kl:
                extra_loss = general.extra_loss(run.network, training.base_kl, training.batch_size)

        # A copy of the backbone for each task is too much to hold for a save that may never come.
        stages, self.origin = run.manifest.stages, run.history.origin
        is_missing = not (stages[-1].weights if stages else run.manifest.initial)
        self.drops_weights = is_missing and run.method.trains_backbone and not run.manifest.run
        if is_missing and (may_checkpoint or not self.drops_weights):
            run.store_weights()

        saved, self.lines = self.resume(progress) if progress else (None, [])
        self.stopwatch = Stopwatch(sum(line.get("seconds", 0) for line in self.lines))
        if saved is None:
            teach_router(run, prepared, self.into)
        self.trainer = None
        if not training.head:  # which is learned in one go
            run.network.set_dropout(training.dropout, training.lora_dropout)
            self.trainer = make_trainer(
                run.network,
                prepared,
                saved=saved,
                into=self.into,
                rehearsed=prepared.rehearsed,
                dev_score=self.dev_score if prepared.dev else None,
                extra_loss=extra_loss,
                codec=prepared.tokenizer.codec,
            )
        self.total_steps = self.trainer.total_steps if self.trainer else 0

    def resume(self, progress: Progress) -> tuple[TrainerState, list[dict]]:
        """Load the unfinished stage's weights, and return its trainer's state and its log."""
        store = self.run.history.store
        self.run.load_weights(store.weights_after(self.run.manifest.begun_stages), progress.memory)
        log.info(f"Resuming after step {progress.position['step']}.")
        saved = progress.position, store.get_tensors(progress.trainer)
        return saved, store.get_json(progress.stage.log, [])

    def dev_score(self, branch: int) -> float:
        scores: list[float] = []
        for definition, examples in self.prepared.dev:
            tokenizer = definition.tokenizer(self.run.network.vocabulary).for_prompt(examples[0])
            prompts = [pair.prompt for pair in tokenizer.encode(examples, None, answers=False)]
            route = Route(None, branch, tokenizer, list(range(len(examples))), examples, prompts)
            ranked = definition.labels if definition.ranks_labels else None
            labels = [definition.spellings.of(label)[0] for label in ranked or ()]
            answers = answer(self.run, [route], labels_of={route: labels}.get)
            meanings = [definition.spellings.meaning(each.text) or "" for each in answers]
            scores += map(definition.score, examples, meanings)
        return fmean(scores)

    def steps(self) -> Iterator[dict[str, Any]]:
        for line in self.trainer.steps() if self.trainer else ():
            self.lines.append(line)
            yield line

    def record_progress(self) -> None:
        """Put all that resuming needs into the history."""
        assert self.trainer
        run, store = self.run, self.run.history.store
        position, tensors = self.trainer.state()
        weights, memory = run.put_state(*run.split_state(), run.manifest.stages)
        log_file = store.put_json("log", self.lines)
        stage = replace(self.stage, weights=weights, log=log_file, log_lines=len(self.lines))
        if used := run.network.tuning.fast.used:
            stage = replace(stage, cost={"fast_paths": sorted(used)})
        tokenization = self.prepared.tokenizer.settings
        trainer = store.put_tensors("trainer", tensors)
        run.history.set_progress(
            Progress(stage, tokenization, memory, trainer, position, self.max_drop)
        )

    def finish(self) -> None:
        """End the training, and add the stage to the history."""
        run, prepared, trainer, head = self.run, self.prepared, self.trainer, None
        if trainer:
            trainer.finish()
        else:
            head = learn_head(run, prepared, self.into)
        weights = trainer.weights.values() if trainer else ()
        stage = replace(self.stage, cost={"trained_parameters": sum(x.numel() for x in weights)})
        if isinstance(trainer, PrivateTrainer):
            stage = replace(stage, privacy=trainer.budget)
        else:  # in private training, these would reveal the examples' lengths
            stage.cost.update(time_and_memory(run.network, self.stopwatch.seconds()))

        if self.drops_weights and run.history.origin == self.origin:  # no checkpoint has them
            run.history.set_weights(None, run.manifest.memory)
        records = [
            record_after(run.history, describe(run, task, prepared.settings), task, prepared, head)
            for task in prepared.tasks
        ]
        run.history.add_stage(stage, self.lines, records)
        run.history.add_fast_paths(run.network.tuning.fast.used)
