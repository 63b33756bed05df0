"""A model, a method, and what they have been through: the Python face of minicl."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .checkpoint import export
from .checkpoint.folder import RunFolder
from .checkpoint.history import History
from .checkpoint.manifest import Manifest, Progress, Stage, TaskRecord
from .checkpoint.official import official_tasks, read_official
from .checkpoint.outputs import make_results, write_log, write_outputs
from .checkpoint.weights import forget_task, restore_weights, store_weights
from .data.paths import match_name, match_whole_name
from .data.task import MOST_CHOICES, Prompt, Task, as_prompts, fingerprint
from .data.tokenizing import ExampleTokenizer
from .engine.distributed import Distributed
from .engine.network import Network, open_model
from .generation.choices import choice_scores
from .generation.generate import generate
from .hub import revision_of
from .messages import MiniclError, log, warn
from .methods import DEFAULT_METHOD, Method
from .methods.registry import held_options, own_options, with_options_of
from .models.packing import Pair
from .scoring import score_missing
from .settings import PER_TASK, Decoding, Settings, Training, task_settings
from .training.prepare import PreparedTask, join, prepare
from .training.privacy import make_trainer, plan_budget, refuse_idle_privacy, total_budget
from .training.trainer import Trainer

DEFAULT_MODEL = "google/flan-t5-small"
Folder = str | os.PathLike
FIXED_BY_TRAINING = ("lora_rank", "lora_alpha", "targets", "chunks", "gate_hidden", "quantize")


class Learner:
    """`options` are the fields of `Settings`. With `distributed`, all of torchrun's processes make the same calls."""

    @torch.inference_mode(False)  # weights made in that mode could never train
    def __init__(
        self,
        model: Folder = DEFAULT_MODEL,
        method: str | Method = DEFAULT_METHOD,
        *,
        distributed: bool = False,
        revision: str | None = None,
        **options: Any,
    ) -> None:
        self.settings, dist = (
            Settings.of(with_options_of(method, options)),
            Distributed(distributed),
        )
        dist.device(self.settings.device)  # NCCL must know it before the first message
        files = open_model(model, dist, revision)
        self.network = Network(files, method, self.settings, dist)
        self.adapters = self.network.adapters
        is_folder = os.path.isdir(os.path.expanduser(model))
        self.model = os.path.abspath(os.path.expanduser(model)) if is_folder else str(model)
        self.method = method if isinstance(method, str) else type(method).__name__
        fingerprints, is_own = dist.on_main(files.take_fingerprints), not isinstance(method, str)
        manifest = Manifest(self.model, *fingerprints, self.method, is_own, self.settings.saved())
        manifest.method_options = own_options(self.adapters.method)
        manifest.revision = None if is_folder else revision_of(files.folder)
        self.history = History(manifest)
        self._overrides: dict[
            str, Any
        ] = {}  # given to `load`, and so stronger than the tasks' own settings
        self._learning: tuple[Stage, Trainer, list[dict]] | None = None  # with its log so far

    @property
    def tasks(self) -> list[str]:
        """In the order of their branches."""
        return [stage.name for stage in self.history.manifest.stages if stage.is_new]

    @property
    def privacy(self) -> list[dict[str, Any] | None]:
        """What each stage spent; None if it was not private."""
        return [stage.privacy for stage in self.history.manifest.stages]

    @property
    def privacy_total(self) -> dict[str, float] | None:
        return total_budget(self.privacy)

    # Learning

    def prepare(
        self, task: Task | list[Task], *, into: str | None = None, **options: Any
    ) -> PreparedTask:
        """Checks and tokenises what `learn` would be given, and changes nothing."""
        tasks, method = task if isinstance(task, list) else [task], self.adapters.method
        if (
            not tasks
            or not all(isinstance(each, Task) for each in tasks)
            or (tasks[1:] and not method.learns_jointly)
        ):
            raise MiniclError(
                "learn takes one Task(name, train=[(prompt, answer), ...]), or a list of them for joint."
            )
        if method.learns_jointly and self.tasks:
            raise MiniclError(
                "The method joint learns once, from all tasks: give a new Learner the whole list."
            )
        if method.uses_one_branch and into is None and tasks[0].name in self.tasks:
            raise MiniclError(
                f"{tasks[0].name!r} already has its branch. To train that further, give into={tasks[0].name!r}. "
                "To learn it anew, call forget first."
            )
        if self.history.lacks_memory:
            raise MiniclError(
                "This model cannot learn more: an official checkpoint, or a run as it was after an earlier task, "
                "lacks the subspace memory that protects old tasks."
            )
        own: dict[str, Any] = {}
        if into is not None:
            record = self._record(self.tasks[find_name(into, self.tasks, match_whole_name)])
            tasks, own = [self.history.task(record).with_more(tasks[0])], record.settings
        refuse_idle_privacy({"dp_epsilon": own.get("dp_epsilon")} | options)
        values = own | options
        training = Training.of(
            {name: value for name, value in values.items() if name not in PER_TASK}
        )
        encoder = self.network.encoder_for(values)
        parts = [prepare(each, training, encoder) for each in tasks]
        prepared = (
            join(parts) if method.learns_jointly else replace(parts[0], is_more=into is not None)
        )
        if training.dp_epsilon is not None:
            plan_budget(self.network, prepared)
        return prepared

    def learn(
        self,
        task: Task | list[Task] | PreparedTask,
        callback: Callable[[dict], Any] | None = None,
        *,
        into: str | None = None,
        **options: Any,
    ) -> None:
        """`options` are the fields of `Training`, and a task's own lengths. `into` names an old task to train further.

        After an error, the learner is as it was before the call. `callback` gets a dict whose "event" is
        "task_begin", "step" or "task_end". `joint` takes a list of tasks.
        """
        self._require_idle()
        prepared = (
            task if isinstance(task, PreparedTask) else self.prepare(task, into=into, **options)
        )
        notify, history = callback or (lambda event: None), self.history
        score_missing(self.network, history, is_last=False)
        store_weights(self.network, history, only_if_missing=True)
        stage, progress = self._new_stage(prepared), history.manifest.progress
        if progress and progress.stage.tasks != stage.tasks:
            raise MiniclError(
                f"{progress.stage.name!r} is unfinished. Learn that first, or load without resume."
            )
        branch = None if stage.is_new else self.tasks.index(stage.name)
        try:
            with self.adapters.undone_on_error():
                saved, lines = self._resume()
                trainer = make_trainer(self.network, prepared, saved, branch)
                self._learning = stage, trainer, lines
                notify({"event": "task_begin", "task": stage.name, "steps": trainer.total_steps})
                for line in trainer.steps():
                    lines.append(line)
                    notify({"event": "step", **line})
                stage.privacy = trainer.finish()
        except BaseException:
            history.manifest.progress = (
                progress  # a checkpoint of this call must not outlive it in memory
            )
            raise
        finally:
            self._learning = None
        history.add_stage(
            stage, lines, [self.describe(each, stage.settings) for each in prepared.tasks]
        )
        notify({"event": "task_end", "task": stage.name})

    def describe(self, task: Task, settings: dict[str, Any]) -> TaskRecord:
        """What the run will remember of a task. Nothing of it depends on private training data."""
        is_private = settings.get("dp_epsilon") is not None
        prints = {split: fingerprint(getattr(task, split)) for split in ("train", "dev", "test")}
        task = self.network.encoder_for(settings).scorable(task)
        test = self.history.put_json("test", task.test_rows())
        fingerprints = None if is_private else prints | {"held_out": task.held_out}
        return TaskRecord(
            task.name, task.describe(is_private), task_settings(settings), test, fingerprints
        )

    def keep_base(self, prompts: Iterable[Prompt]) -> None:
        """For `routed_lora`: from now on, prompts like these get the untouched model."""
        self._require_idle()
        method, manifest = self.adapters.method, self.history.manifest
        if not hasattr(method, "keep_base"):
            raise MiniclError(
                f"{self.method} has no router to send prompts to the base model. Use routed_lora."
            )
        ids = [pair.prompt for pair in self._encode(prompts)]
        with self.adapters.undone_on_error():
            is_new = method.keep_base(self.adapters.lora, self.network.features(ids))  # type: ignore[operator]
            if is_new and manifest.progress:
                raise MiniclError(
                    f"Finish {manifest.progress.stage.name!r} before giving other prompts to keep."
                )
        if is_new:
            self.network.broadcast_state()
            store_weights(self.network, self.history)
            for stage in manifest.stages[-1:]:
                stage.scores = {}

    def forget(self, task: str) -> None:
        """Removes the task's branch, its place in the router, and its examples. docs/runs.md says what remains."""
        self._require_idle()
        forget_task(
            self.network, self.history, self.tasks[find_name(task, self.tasks, match_whole_name)]
        )

    # Using

    def evaluate(self, task: Task, **options: Any) -> float:
        """The score on the task's test split, from 0 to 100. `options` are those of `generate`."""
        if not isinstance(task, Task):
            raise MiniclError("evaluate takes a Task(name, test=[(prompt, answer), ...]).")
        encoder = self.encoder(task.name)
        task = encoder.scorable(task)
        examples = task.require("test")
        task.warn_about_scores()
        pairs = encoder.encode(examples, f"Task {task.name!r}, test", answers=False)
        needs_task_id = self.adapters.method.needs_task_id and self.tasks
        index = find_name(task.name, self.tasks, match_whole_name) if needs_task_id else None
        return task.mean_score(
            examples, generate(self.network, pairs, index, Decoding.of(options), encoder)
        )

    def generate(
        self, prompts: Iterable[Prompt], *, task: str | None = None, **options: Any
    ) -> list[str]:
        """`options` are the fields of `Decoding`. `task` names the branch for `separate` and `routed_lora`."""
        encoder = self.encoder(task)
        pairs = encoder.encode(as_prompts(prompts), "Input", answers=False)
        return generate(self.network, pairs, self.branch_of(task), Decoding.of(options), encoder)

    def classify(
        self, prompts: Iterable[Prompt], choices: Iterable[str], task: str | None = None
    ) -> Tensor:
        """[prompts, choices]: the softmax of the choices' summed log-probabilities, with the end token."""
        examples, encoder = as_prompts(prompts), self.encoder(task)
        texts = (
            [] if isinstance(choices, str) or not isinstance(choices, Iterable) else list(choices)
        )
        if not (0 < len(texts) <= MOST_CHOICES and all(isinstance(text, str) for text in texts)):
            raise MiniclError(f"The choices must be a list of 1 to {MOST_CHOICES:,} texts.")
        pairs, scores = (
            encoder.encode(examples, "Input", answers=False),
            torch.zeros(len(examples), len(texts)),
        )
        for is_chat in (False, True):  # an answer is spelled and ended otherwise in a chat
            places = [
                place
                for place, each in enumerate(examples)
                if bool(encoder.turns_of(each)) == is_chat
            ]
            if places:
                ids = [encoder.answer_ids(examples[places[0]], text) for text in texts]
                prompt_ids = [pairs[place].prompt for place in places]
                encoder.check_ids(ids)
                encoder.check_context(max(map(len, prompt_ids)) + max(map(len, ids)))
                if len(set(map(tuple, ids))) < len(ids):
                    twin = next(text for text, each in zip(texts, ids) if ids.count(each) > 1)
                    warn(
                        f"The model cannot tell the choice {twin!r} from another one: their tokens are the same."
                    )
                scores[places] = choice_scores(self.network, prompt_ids, ids, self.branch_of(task))
        return scores.softmax(1)

    def nll(
        self, prompts: Iterable[Prompt], answers: Iterable[str], *, task: str | None = None
    ) -> list[float]:
        """Each answer's mean loss per token, EOS included."""
        return self.network.nll(self._encode(prompts, answers, task), self.branch_of(task))

    @torch.no_grad()
    def gates(self, prompts: Iterable[Prompt], *, task: str | None = None) -> Tensor:
        """[prompts, branches], oldest first. All ones for a method without gates."""
        ids = [pair.prompt for pair in self._encode(prompts, task=task)]
        gates = self.network.gates(ids, self.branch_of(task))
        return (
            torch.ones(len(ids), self.adapters.lora.branch_count) if gates is None else gates.cpu()
        )

    def results(self) -> dict[str, Any]:
        """The content of a run's `results.json`."""
        return make_results(self.history)

    def export_peft(self, folder: Folder, task: str | None = None) -> None:
        """An adapter that `peft` loads. `routed_lora` and `separate` give a folder for each task, or that one."""
        self._export(export.write_adapter, folder, task)

    def merge(self, folder: Folder, task: str | None = None) -> None:
        """A plain model folder with the branches added into the weights. `task` is as in `export_peft`."""
        self._export(export.write_merged, folder, task)

    def _export(self, write: export.Writer, folder: Folder, task: str | None) -> None:
        manifest, path, index = (
            self.history.manifest,
            Path(folder).expanduser(),
            self.branch_of(task),
        )
        self.network.dist.on_main(lambda: export.export(write, self.network, manifest, path, index))

    # Saving and loading

    def save(self, folder: Folder, overwrite: bool = False, *, outputs: bool = True) -> None:
        """Replaces an earlier `save`, or the run that this learner continues. Another run needs `overwrite`.

        A learner that came from a run of train.py keeps that run's scores up to date, and with `outputs` its report.
        """
        self._require_idle()
        score_missing(self.network, self.history, is_last=not self.history.manifest.planned)
        if (
            not self.history.manifest.progress
        ):  # which is stored as a difference from the weights as they are
            store_weights(self.network, self.history)
        self._write(folder, overwrite, write_outputs if outputs else None)

    def checkpoint(self, folder: Folder, overwrite: bool = False) -> None:
        """Saves from inside `learn`, so that `load(folder, resume=True)` and the same `learn` go on from this step."""
        if self._learning is None:
            raise MiniclError("checkpoint is for the callback of learn. Between tasks, call save.")
        history, (stage, trainer, lines) = self.history, self._learning
        if not lines and not history.manifest.progress:
            # The log counts private steps, so an older run's log must be gone before any progress is recorded.
            self._write(folder, overwrite, write_outputs if history.is_new_here(folder) else None)
        stage = replace(stage, log=history.put_json("log", lines), log_lines=len(lines))
        position, tensors = trainer.state()
        stage.weights, memory = store_weights(self.network, history, in_progress=True)
        history.manifest.progress = Progress(
            stage, memory, history.put_tensors("trainer", tensors), position
        )
        self._write(folder, overwrite, write_log if history.is_new_here(folder) else None)

    @classmethod
    def load(
        cls,
        folder: Folder,
        *,
        after: str | None = None,
        model: Folder | None = None,
        method: Method | None = None,
        resume: bool = False,
        **options: Any,
    ) -> "Learner":
        """`after` names a task, and gives the model as it was then. With `resume`, `learn` finishes an unfinished task.

        `model` is where the base model is now, if it moved. `method` is a new object like the one the run was given.
        """

        def stage_count(manifest: Manifest) -> int:
            names = [stage.name for stage in manifest.stages]
            return len(names) if after is None else find_name(after, names) + 1

        run, dist = RunFolder(folder), Distributed(options.get("distributed", False))
        dist.device(options.get("device"))
        history = dist.on_main(lambda: History.read(run, stage_count))
        history.go_back_to(stage_count(history.manifest), keep_progress=resume)
        return cls.from_history(history, model, method, **options)

    @classmethod
    def from_history(
        cls, history: History, model: Folder | None, method: Method | None, **options: Any
    ) -> "Learner":
        old, settings = history.manifest, Settings.among(history.manifest.settings).saved()
        if old.has_own_method and method is None:
            raise MiniclError(
                f"{history.source} was saved with a {old.method} object, and holds no code. "
                f"Pass a new one as method=, or name it with --method FILE.py:{old.method}."
            )
        if model is None and os.path.isabs(old.model) and not os.path.isdir(old.model):
            raise MiniclError(
                f"The run's base model is no longer at {old.model}. Give its place with --model."
            )
        for name in FIXED_BY_TRAINING:
            if options.get(name, settings[name]) != settings[name]:
                raise MiniclError(
                    f"{history.source} was trained with {name} {settings[name]}, which cannot be changed."
                )
        for name, part, attribute in held_options(method) if isinstance(method, Method) else []:
            if getattr(part, attribute) is not None:
                settings.pop(name, None)  # the object has the last word
        revision = old.revision if model is None or str(model) == old.model else None
        learner = cls(
            model or old.model, method or old.method, revision=revision, **settings | options
        )
        history.adopt_base(learner.history.manifest)
        learner.history, learner._overrides = (
            history,
            {name: options[name] for name in PER_TASK if name in options},
        )
        restore_weights(learner.network, history, history.manifest.stages, history.manifest.memory)
        return learner

    @classmethod
    def load_official(
        cls,
        folder: Folder,
        model: Folder,
        lora_alpha: float = 32,
        *,
        after: str | None = None,
        **options: Any,
    ) -> "Learner":
        """What the official GainLoRA code saved, for evaluation. It stores neither the model's name nor alpha."""
        tasks = official_tasks(Path(folder).expanduser())
        if not tasks:
            raise MiniclError(
                f"{folder} is no official checkpoint: it has no folder like 1-TASK/saved_weights."
            )
        names = [name for name, _ in tasks]
        count = len(names) if after is None else find_name(after, names) + 1
        is_t5 = open_model(model, Distributed()).is_encoder_decoder
        method, found, state = read_official([path for _, path in tasks[:count]], is_t5)
        learner = cls(model, method, lora_alpha=lora_alpha, **found | options)
        try:
            learner.adapters.load_state_dict(state, with_memory=False)
        except MiniclError as error:
            raise MiniclError(f"{folder} does not fit the model {model}. {error}") from error
        for name in names[:count]:
            learner.history.add_stage(Stage(name, [name]), [], [learner.describe(Task(name), {})])
        learner.history.lacks_memory = True
        return learner

    def _write(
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

    def _new_stage(self, prepared: PreparedTask) -> Stage:
        settings = task_settings(vars(prepared.tokenizer.settings) | vars(prepared.training))
        is_new = not (prepared.is_more and self.adapters.method.uses_one_branch)
        return Stage(
            prepared.name, [task.name for task in prepared.tasks], is_new, settings, prepared.data
        )

    def _resume(self) -> tuple[Any, list[dict]]:
        """The trainer's state and the log of an unfinished stage. The adapters become as they were then."""
        history, progress = self.history, self.history.manifest.progress
        if progress is None:
            return None, []
        restore_weights(self.network, history, history.manifest.begun_stages, progress.memory)
        log.info(f"Resuming after step {progress.position['step']}.")
        return (progress.position, history.get_tensors(progress.trainer)), history.get_json(
            progress.stage.log, []
        )

    def _require_idle(self) -> None:
        if self._learning or self.adapters.lora.task_count != len(self.tasks):
            raise MiniclError(
                'A task is half learned. Wait for the event "task_end", or call checkpoint.'
            )

    def _record(self, name: str) -> TaskRecord:
        return next(record for record in self.history.manifest.tasks if record.name == name)

    def branch_of(self, task: str | None) -> int | None:
        is_joint = self.adapters.method.learns_jointly and task and self.history.manifest.task(task)
        return None if task is None or is_joint else find_name(task, self.tasks)

    def encoder(self, task: str | None = None) -> ExampleTokenizer:
        """With that task's own settings. For an unknown task, the lengths are the longest of any."""
        records = self.history.manifest.tasks
        index = (
            match_name(task, [record.name for record in records]) if isinstance(task, str) else None
        )
        if index is not None:
            return self.network.encoder_for(records[index].settings | self._overrides)
        return self.network.encoder_for(common_settings(records) | self._overrides)

    def _encode(
        self,
        prompts: Iterable[Prompt],
        answers: Iterable[str] | None = None,
        task: str | None = None,
    ) -> list[Pair]:
        return self.encoder(task).encode(as_prompts(prompts, answers), "Input", answers is not None)


def common_settings(records: Sequence[TaskRecord]) -> dict[str, Any]:
    """The longest lengths of any task, and whatever else all tasks agree on."""
    common = {}
    for name in PER_TASK:
        values = [record.settings[name] for record in records if name in record.settings]
        if values and name.endswith("_length"):
            common[name] = max(values)
        elif len(set(values)) == 1:
            common[name] = values[0]
    return common


def find_name(
    name: str, names: list[str], match: Callable[[str, list[str]], int | None] = match_name
) -> int:
    index = match(name, names) if isinstance(name, str) else None
    if index is None:
        raise MiniclError(
            f"{name!r} does not name one learned task. The tasks are: {', '.join(names) or 'none yet'}."
        )
    return index
