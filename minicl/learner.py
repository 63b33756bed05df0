"""The main API: train, evaluate, save and load."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .core.distributed import Distributed
from .core.messages import MiniclError, log, warn
from .core.methods import DEFAULT_METHOD, Method
from .core.methods.base import hook_of
from .core.methods.options import (
    built_in_options,
    custom_options,
    merge_options,
    warn_about_other_methods,
)
from .core.methods.registry import method_name
from .core.models.tokens import Pair
from .core.network import Network
from .core.training.trainer import Trainer
from .cost import Stopwatch, stage_cost
from .data.deliveries import with_current_names
from .data.example import Example, Prompt, as_prompts, fingerprint
from .data.files.paths import match_whole_name
from .data.loading import load_task, reading_as
from .data.task import MOST_CHOICES, Task
from .data.tokenizing import ExampleTokenizer
from .data.updating import warn_about_wording
from .evaluation.drift import (
    add_prompts,
    check_has_prompts,
    general_examples,
    measure_drift,
    sample_of,
)
from .evaluation.outputs import make_results, write_log, write_outputs
from .evaluation.scoring import score_missing, score_task
from .export import writers as export
from .head.learning import check_head, learn_head
from .hub import fingerprints_of, open_model, revision_of
from .inference.answering import Answerer
from .inference.routing import Dispatcher, find_name, find_stage
from .opening import check_can_open, read_history
from .own_method import code_fingerprint
from .preparing import PreparedTask, define, join, prepare
from .privacy.trainer import make_trainer, plan_budget, refuse_idle_privacy, total_budget
from .settings import RULES, TOKENIZATION, Decoding, Settings, TaskSettings, Training
from .store.folder import RunFolder
from .store.history import History
from .store.manifest import Delivery, Manifest, Progress, Stage, TaskRecord
from .store.official import official_tasks, read_official
from .store.weights import (
    forget_task,
    has_weights,
    put_state,
    reload_weights,
    restore_weights,
    store_weights,
)
from .updates.forgetting import forget_rows
from .updates.matching import Wanted
from .updates.rehearsal import more_data, record_after
from .updates.relabelling import relabel
from .updates.release import gated

DEFAULT_MODEL = "google/flan-t5-small"
Folder = str | os.PathLike


class Learner:
    """A base model that learns tasks one after another.

        learner = Learner("google/flan-t5-small", method="olora", lora_rank=8)
        learner.learn(task, epochs=3)
        learner.generate(["a prompt"])

    Args:
        model: A Hugging Face id, or a folder.
        method: The name of a method, or a `Method` object.
        distributed: Use all of torchrun's processes, which must then make the same calls.
        settings: A `Settings` object, instead of `options`.
        options: Any fields of `Settings`.
    """

    @torch.inference_mode(False)  # weights that are made in that mode could never be trained
    def __init__(
        self,
        model: Folder = DEFAULT_MODEL,
        method: str | Method = DEFAULT_METHOD,
        *,
        distributed: bool = False,
        revision: str | None = None,
        settings: Settings | None = None,
        **options: Any,
    ) -> None:
        values = {**vars(settings), **options} if settings else options
        self.settings = Settings.of(merge_options(method, values))
        dist = Distributed(distributed)
        dist.device(self.settings.device)  # NCCL must know it before the first message
        files = open_model(model, dist, revision)
        self.network = Network(files, method, self.settings, dist)
        self.adapters = self.network.adapters
        self.method = method_name(method)
        warn_about_other_methods(options, self.adapters.method, self.method)

        folder = os.path.expanduser(model)
        is_folder = os.path.isdir(folder)
        self.model = os.path.abspath(folder) if is_folder else str(model)
        manifest = Manifest(
            self.model,
            *dist.on_main(lambda: fingerprints_of(files)),
            method=self.method,
            has_own_method=not isinstance(method, str),
            settings=Settings(**self.settings.saved()),
            method_options=custom_options(self.adapters.method),
            revision=None if is_folder else revision_of(files.folder),
        )
        self.history = History(manifest)
        self._code = code_fingerprint(self.adapters.method)
        self._overrides: dict[str, Any] = {}  # given to `load`, so they replace the tasks' own
        self._kept_prompts: list[Example] = []  # given to a router, and not stored in the run
        self._learning: tuple[Stage, Trainer | None, list[dict]] | None = None  # and its log

    @property
    def tasks(self) -> list[str]:
        """The names of the learned tasks, in the order of their branches."""
        return self.history.manifest.branches

    @property
    def privacy(self) -> list[dict[str, Any] | None]:
        """The privacy budget that each stage spent, or None for one that was not private."""
        return [stage.privacy for stage in self.history.manifest.stages]

    @property
    def privacy_total(self) -> dict[str, float] | None:
        return total_budget(self.history.manifest.budgets)

    @property
    def dispatcher(self) -> Dispatcher:
        return Dispatcher(self.network, self.history.manifest, self._overrides)

    def load_task(self, path: Folder, task: str, *, test: bool = False, **options: Any) -> Task:
        """Read a file with the fields and template of a learned task.

        Its rows become the train split, for `learn(..., into=task)`, or with `test` the test split,
        for `evaluate`. `options` are fields of `DataOptions`, such as `input_field`.
        """
        record = self._record(task)
        options.setdefault("validate", record.reading.validate and not test)
        reading, recipe = reading_as(record.reading, record.definition, options)
        splits = {"need_train": not test, "need_test": test}
        return load_task(path, reading, name=record.name, recipe=recipe, **splits)  # type: ignore[arg-type]

    # Learning

    def prepare(
        self,
        task: Task | list[Task],
        *,
        into: str | None = None,
        settings: TaskSettings | None = None,
        **options: Any,
    ) -> PreparedTask:
        """Check and tokenize a task for `learn`, without changing anything."""
        tasks = task if isinstance(task, list) else [task]
        self._check_can_learn(tasks, into)
        record, inherited = None, dict[str, Any]()
        if self.history.store.source and not self.history.manifest.progress:
            inherited = {"rules": RULES}  # for a new task in a run of an earlier release
        if into is not None:
            record = self._record(into)
            inherited = self.history.manifest.settings_for_more(record) | self._overrides
        if settings is None:
            refuse_idle_privacy({"dp_epsilon": inherited.get("dp_epsilon")} | options)
            settings = self.settings.for_task(inherited | options)
            settings.training.warn_about_selection(options)
        rehearsed: list[Example] = []
        if record:
            more, rehearsed = more_data(self.history, record, tasks[0], settings.training)
            tasks = [more]
        parts = [prepare(each, settings, self.network.vocabulary, rehearsed) for each in tasks]
        if self.adapters.method.learns_jointly:
            prepared = join(parts)
        else:
            prepared = replace(parts[0], is_more=into is not None)
        check_head(self.network, prepared, record)
        self.check_general_prompts(settings.training)
        if settings.training.is_private:
            plan_budget(self.network, prepared)
        return prepared

    def learn(
        self,
        task: Task | list[Task] | PreparedTask,
        callback: Callable[[dict], Any] | None = None,
        *,
        into: str | None = None,
        max_drop: float | None = None,
        **options: Any,
    ) -> None:
        """Train on a task. After an error, the learner is as it was before the call.

        Args:
            task: The task, or a list of tasks for the method `joint`.
            callback: Gets a dict whose "event" is "task_begin", "step" or "task_end".
            into: The name of a learned task, for which this is more data.
            max_drop: Raise `UpdateRejected` if an old or a watched task loses more points.
            options: Any fields of `Training`, and the task's own lengths, chat mode and dropout.
        """
        self._require_idle()
        prepared = task
        if not isinstance(prepared, PreparedTask):
            prepared = self.prepare(prepared, into=into, **options)
        stopwatch = Stopwatch()

        def notify(event: dict[str, Any]) -> None:
            if callback:
                with stopwatch.paused():  # checkpoints are not the method's cost
                    callback(event)

        score_missing(self.network, self.history, is_last=False)
        fast, progress = self.network.tuning.fast, self.history.manifest.progress
        fast.used = set(progress.stage.cost.get("fast_paths", ()) if progress else ())
        stage = self._new_stage(prepared)
        branch = None if stage.is_new else self.tasks.index(stage.name)
        general = None
        if prepared.training.has_general:
            if self._kept_prompts:
                add_prompts(self.history, sample_of(self._kept_prompts))
            general = general_examples(self.network, self.history, bool(prepared.training.base_kl))
        with gated(self.network, self.history, max_drop):
            with self._training(may_checkpoint=callback is not None):
                saved, lines = self._resume()
                stopwatch.start(sum(line.get("seconds", 0) for line in lines))
                trainer, head = None, None
                if not prepared.training.head:
                    trainer = make_trainer(self.network, prepared, saved, branch, general)
                self._learning = stage, trainer, lines
                steps = trainer.total_steps if trainer else 0
                notify({"event": "task_begin", "task": stage.name, "steps": steps})
                if trainer:
                    for line in trainer.steps():
                        lines.append(line)
                        notify({"event": "step", **line})
                    stage = replace(stage, privacy=trainer.finish())
                else:
                    head = learn_head(self.network, self.history, prepared, branch)
            stage = replace(stage, cost=stage_cost(self.network, trainer, stopwatch.seconds()))
            records = []
            for each in prepared.tasks:
                record = self.describe(each, prepared.settings)
                records.append(record_after(self.history, record, each, prepared, head))
            self.history.add_stage(stage, lines, records)
            self.history.add_fast_paths(fast.used)
        notify({"event": "task_end", "task": stage.name})

    def check_general_prompts(self, training: Training) -> None:
        if training.has_general and not self._kept_prompts:
            check_has_prompts(self.network, self.history)

    def describe(self, task: Task, settings: TaskSettings | Mapping[str, Any]) -> TaskRecord:
        """Return what a run stores about a task. None of it depends on private training data."""
        if not isinstance(settings, TaskSettings):
            settings = self.settings.for_task(settings)
        splits = {name: fingerprint(getattr(task, name)) for name in ("train", "dev", "test")}
        task, definition = define(task, settings, self.network.vocabulary)
        test = self.history.store.put_json("test", task.test_rows())
        record = TaskRecord(task.name, definition, task.options, settings.training, test)
        record = replace(record, deliveries=(Delivery(len(task.test), task.held_out),))
        if settings.training.is_private:
            return replace(record, test_fingerprint=splits["test"])
        fingerprints = splits | {"held_out": task.held_out}
        return replace(record, baseline=task.baseline(), fingerprints=fingerprints)

    # Changing what was learned

    def keep_base(self, prompts: Iterable[Prompt]) -> None:
        """Give general prompts, for `base_kl` and `drift`.

        `routed_lora` also leaves prompts like these to the base model from now on. It stores them
        only once a task is learned with `base_kl`.
        """
        self._require_idle()
        examples, progress = as_prompts(prompts), self.history.manifest.progress
        to_router = hook_of(self.adapters.method, "keep_base")
        if not to_router:
            add_prompts(self.history, sample_of(examples))
            return
        features = self.network.features([pair.prompt for pair in self._encode(examples)])
        with self.adapters.undone_on_error():
            is_new = to_router(self.adapters.lora, features)
            if is_new and (to_topics := hook_of(self.adapters.method, "keep_turns")):
                to_topics([Wanted.of(example).text for example in examples], self.network.reader)
            if is_new and progress:
                name = progress.stage.name
                raise MiniclError(f"Finish {name!r} before giving other prompts to keep.")
        self._kept_prompts += examples
        if is_new:
            self.network.broadcast_state()
            store_weights(self.network, self.history)
            self.history.clear_scores()

    def forget(self, task: str) -> None:
        """Remove a task's branch, its place in the router, and its test examples."""
        self._require_finished("forgetting a task")
        name = self.tasks[find_name(task, self.tasks, match_whole_name)]
        forget_task(self.network, self.history, name)

    def forget_rows(self, inputs: Iterable[Prompt | Wanted]) -> dict[str, int]:
        """Remove the stored rows with these inputs or prompts, and count them by their kind.

        The weights that were trained on them do not change.
        """
        self._require_finished("removing rows")
        store_weights(self.network, self.history)
        items: Any = inputs if isinstance(inputs, str) else list(inputs)
        if not all(isinstance(item, Wanted) for item in items):
            items = list(map(Wanted.of, as_prompts(items)))
        self._kept_prompts = []  # they may be among the rows
        return forget_rows(self.network, self.history, items)

    def relabel(self, task: str, changes: Mapping[str, str | None]) -> None:
        """Rename a task's labels, as in `{"old": "new"}`. This adds a stage.

        A label is merged into another by giving it that one's name, and retired by giving None.
        """
        self._require_finished("changing labels")
        score_missing(self.network, self.history, is_last=False)
        store_weights(self.network, self.history)
        relabel(self.network, self.history, self._record(task), changes)

    def undo(self) -> None:
        """Remove the last stage. The model and the tasks are then exactly as they were before."""
        self._require_finished("undoing a stage")
        self.history.undo()
        reload_weights(self.network, self.history)

    # Using the model

    def evaluate(self, task: Task, **options: Any) -> float:
        """Score a task's test split, from 0 to 100. `options` are those of `generate`."""
        if not isinstance(task, Task):
            raise MiniclError("evaluate takes a Task(name, test=[(prompt, answer), ...]).")
        manifest, decoding = self.history.manifest, Decoding.of(options)
        names = [record.name for record in manifest.records]
        index = match_whole_name(task.name, names)
        if index is None and self.adapters.method.needs_task_id and self.tasks:
            find_name(task.name, self.tasks, match_whole_name)
        record = None if index is None else manifest.records[index]
        known = (
            self.dispatcher.definition(record) if record else self.dispatcher.shared_definition()
        )
        settings = replace(self.settings.for_task({}), tokenization=known.tokenization)
        if known.renamed:
            task = with_current_names(task, known.spellings, task.name)
        task, definition = define(task, settings, self.network.vocabulary)
        examples, where = task.require("test"), f"Task {task.name!r}, test"
        task.warn_about_scores()
        if record is None and examples[0].is_document:
            return score_task(self.network, self.history, task.name, definition, examples).score
        if record is None:
            return definition.mean_score(examples, self._generate(examples, None, decoding, where))
        warn_about_wording(record.name, known.recipe, examples)
        if known.ranks_labels:
            definition = replace(definition, labels=known.labels, ranks_labels=True)
        arguments = record.name, definition, examples, decoding, where
        return score_task(self.network, self.history, *arguments).score

    def generate(
        self, prompts: Iterable[Prompt], *, task: str | None = None, **options: Any
    ) -> list[str]:
        """Answer complete prompts. `options` are fields of `Decoding`.

        `task` selects that task's lengths and chat mode, and its branch if it has its own.
        """
        return self._generate(as_prompts(prompts), task, Decoding.of(options), "Input")

    def classify(
        self, prompts: Iterable[Prompt], choices: Iterable[str], task: str | None = None
    ) -> Tensor:
        """Return each choice's probability among the choices: [prompts, choices]."""
        is_list = isinstance(choices, Iterable) and not isinstance(choices, str)
        texts = list(choices) if is_list else []
        if not (0 < len(texts) <= MOST_CHOICES and all(isinstance(text, str) for text in texts)):
            raise MiniclError(f"The choices must be a list of 1 to {MOST_CHOICES:,} texts.")

        def work(examples: list[Example], tokenizer: ExampleTokenizer, branch: int | None) -> list:
            answerer = Answerer(self.network, self.history, tokenizer, branch, task)
            return answerer.label_scores(examples, texts, "Input").logits.tolist()

        scores = self.dispatcher.run(work, as_prompts(prompts), task)
        return torch.tensor(scores).view(len(scores), len(texts)).softmax(1)

    def nll(
        self, prompts: Iterable[Prompt], answers: Iterable[str], *, task: str | None = None
    ) -> list[float]:
        """Return each answer's mean loss per token, including its end token."""

        def work(examples: list[Example], tokenizer: ExampleTokenizer, branch: int | None) -> list:
            answerer = Answerer(self.network, self.history, tokenizer, branch, task)
            examples = answerer.as_the_model_writes(examples)
            return self.network.nll(tokenizer.encode(examples, "Input"), branch)

        return self.dispatcher.run(work, as_prompts(prompts, answers), task)

    @torch.no_grad()
    def gates(self, prompts: Iterable[Prompt], *, task: str | None = None) -> Tensor:
        """Return each branch's weight: [prompts, branches], oldest first. Without gates, all 1."""
        count = self.adapters.lora.branch_count

        def work(examples: list[Example], tokenizer: ExampleTokenizer, branch: int | None) -> list:
            pairs = tokenizer.encode(examples, "Input", answers=False)
            gates = self.network.gates([pair.prompt for pair in pairs], branch)
            return [[1.0] * count] * len(pairs) if gates is None else gates.tolist()

        rows = self.dispatcher.run(work, as_prompts(prompts), task)
        return torch.tensor(rows) if rows else torch.ones(0, count)

    def drift(self) -> float | None:
        """Return KL(base || model) per token on held-out general prompts, or None without any."""
        self._require_idle()
        return measure_drift(self.network, self.history)

    def results(self) -> dict[str, Any]:
        """Return the content of a run's `results.json`."""
        return make_results(self.history)

    def export_peft(self, folder: Folder, task: str | None = None) -> None:
        """Write an adapter for `peft`. With a branch per task, write one for each, or `task`'s."""
        self._export(export.write_adapter, folder, task)

    def merge(self, folder: Folder, task: str | None = None) -> None:
        """Write a plain model with the branches added in. `task` is as in `export_peft`."""
        self._export(export.write_merged, folder, task)

    def branch_of(self, task: str | None) -> int | None:
        return self.dispatcher.branch(task)

    def encoder(self, task: str | None = None) -> ExampleTokenizer:
        """Return a task's tokenizer. Without a task, it has the longest lengths of any."""
        return self.dispatcher.tokenizer(task)

    # Saving and loading

    def save(self, folder: Folder, overwrite: bool = False, *, outputs: bool = True) -> None:
        """Save to a folder. Replacing a run that this learner did not load needs `overwrite`.

        For a run of train.py, this also updates the scores and, with `outputs`, the report.
        """
        self._require_idle()
        history = self.history
        if history.has_stale_scores and history.manifest.run:
            history.clear_scores()
        score_missing(self.network, history, is_last=not history.manifest.has_stages_left)
        if not history.manifest.progress:  # which is stored as a patch to the present weights
            store_weights(self.network, history)
        self.write(folder, overwrite, write_outputs if outputs else None)

    def checkpoint(self, folder: Folder, overwrite: bool = False) -> None:
        """Save from `learn`'s callback. `load(folder, resume=True)` and `learn` then continue."""
        if self._learning is None:
            raise MiniclError("checkpoint is for the callback of learn. Between tasks, call save.")
        history, store = self.history, self.history.store
        stage, trainer, lines = self._learning
        if trainer is None:
            return  # a head is learned in one go
        if not lines and not history.manifest.progress:
            # The log counts private steps, so an older run's must be gone before any is recorded.
            self.write(folder, overwrite, write_outputs if history.is_new_here(folder) else None)
        position, tensors = trainer.state()
        weights, memory = put_state(self.network, history, history.manifest.stages)
        log_file = store.put_json("log", lines)
        stage = replace(stage, weights=weights, log=log_file, log_lines=len(lines))
        if used := self.network.tuning.fast.used:
            stage = replace(stage, cost={"fast_paths": sorted(used)})
        tokenization = trainer.prepared.tokenizer.settings
        trainer_file = store.put_tensors("trainer", tensors)
        history.set_progress(Progress(stage, tokenization, memory, trainer_file, position))
        self.write(folder, overwrite, write_log if history.is_new_here(folder) else None)

    @classmethod
    def load(
        cls,
        folder: Folder,
        *,
        after: str | int | None = None,
        model: Folder | None = None,
        method: Method | None = None,
        resume: bool = False,
        **options: Any,
    ) -> "Learner":
        """Open a folder that `save` or train.py wrote.

        Args:
            after: The name of a task or the number of a stage, to get the model as it was then.
            model: Where the base model is now, if it has moved.
            method: A new object like the one that the run was given, if it was given one.
            resume: Keep an unfinished task, so that `learn` can finish it.
            options: Settings to change.
        """
        dist = Distributed(options.get("distributed", False))
        dist.device(options.get("device"))
        history = read_history(RunFolder(folder), dist, after, resume)
        return cls.from_history(history, model, method, **options)

    @classmethod
    def from_history(
        cls, history: History, model: Folder | None, method: Method | None, **options: Any
    ) -> "Learner":
        old = history.manifest
        settings = options.pop("settings", old.settings)
        check_can_open(history, model, method, vars(settings) | options)
        # An option that the method object has set itself replaces the saved one.
        held = {name: getattr(part, x) for name, part, x in built_in_options(method or "")}
        settings = replace(settings, **{name: x for name, x in held.items() if x is not None})
        revision = old.revision if model is None or str(model) == old.model else None
        learner = cls(
            model or old.model,
            method or old.method,
            revision=revision,
            settings=settings,
            **options,
        )
        history.adopt(learner.history.manifest)
        learner.history = history
        if learner._code and {stage.code for stage in old.begun_stages} - {None, learner._code}:
            warn(
                f"The code of {learner.method} has changed since it trained this run. What is "
                "already learned is not trained again. For that, use another --out or --overwrite."
            )
        learner._overrides = {name: options[name] for name in TOKENIZATION if name in options}
        restore_weights(learner.network, history, history.weights(), old.memory)
        return learner

    @classmethod
    def load_official(
        cls,
        folder: Folder,
        model: Folder,
        lora_alpha: float = 32,
        *,
        after: str | int | None = None,
        **options: Any,
    ) -> "Learner":
        """Open an official GainLoRA checkpoint, which stores neither the model's name nor alpha."""
        tasks = official_tasks(Path(folder).expanduser())
        if not tasks:
            raise MiniclError(
                f"{folder} is no official checkpoint: it has no folder like 1-TASK/saved_weights."
            )
        if after is not None:
            tasks = tasks[: find_stage(after, [name for name, _ in tasks])]
        is_t5 = open_model(model, Distributed()).is_encoder_decoder
        method, found, state = read_official([path for _, path in tasks], is_t5)
        learner = cls(model, method, lora_alpha=lora_alpha, **found | options)
        try:
            learner.adapters.load_state_dict(state, with_memory=False)
        except MiniclError as error:
            raise MiniclError(f"{folder} does not fit the model {model}. {error}") from error
        for name, _ in tasks:
            record = learner.describe(Task(name), {})
            learner.history.add_stage(Stage(name, (name,), record.training), [], [record])
        learner.history.lacks_memory = True
        return learner

    # Internals

    def _check_can_learn(self, tasks: list[Task], into: str | None) -> None:
        method = self.adapters.method
        is_right_count = len(tasks) == 1 or (tasks and method.learns_jointly)
        if not is_right_count or not all(isinstance(each, Task) for each in tasks):
            raise MiniclError(
                "learn takes one Task(name, train=[(prompt, answer), ...]), "
                "or a list of them for joint."
            )
        if method.learns_jointly and self.tasks:
            raise MiniclError(
                f"The method {self.method} learns once, from all tasks: "
                "give a new Learner the whole list."
            )
        name = tasks[0].name
        if method.uses_one_branch and into is None and name in self.tasks:
            raise MiniclError(
                f"{name!r} already has its branch. To train that further, give into={name!r}. "
                "To learn it anew, call forget first."
            )
        if self.history.lacks_memory:
            raise MiniclError(
                "This model cannot learn more: an official checkpoint, or a run as it was after "
                "an earlier task, lacks the subspace memory that protects old tasks."
            )

    def _new_stage(self, prepared: PreparedTask) -> Stage:
        is_new = not (prepared.is_more and self.adapters.method.uses_one_branch)
        names = tuple(task.name for task in prepared.tasks)
        progress = self.history.manifest.progress
        if progress and progress.stage.tasks != names:
            raise MiniclError(
                f"{progress.stage.name!r} is unfinished. Learn that first, or load without resume."
            )
        return Stage(
            prepared.name, names, prepared.training, is_new, prepared.data, code=self._code
        )

    @contextmanager
    def _training(self, may_checkpoint: bool) -> Iterator[None]:
        """Store the weights so far, and undo everything that the block does if it fails."""
        history, progress = self.history, self.history.manifest.progress
        # A copy of the backbone for each task is too much to hold for a save that may never come.
        is_too_large = self.adapters.method.trains_backbone and not history.manifest.run
        is_missing, origin = not has_weights(history), history.origin
        if is_missing and (may_checkpoint or not is_too_large):
            store_weights(self.network, history)
        try:
            with self.network.undone_on_error():
                yield
        except BaseException:
            history.set_progress(progress)
            raise
        finally:
            self._learning = self.adapters.lora.lent_model = None
            if is_missing and is_too_large and history.origin == origin:
                history.set_weights(None, history.manifest.memory)

    def _resume(self) -> tuple[Any, list[dict]]:
        """Load an unfinished stage's weights, and return its trainer's state and its log."""
        history, store = self.history, self.history.store
        progress = history.manifest.progress
        if progress is None:
            return None, []
        weights = store.weights_after(history.manifest.begun_stages)
        restore_weights(self.network, history, weights, progress.memory)
        log.info(f"Resuming after step {progress.position['step']}.")
        saved = progress.position, store.get_tensors(progress.trainer)
        return saved, store.get_json(progress.stage.log, [])

    def _require_idle(self) -> None:
        if self._learning or self.adapters.lora.task_count != len(self.tasks):
            raise MiniclError(
                'A task is half learned. Wait for the event "task_end", or call checkpoint.'
            )

    def _require_finished(self, action: str) -> None:
        self._require_idle()
        if progress := self.history.manifest.progress:
            raise MiniclError(
                f"The run has not finished {progress.stage.name!r}. Finish it before {action}, "
                "or load the run without resume."
            )

    def _record(self, name: str) -> TaskRecord:
        records = self.history.manifest.tasks
        return records[find_name(name, [record.name for record in records], match_whole_name)]

    def _encode(
        self,
        prompts: Iterable[Prompt],
        answers: Iterable[str] | None = None,
        task: str | None = None,
    ) -> list[Pair]:
        return self.encoder(task).encode(as_prompts(prompts, answers), "Input", answers is not None)

    def _generate(
        self, examples: list[Example], task: str | None, decoding: Decoding, where: str
    ) -> list[str]:
        def work(examples: list[Example], tokenizer: ExampleTokenizer, branch: int | None) -> list:
            answerer = Answerer(self.network, self.history, tokenizer, branch, task)
            return answerer.answers(examples, decoding, where)

        return self.dispatcher.run(work, examples, task)

    def _export(self, write: export.Writer, folder: Folder, task: str | None) -> None:
        arguments = write, self.network, self.history.manifest, self.dispatcher.definitions()
        path, branch = Path(folder).expanduser(), self.branch_of(task)
        self.network.dist.on_main(lambda: export.export(*arguments, path, branch))

    def write(
        self, folder: Folder, overwrite: bool, publish: Callable[[RunFolder, History], None] | None
    ) -> None:
        run = folder if isinstance(folder, RunFolder) else RunFolder(folder)

        def write() -> None:
            with run.locked(), run.writing():
                self.history.write(run, overwrite)
                if publish and self.history.manifest.run:
                    publish(run, self.history)
                    self.history.published_in = run.path.absolute()

        self.network.dist.on_main(write)
        # Only the first process has written, but every process may drop what is no longer named.
        self.history.store.keep_only(self.history.manifest.files())
