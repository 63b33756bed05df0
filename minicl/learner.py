"""A model and a method: the Python face of minicl."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .checkpoint import export
from .checkpoint.folder import Manifest, RunFolder
from .checkpoint.official import official_tasks, read_official
from .data.finding import match_name
from .data.task import Example, Task, as_examples
from .data.tokenizing import Pair
from .engine.distributed import Distributed
from .engine.network import Network, open_model
from .generation.generate import generate, mean_score
from .messages import MiniclError, warn
from .methods import DEFAULT_METHOD, Method
from .methods.registry import with_options_of
from .metrics.scores import warn_about_labels
from .settings import Decoding, Settings, Training
from .training.prepare import join, prepare
from .training.privacy import make_trainer, refuse_idle_privacy, total_budget
from .training.trainer import Trainer

DEFAULT_MODEL = "google/flan-t5-small"
Folder = str | os.PathLike
FIXED_BY_TRAINING = ("lora_rank", "lora_alpha", "targets", "chunks", "gate_hidden")


class Learner:
    """`options` are the fields of `Settings`. With `distributed`, all of torchrun's processes make the same calls."""

    @torch.inference_mode(False)  # weights made in that mode could never train
    def __init__(
        self,
        model: Folder = DEFAULT_MODEL,
        method: str | Method = DEFAULT_METHOD,
        *,
        distributed: bool = False,
        **options: Any,
    ) -> None:
        self.settings, dist = Settings.of(with_options_of(method, options)), Distributed(distributed)
        dist.device(self.settings.device)  # NCCL must know it before the first message
        self.network = Network(open_model(model, dist), method, self.settings, dist)
        self.adapters = self.network.adapters
        is_folder = os.path.isdir(os.path.expanduser(model))
        self.model = os.path.abspath(os.path.expanduser(model)) if is_folder else str(model)
        self.method = method if isinstance(method, str) else type(method).__name__
        self.tasks: list[str] = []
        self.privacy: list[dict[str, Any] | None] = []  # for each task; None if it was not private
        self._has_own_method = not isinstance(method, str)
        self._has_memory = True

    @property
    def privacy_total(self) -> dict[str, float] | None:
        return total_budget(self.privacy)

    def learn(self, task: Task | list[Task], callback: Callable[[dict], Any] | None = None, **options: Any) -> None:
        """`options` are the fields of `Training`. After an error, the learner is as it was before the call.

        `callback` gets a dict whose "event" is "task_begin", "step" or "task_end". `joint` takes a list of tasks.
        """
        refuse_idle_privacy(options)
        training, tasks = Training.of(options), task if isinstance(task, list) else [task]
        is_joint = self.adapters.method.learns_jointly
        if not tasks or not all(isinstance(each, Task) for each in tasks) or (len(tasks) > 1 and not is_joint):
            raise MiniclError("learn takes one Task(name, train=[(prompt, answer), ...]), or a list of them for joint.")
        if is_joint and self.tasks:
            raise MiniclError("The method joint learns once, from all tasks: give a new Learner the whole list.")
        self._require_idle()
        if self.adapters.method.uses_one_branch and tasks[0].name in self.tasks:
            raise MiniclError(f"{tasks[0].name!r} already has its branch. To learn it anew, call forget first.")
        if not self._has_memory:
            raise MiniclError(
                "This model cannot learn more: an official checkpoint, or a run as it was after an earlier task, "
                "lacks the subspace memory that protects old tasks."
            )
        lessons = [prepare(each, training, self.network.encoder) for each in tasks]
        notify = callback or (lambda event: None)
        with self.adapters.undone_on_error():
            trainer = make_trainer(self.network, join(lessons) if is_joint else lessons[0])
            notify({"event": "task_begin", "task": trainer.name, "steps": trainer.total_steps})
            for record in trainer.steps():
                notify({"event": "step", **record})
            self._finish(trainer)
        notify({"event": "task_end", "task": trainer.name})

    def evaluate(self, task: Task, **options: Any) -> float:
        """The score on the task's test split, from 0 to 100. `options` are those of `generate`."""
        if not isinstance(task, Task):
            raise MiniclError("evaluate takes a Task(name, test=[(prompt, answer), ...]).")
        examples = task.require("test")
        warn_about_labels(task.metric, (answer for example in examples for answer in example.answers), task.name)
        pairs = self.network.encoder.encode(examples, f"Task {task.name!r}, test", answers=False)
        prompts, decoding = [pair.prompt for pair in pairs], Decoding.of(options)
        return mean_score(task.metric, examples, generate(self.network, prompts, self._hint(task.name), decoding))

    def generate(self, prompts: Iterable[str], *, task: str | None = None, **options: Any) -> list[str]:
        """`options` are the fields of `Decoding`. `task` names the branch for `separate` and `routed_lora`."""
        prompts_ids = [pair.prompt for pair in self._encode(prompts)]
        return generate(self.network, prompts_ids, self._index(task), Decoding.of(options))

    def nll(self, prompts: Iterable[str], answers: Iterable[str], *, task: str | None = None) -> list[float]:
        """Each answer's mean loss per token, EOS included."""
        return self.network.nll(self._encode(prompts, answers), self._index(task))

    @torch.no_grad()
    def gates(self, prompts: Iterable[str], *, task: str | None = None) -> Tensor:
        """[prompts, branches], oldest first. All ones for a method without gates."""
        ids = [pair.prompt for pair in self._encode(prompts)]
        gates = self.network.gates(ids, self._index(task))
        return torch.ones(len(ids), self.adapters.lora.branch_count) if gates is None else gates.cpu()

    def forget(self, task: str) -> None:
        """Removes the task's branch and its place in the router. docs/methods.md says what remains."""
        self._require_idle()
        index = find_name(task, self.tasks)
        self.adapters.method.forget(self.adapters.lora, index)
        self.adapters.lora.task_count -= 1
        del self.tasks[index], self.privacy[index]

    def save(self, folder: Folder, overwrite: bool = False) -> None:
        """Replaces an earlier `save`. A run that train.py wrote, with its scores, is replaced only if `overwrite`."""
        self._require_idle()
        run = RunFolder(folder)

        def write() -> None:
            with run.locked(), run.writing():
                if run.has_run and not overwrite and "run" in run.read():
                    raise MiniclError(f"{run.path} holds a run of train.py. Use another folder, or overwrite=True.")
                if run.has_run and overwrite:
                    run.remove_outputs()
                run.commit(self._describe() | {"state": self._put_state(run)})

        self.network.dist.on_main(write)

    @classmethod
    def load(
        cls,
        folder: Folder,
        *,
        after: str | None = None,
        model: Folder | None = None,
        method: Method | None = None,
        **options: Any,
    ) -> "Learner":
        """`after` names a task of a train.py run, and gives the model as it was then.

        `model` is where the base model is now, if it moved. `method` is a new object like the one the run was given.
        """
        run = RunFolder(folder)
        manifest = run.read()
        if manifest["has_own_method"] and method is None:
            raise MiniclError(f"{run.path} was saved with a {manifest['method']} object. Pass a new one as method=.")
        if model is None and os.path.isabs(manifest["model"]) and not os.path.isdir(manifest["model"]):
            raise MiniclError(f"The run's base model is no longer at {manifest['model']}. Give its place with --model.")
        for name in FIXED_BY_TRAINING:
            if options.get(name, trained_with := manifest["settings"][name]) != trained_with:
                raise MiniclError(f"{run.path} was trained with {name} {trained_with}, which cannot be changed.")
        learner = cls(model or manifest["model"], method or manifest["method"], **manifest["settings"] | options)
        learner._check_base(manifest)
        count = len(manifest["tasks"])
        if after is not None:
            count = find_name(after, manifest["tasks"]) + 1
        state = manifest["state"]
        if count < len(manifest["tasks"]):
            if "run" not in manifest:
                raise MiniclError(f"{run.path} holds the final model only. train.py keeps one for each task.")
            state = {"weights": manifest["run"]["snapshots"][count - 1], "memory": None}
        learner._restore(run, state, manifest["tasks"][:count], manifest["privacy"][:count])
        return learner

    @classmethod
    def load_official(
        cls, folder: Folder, model: Folder, lora_alpha: float = 32, *, after: str | None = None, **options: Any
    ) -> "Learner":
        """What the official GainLoRA code saved, for evaluation. It stores neither the model's name nor alpha."""
        tasks = official_tasks(Path(folder).expanduser())
        if not tasks:
            raise MiniclError(f"{folder} is no official checkpoint: it has no folder like 1-TASK/saved_weights.")
        names = [name for name, _ in tasks]
        count = len(names) if after is None else find_name(after, names) + 1
        is_t5 = open_model(model, Distributed()).is_encoder_decoder
        method, found, state = read_official([path for _, path in tasks[:count]], is_t5)
        learner = cls(model, method, lora_alpha=lora_alpha, **found | options)
        try:
            learner.adapters.load_state_dict(state, with_memory=False)
        except MiniclError as error:
            raise MiniclError(f"{folder} does not fit the model {model}. {error}") from error
        learner.tasks, learner.privacy, learner._has_memory = names[:count], [None] * count, False
        return learner

    def export_peft(self, folder: Folder) -> None:
        """All branches as one adapter that `peft` loads. For methods without gates."""
        self.network.dist.on_main(lambda: export.export_peft(self.network, self.model, Path(folder).expanduser()))

    def merge(self, folder: Folder) -> None:
        """A plain model folder with the branches added into the weights. For methods without gates."""
        self.network.dist.on_main(lambda: export.merge(self.network, Path(folder).expanduser()))

    def _require_idle(self) -> None:
        if self.adapters.lora.task_count != len(self.tasks):
            raise MiniclError('A task is half learned. Wait for the event "task_end"; train.py can save inside a task.')

    def _finish(self, trainer: Trainer) -> None:
        self.privacy.append(trainer.finish())
        self.tasks.append(trainer.name)

    def _index(self, task: str | None) -> int | None:
        return None if task is None else find_name(task, self.tasks)

    def _hint(self, task: str) -> int | None:
        """Only a method that needs the task id gets it at test time."""
        return self._index(task) if self.adapters.method.needs_task_id and self.tasks else None

    def _encode(self, prompts: Iterable[str], answers: Iterable[str] | None = None) -> list[Pair]:
        if any(
            isinstance(texts, str) or not isinstance(texts, Iterable)
            for texts in (prompts, [] if answers is None else answers)
        ):
            raise MiniclError("Give a list of strings, even for one: [text].")
        items = list(prompts)
        targets = [""] * len(items) if answers is None else list(answers)
        if len(items) != len(targets):
            raise MiniclError(f"There are {len(items)} prompts but {len(targets)} answers. Give one for each.")
        pairs = [item if isinstance(item, Example) else (item, target) for item, target in zip(items, targets)]
        return self.network.encoder.encode(as_examples(pairs, "Input"), "Input", answers is not None)

    def _describe(self) -> Manifest:
        files = self.network.files
        base = {"model": self.model, "model_fingerprint": files.fingerprint, "model_files": files.small_fingerprints}
        method = {"method": self.method, "has_own_method": self._has_own_method, "settings": self.settings.saved()}
        return base | method | {"tasks": list(self.tasks), "privacy": list(self.privacy)}

    def _check_base(self, manifest: Manifest) -> None:
        if self.network.dist.on_main(lambda: self.network.files.fingerprint) != manifest["model_fingerprint"]:
            raise MiniclError(
                f"The weights of {self.model} are not those that the run was trained on ({manifest['model']}, as it "
                "was then). Give the original model with --model."
            )
        # Only a warning, since a library that saves the model again rewrites these without changing their meaning.
        now, then = self.network.files.small_fingerprints, manifest["model_files"]
        if changed := sorted(name for name in now.keys() | then.keys() if now.get(name) != then.get(name)):
            warn(f"{', '.join(changed)} of {self.model} changed since the run was trained. Its answers may differ.")

    def _put_state(self, run: RunFolder) -> dict[str, str | None]:
        """The memory has a file of its own, since only the newest is worth keeping."""
        weights = self.adapters.state_dict()
        memory = {name: weights.pop(name) for name in self.adapters.memory_names()}
        weights |= {f"vocabulary.{name}": rows.to("cpu", copy=True) for name, rows in self.network.new_rows.items()}
        memory_file = run.put_tensors("memory", memory) if self._has_memory else None
        return {"weights": run.put_tensors("weights", weights), "memory": memory_file}

    @torch.inference_mode(False)
    def _restore(self, run: RunFolder, state: dict[str, Any], tasks: list[str], privacy: list[Any]) -> None:
        def read() -> dict[str, Tensor]:
            return run.get_tensors(state["weights"]) | (run.get_tensors(state["memory"]) if state["memory"] else {})

        tensors = self.network.dist.on_main(read)
        for name, rows in self.network.new_rows.items():
            rows.copy_(tensors.pop(f"vocabulary.{name}", rows))
        self.adapters.load_state_dict(tensors, with_memory=bool(state["memory"]))
        self.tasks, self.privacy = list(tasks), list(privacy)
        self._has_memory = bool(state["memory"]) or not self.adapters.memory_names()


def find_name(name: str, names: list[str]) -> int:
    index = match_name(name, names) if isinstance(name, str) else None
    if index is None:
        raise MiniclError(f"{name!r} does not name one learned task. The tasks are: {', '.join(names) or 'none yet'}.")
    return index
