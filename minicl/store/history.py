"""A run's manifest and its files. Every change to a manifest is a named operation of this class."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..core.messages import MiniclError, warn
from ..data.task import Task
from ..settings import PER_TASK, Settings
from .files import Store, chain, is_complete
from .folder import RunFolder
from .manifest import BY_TASK, File, Manifest, Progress, RunSettings, Stage, TaskRecord
from .migration import migrate
from .patches import State
from .records import is_scored_alike, outdated
from .serialization import from_json, to_json

MOST_READS = 20  # of a folder that changes while it is read
MODEL_FIELDS = ("model", "model_files", "revision", "method", "has_own_method", "method_options")


class History:
    def __init__(self, manifest: Manifest, store: Store | None = None) -> None:
        self._manifest = manifest
        self.store = store or Store()
        self.origin: str | None = None  # the checksum of the checkpoint that this one continues
        self.published_in: Path | None = None  # the folder whose outputs are known to be current
        self.has_stale_scores = False  # settings have changed since the last stage was scored
        has_untrained = any(record.untrained is not None for record in manifest.tasks)
        self.scores_untrained = has_untrained or not manifest.run

    @property
    def manifest(self) -> Manifest:
        return self._manifest

    def task(self, record: TaskRecord) -> Task:
        """Return a stored task with its test split."""
        test = self.store.get_examples(record.test)
        return Task.from_definition(record.name, record.definition, record.reading, test)

    def weights(self) -> State:
        """Return the weights after the last finished stage."""
        if self.manifest.stages:
            return self.store.weights_after(self.manifest.stages)
        return self.store.get_tensors(self.manifest.initial)

    def snapshot(self) -> Callable[[], None]:
        """Return a function that goes back to now. Privacy that was spent since stays spent."""
        manifest, contents = self.manifest, dict(self.store.contents)
        was_stale = self.has_stale_scores

        def restore() -> None:
            later = self.manifest.stages[len(manifest.stages) :]
            spent = self.manifest.discarded_privacy + [x.privacy for x in later if x.privacy]
            self._manifest = replace(manifest, discarded_privacy=spent)
            self.store.contents |= contents
            self.has_stale_scores = was_stale

        return restore

    def has_weights(self) -> bool:
        """Return whether the present weights are stored."""
        stages = self.manifest.stages
        return bool(stages[-1].weights if stages else self.manifest.initial)

    def _change(self, **changes: Any) -> None:
        self._manifest = replace(self._manifest, **changes)

    def _change_last_stage(self, **changes: Any) -> None:
        *earlier, last = self.manifest.stages
        self._change(stages=(*earlier, replace(last, **changes)))

    # Settings

    def set_run(self, run: RunSettings, defaults: Settings, versions: dict[str, str]) -> None:
        """Record a command's settings. `defaults` has those that later tasks will inherit."""
        per_task = {name: getattr(defaults, name) for name in PER_TASK}
        settings = replace(self.manifest.settings, **per_task)
        self._change(run=run, settings=settings, versions=versions)

    def adopt(self, now: Manifest) -> None:
        """Take over the model's present location and the present settings.

        Finished stages keep a note of the values that they were trained with.
        """
        then = self.manifest
        check_same_model(then, now.model, now.model_fingerprint)
        # Only a warning: saving a model again may rewrite these without changing their meaning.
        names = sorted(now.model_files.keys() | then.model_files.keys())
        changed = [x for x in names if now.model_files.get(x) != then.model_files.get(x)]
        if changed:
            warn(
                f"{', '.join(changed)} of {now.model} changed since the run was trained. "
                "Its answers may differ."
            )
        before = then.settings.saved() | then.method_options
        after = now.settings.saved() | now.method_options
        earlier = {
            name: before[name]
            for name in before.keys() & after.keys() - set(PER_TASK)
            if not continues(after[name], before[name], len(then.begun_stages))
        }
        stages = [replace(x, other_settings=earlier | x.other_settings) for x in then.stages]
        model = {name: getattr(now, name) for name in MODEL_FIELDS}
        self._change(**model, settings=now.settings, stages=tuple(stages))
        self.has_stale_scores = bool(earlier)

    # Tasks

    def plan(self, records: Iterable[TaskRecord]) -> None:
        self._change(planned=tuple(records))

    def watch(self, record: TaskRecord) -> None:
        if self.manifest.task(record.name):
            raise MiniclError(
                f"The run already has a task {record.name!r}, so it cannot also watch it."
            )
        self._change(watched=(*self.manifest.watched, record))

    def remove_task(self, name: str, stages: tuple[Stage, ...]) -> None:
        """`stages` are the remaining ones, with the task taken out of their weights."""
        stages = tuple(without(stage, name) for stage in stages)
        tasks = tuple(record for record in self.manifest.tasks if record.name != name)
        self._change(stages=stages, tasks=tasks, answers=None)
        self.clear_scores()  # the present model is not quite the one that was scored

    def change_rows(self, change: Callable[[TaskRecord], TaskRecord]) -> None:
        """Apply `change` to every version of every task."""
        self._change(answers=None)
        self._change_versions(change)
        for group in ("tasks", "watched"):
            self._change(**{group: tuple(map(change, getattr(self.manifest, group)))})
        self.clear_scores()

    def _change_versions(self, change: Callable[[TaskRecord], TaskRecord]) -> None:
        stages = []
        for stage in self.manifest.stages:
            replaced, unwatched = stage.replaced, tuple(map(change, stage.unwatched))
            stages.append(
                replace(stage, replaced=replaced and change(replaced), unwatched=unwatched)
            )
        self._change(stages=tuple(stages))

    def _replace_record(self, new: TaskRecord) -> None:
        for group in ("tasks", "planned", "watched"):
            records = getattr(self.manifest, group)
            self._change(**{group: tuple(new if x.name == new.name else x for x in records)})

    # Stages

    def add_stage(self, stage: Stage, log: list[dict], records: Sequence[TaskRecord]) -> None:
        """Append a finished stage, with the new records of its tasks."""
        stage = replace(stage, log=self.store.put_json("log", log), log_lines=len(log))
        unwatched = tuple(x for x in self.manifest.watched if x.name in stage.tasks)
        stage = replace(stage, unwatched=unwatched)
        for record in records:
            known = self.manifest.task(record.name)
            if known and any(known is learned for learned in self.manifest.tasks):
                self._change_versions(partial(outdated, self.store, known))
                stage = replace(stage, replaced=known)
                self._replace_record(record)
                continue
            if known and known.fingerprints == record.fingerprints:  # it was planned
                untrained = known.untrained if is_scored_alike(known, record) else None
                record = replace(record, asked_as=known.asked_as, untrained=untrained)
            self._change(tasks=(*self.manifest.tasks, record))
        self._change(
            planned=tuple(x for x in self.manifest.planned if x.name not in stage.tasks),
            watched=tuple(x for x in self.manifest.watched if x.name not in stage.tasks),
            stages=(*self.manifest.stages, stage),
            initial=None,
            answers=None,
            progress=None,
            stages_to_rebuild=max(0, self.manifest.stages_to_rebuild - 1),
        )
        if not stage.relabelled:
            self._change(earlier_memory=self.manifest.memory)
        self.has_stale_scores = False

    def set_stages(self, stages: Sequence[Stage]) -> None:
        """Replace the stages by the same ones with other weights or scores."""
        self._change(stages=tuple(stages))

    def undo(self) -> Stage:
        """Remove the last stage, and return it."""
        manifest, origin = self.manifest, self.origin
        stage = check_can_undo(manifest)
        self.go_back_to(len(manifest.stages) - 1, keep_progress=False)
        spent = [stage.privacy] if stage.privacy else []
        self._change(discarded_privacy=manifest.discarded_privacy + spent)
        if stage.relabelled:
            self._change(memory=manifest.memory, earlier_memory=manifest.earlier_memory)
        else:
            self._change(memory=manifest.earlier_memory)
        self.origin = origin
        self.clear_scores()  # a task may have been forgotten since
        return stage

    def discard_unfinished(self) -> None:
        if self.manifest.progress and self.manifest.progress.stage.training.is_private:
            raise MiniclError(
                "Starting the unfinished task again would spend its privacy budget twice. "
                "Resume it instead."
            )
        self._change(progress=None, planned=())

    def begin_rebuild(self, identity: str, stage_count: int) -> None:
        self._change(rebuilt_from=identity, stages_to_rebuild=stage_count)

    def go_back_to(self, stage_count: int, keep_progress: bool) -> None:
        """Drop later stages. They are still in the folder, so saving there needs `overwrite`."""
        manifest = self.manifest
        if stage_count < len(manifest.stages):
            self._change(stages=manifest.stages[:stage_count], memory=None, answers=None)
            self._change(tasks=manifest.tasks_after(stage_count), planned=(), progress=None)
            unwatched = [x for stage in manifest.stages[stage_count:] for x in stage.unwatched]
            self._change(watched=(*manifest.watched, *unwatched), earlier_memory=None)
            self._change(rebuilt_from=None, stages_to_rebuild=0)
            self.origin = None
        elif manifest.progress and not keep_progress:
            self._change(progress=None)
            self.origin = None

    def set_weights(self, weights: File | None, memory: File | None) -> None:
        """Record the weights after the last stage, or the initial ones if there is none."""
        if self.manifest.stages:
            self._change_last_stage(weights=weights)
        else:
            self._change(initial=weights)
        self._change(memory=memory)
        self.store.keep_only(self.manifest.files())

    def set_general(self, examples: File | None, given_prompts: str | None) -> None:
        self._change(general=examples, given_prompts=given_prompts)

    def set_progress(self, progress: Progress | None) -> None:
        self._change(progress=progress)

    def count_as_spent(self, lines: list[dict]) -> None:
        """Count logged steps of the unfinished stage as taken, although their weights were lost."""
        progress = self.manifest.progress
        assert progress
        log = self.store.put_json("log", self.store.get_json(progress.stage.log, []) + lines)
        stage = replace(progress.stage, log=log, log_lines=progress.stage.log_lines + len(lines))
        position = progress.position | {"step": progress.position["step"] + len(lines)}
        self.set_progress(replace(progress, stage=stage, position=position))

    # Scores

    def set_untrained_score(self, record: TaskRecord, score: float | None) -> None:
        self._replace_record(replace(record, untrained=score))

    def add_scores(self, found: Mapping[str, dict], answers: Mapping[str, Any]) -> None:
        """Add to the last stage's fields in `BY_TASK`, and record the answers and mean gates."""
        stage = self.manifest.stages[-1]
        self._change_last_stage(**{x: getattr(stage, x) | found[x] for x in found})
        answers = {**self.store.get_json(self.manifest.answers, {}), **answers}
        self._change(answers=self.store.put_json("answers", dict(sorted(answers.items()))))

    def add_cost(self, **cost: Any) -> None:
        if self.manifest.stages:
            self._change_last_stage(cost=self.manifest.stages[-1].cost | cost)

    def add_fast_paths(self, names: Iterable[str]) -> None:
        """Record fast paths that trained or scored the last stage."""
        if paths := sorted({*self.manifest.stages[-1].cost.get("fast_paths", ()), *names}):
            self.add_cost(fast_paths=paths)

    def set_drift(self, drift: float | None) -> None:
        self._change_last_stage(drift=drift)

    def clear_scores(self) -> None:
        """Have the last stage scored again."""
        if self.manifest.stages:
            self._change_last_stage(scores={}, delivery_scores={}, drift=None)
        self.has_stale_scores = False

    # Reading and writing

    @classmethod
    def read(
        cls, folder: RunFolder, stage_count: Callable[[Manifest], int] | None = None
    ) -> "History":
        """Read a checkpoint. `stage_count` picks an earlier stage, whose weights are read too."""
        for _ in range(MOST_READS):
            stored = folder.read()
            try:
                return cls._read(folder, stored, stage_count)
            except MiniclError:
                if folder.read() == stored:  # otherwise training has moved on, and removed a file
                    raise
        raise MiniclError(
            f"{folder.path} changes faster than it can be read. Try again, or raise --save-every."
        )

    @classmethod
    def _read(cls, folder: RunFolder, stored: dict[str, Any], stage_count: Any) -> "History":
        store = Store(folder.path.absolute())
        history = cls(from_json(Manifest, migrate(stored, folder, store)), store)
        history.origin = stored["checksum"]
        needed = history._files_in_memory()
        if stage_count:
            needed.update(chain(history.manifest.stages[: stage_count(history.manifest)]))
        store.contents = {name: store.get(name) for name in sorted(needed)}
        return history

    def _files_in_memory(self) -> set[File]:
        stages = self.manifest.stages
        large: set[File | None] = {
            x.weights for x in stages if x.weights and is_complete(x.weights)
        }
        large |= {record.head.sums for record in self.manifest.all_versions if record.head}
        return self.manifest.files() - large | set(chain(stages))

    def verify(self, folder: RunFolder) -> None:
        """Check the files that reading left on the disk."""
        for name in sorted(self.manifest.files() - self.store.contents.keys()):
            folder.get(name)

    def is_new_here(self, folder: str | os.PathLike) -> bool:
        return self.published_in != RunFolder(folder).path.absolute()

    def write(self, folder: RunFolder, overwrite: bool) -> None:
        """Commit a checkpoint to a folder that is locked."""
        store, found = self.store, folder.state_files()
        if folder.has_run and not overwrite:
            there = folder.read()
            if there["checksum"] != self.origin and there.get("run"):
                raise MiniclError(
                    f"{folder.path} holds a run of train.py, with work that this learner lacks. "
                    "Use another folder, or overwrite=True."
                )
        if self.manifest.run:
            folder.check_usable()
        self._drop_lost_weights(folder)
        files = self.manifest.files()
        for name in sorted(files):
            if not folder.holds(name):
                folder.put(name, store.get(name))
        self.origin = folder.commit(to_json(self.manifest), files, found)
        store.source = folder.path.absolute()
        store.keep_only(self._files_in_memory())

    def _drop_lost_weights(self, folder: RunFolder) -> None:
        """Stop naming weights that are neither in memory nor on disk, and patches to them."""
        places = [place for place in (folder.path, self.store.source) if place]
        stages, is_lost = [], False
        for stage in self.manifest.stages:
            if stage.weights and is_complete(stage.weights):
                is_lost = stage.weights not in self.store.contents
                is_lost = is_lost and not any((place / stage.weights).exists() for place in places)
            if is_lost and stage.weights:
                warn(
                    f"{self.store.source} no longer has the model as it was after {stage.name!r}, "
                    "so it is not saved."
                )
                stage = replace(stage, weights=None)
            stages.append(stage)
        self._change(stages=tuple(stages))


def check_can_undo(manifest: Manifest) -> Stage:
    """Return the last stage, if the run can go on from the one before it."""
    if manifest.is_unfinished:
        raise MiniclError("The run has an unfinished task. Finish or discard that first.")
    if len(manifest.stages) < 2:
        raise MiniclError(
            "The run has no earlier stage to go back to. To start again, give --overwrite."
        )
    *earlier, stage = manifest.stages
    chain(earlier)  # raises if those weights were not kept
    lacking = None
    if manifest.memory and not manifest.earlier_memory and not stage.relabelled:
        lacking = f"the subspace memory of {manifest.method}"
    elif stage.replaced and stage.replaced.head and not stage.replaced.head.sums:
        lacking = f"the sums of the head of {stage.name!r}"
    if lacking:
        raise MiniclError(
            f"Stage {len(manifest.stages)} cannot be undone: the run no longer has {lacking} from "
            "before it, since it keeps only one earlier copy. That model can still answer, with "
            f"eval.py --after {len(earlier)}."
        )
    return stage


def continues(new: Any, old: Any, stage_count: int) -> bool:
    """Return whether a setting is unchanged. A list with a value per task may grow."""
    if isinstance(new, list) and not isinstance(old, list):
        old = [old] * stage_count
    if isinstance(new, list) and len(new) > len(old) >= stage_count:
        return new[:stage_count] == old[:stage_count]
    return bool(new == old)


def check_same_model(manifest: Manifest, model: str, fingerprint: str) -> None:
    if fingerprint != manifest.model_fingerprint:
        raise MiniclError(
            f"The weights of {model} are not those that the run was trained on "
            f"({manifest.model}, as it was then). Give the original model with --model. "
            "To train another model, use another --out."
        )


def without(stage: Stage, name: str) -> Stage:
    """Remove a task's scores from a stage."""
    kept: dict[str, Any] = {}
    for field in BY_TASK:
        kept[field] = {task: x for task, x in getattr(stage, field).items() if task != name}
    return replace(stage, **kept)
