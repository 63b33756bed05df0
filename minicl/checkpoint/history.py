"""All that a learner has been through: a manifest, and the content of its files."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from safetensors.torch import load, save

from ..data.task import Task
from ..messages import MiniclError, warn
from .folder import RunFolder, digest
from .manifest import File, Manifest, Stage, TaskRecord
from .migration import from_format_1
from .patches import State, apply_patch, make_patch

MOST_READS = 20  # of a folder that changes while it is read
LARGEST_PATCH = 0.9  # as a share of the whole state


def is_whole(name: File) -> bool:
    return name.startswith("state/weights-")


def size_of(state: State) -> int:
    return sum(tensor.nbytes for tensor in state.values())


class History:
    """Files are kept in memory, so a learner outlives its folder. Only earlier whole weights stay on the disk."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.contents: dict[File, bytes] = {}
        self.source: Path | None = None  # the folder with the files that are not in `contents`
        self.origin: str | None = None  # the checksum of the checkpoint that this one continues
        self.published_in: Path | None = (
            None  # the folder whose outputs are known to be this history's
        )
        self.is_migrated = False
        self.lacks_memory = False
        self.scores_untrained = True
        self._before: tuple[tuple[File | None, ...], State] = (
            (),
            {},
        )  # some stages' files, and the state after them

    # Files

    def put_tensors(self, role: str, tensors: State) -> File:
        return self._put(role, save(tensors), "safetensors")

    def put_json(self, role: str, value: Any) -> File:
        return self._put(role, json.dumps(value).encode(), "json")

    def get_tensors(self, name: File | None) -> State:
        return load(self._get(name)) if name else {}

    def get_json(self, name: File | None, default: Any = None) -> Any:
        return json.loads(self._get(name)) if name else default

    def _put(self, role: str, content: bytes, suffix: str) -> File:
        name = f"state/{role}-{digest(content)}.{suffix}"
        self.contents[name] = content
        return name

    def _get(self, name: File) -> bytes:
        return (
            self.contents[name] if name in self.contents else RunFolder(self.source or "").get(name)
        )

    def task(self, record: TaskRecord) -> Task:
        return Task.restore(record.name, record.description, self.get_json(record.test))

    # Weights

    def chain(self, stages: Sequence[Stage]) -> list[File]:
        """The files that give the weights after the last of these stages: whole ones, then patches."""
        if not stages:
            return [self.manifest.initial] if self.manifest.initial else []
        chain: list[File] = []
        for stage in reversed(stages):
            if stage.weights is None:
                raise MiniclError(f"The model as it was after {stage.name!r} was not kept.")
            chain.insert(0, stage.weights)
            if is_whole(stage.weights):
                break
        return chain

    def weights_after(self, stages: Sequence[Stage]) -> State:
        known, state = self._before
        chain = tuple(self.chain(stages))
        if chain[: len(known)] != known:
            known, state = (), {}
        for name in chain[len(known) :]:
            state = apply_patch({} if is_whole(name) else state, self.get_tensors(name))
        return state

    def put_weights(self, state: State, earlier: Sequence[Stage]) -> File:
        """As a patch to the weights after the `earlier` stages, where that saves room."""
        if earlier and earlier[-1].weights and self.contents.keys() >= set(self.chain(earlier)):
            before = self.weights_after(earlier)
            self._before = tuple(self.chain(earlier)), before
            patch = make_patch(before, state)
            if size_of(patch) < LARGEST_PATCH * size_of(state):
                return self.put_tensors("patch", patch)
        return self.put_tensors("weights", state)

    def all_weights(self) -> Iterator[tuple[Stage, State | None]]:
        """Each stage with the weights after it, if they were kept."""
        state: State = {}
        for stage in self.manifest.stages:
            if stage.weights:
                state = apply_patch(
                    {} if is_whole(stage.weights) else state, self.get_tensors(stage.weights)
                )
            yield stage, state if stage.weights else None

    def encode_stages(self, stages: Iterable[tuple[Stage, State | None]]) -> list[Stage]:
        """These stages, with these weights stored anew."""
        encoded: list[Stage] = []
        for stage, state in stages:
            encoded.append(
                replace(stage, weights=None if state is None else self.put_weights(state, encoded))
            )
        return encoded

    # Stages

    def add_stage(self, stage: Stage, log: list[dict], records: list[TaskRecord]) -> None:
        """A task that is planned or learned keeps the record that it has."""
        manifest = self.manifest
        stage.log, stage.log_lines = self.put_json("log", log), len(log)
        for record in records:
            if record.name not in [task.name for task in manifest.tasks]:
                known = manifest.task(record.name)
                is_same = known and (known.test, known.fingerprints) == (
                    record.test,
                    record.fingerprints,
                )
                manifest.tasks.append(known if known and is_same else record)
            elif (
                (old := manifest.task(record.name))
                and old.description.get("labels")
                and record.fingerprints
            ):
                # More data may bring more labels.
                old.description["labels"] = sorted(
                    {*old.description["labels"], *(record.description["labels"] or [])}
                )
        manifest.planned = [task for task in manifest.planned if task.name not in stage.tasks]
        manifest.watched = [task for task in manifest.watched if task.name not in stage.tasks]
        manifest.stages.append(stage)
        manifest.initial = manifest.answers = manifest.progress = None

    def go_back_to(self, stage_count: int, keep_progress: bool) -> None:
        """Whatever is dropped here is still in the folder, so saving there then needs `overwrite`."""
        manifest = self.manifest
        if stage_count < len(manifest.stages):
            manifest.stages, manifest.memory, manifest.answers = (
                manifest.stages[:stage_count],
                None,
                None,
            )
            learned = {name for stage in manifest.stages for name in stage.tasks}
            manifest.tasks, manifest.planned = (
                [task for task in manifest.tasks if task.name in learned],
                [],
            )
            manifest.progress = self.origin = None
        if manifest.progress and not keep_progress:
            manifest.progress = self.origin = None

    def adopt_base(self, now: Manifest) -> None:
        """Takes the model's present place and the present settings, if the model is the same."""
        then = self.manifest
        if now.model_fingerprint != then.model_fingerprint:
            raise MiniclError(
                f"The weights of {now.model} are not those that the run was trained on ({then.model}, as it "
                "was then). Give the original model with --model."
            )
        # Only a warning, since a library that saves the model again rewrites these without changing their meaning.
        names = sorted(now.model_files.keys() | then.model_files.keys())
        if changed := [
            name for name in names if now.model_files.get(name) != then.model_files.get(name)
        ]:
            warn(
                f"{', '.join(changed)} of {now.model} changed since the run was trained. Its answers may differ."
            )
        for name in (
            "model",
            "model_files",
            "revision",
            "method",
            "has_own_method",
            "settings",
            "method_options",
        ):
            setattr(then, name, getattr(now, name))

    # Folders

    @classmethod
    def read(
        cls, folder: RunFolder, stage_count: Callable[[Manifest], int] | None = None
    ) -> "History":
        """`stage_count` picks an earlier stage, whose weights are read too."""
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
        history = cls(Manifest("", "", {}, "", False, {}))
        history.source, history.origin = folder.path.absolute(), stored["checksum"]
        if stored["format"] == 1:
            log = folder.read_log() if "run" in stored else []
            history.manifest = from_format_1(stored, log, history.get_json, history.put_json)
            history.is_migrated = True
        else:
            own = ("format", "checksum", "foreign", "owns_outputs")
            history.manifest = Manifest.from_json(
                {key: value for key, value in stored.items() if key not in own}
            )
        manifest = history.manifest
        history.scores_untrained = not manifest.run or any(
            task.untrained is not None for task in manifest.tasks
        )
        needed = history.needed_files()
        if stage_count:
            needed |= set(history.chain(manifest.stages[: stage_count(manifest)]))
        history.contents = {name: history._get(name) for name in sorted(needed)}
        return history

    def needed_files(self) -> set[File]:
        manifest = self.manifest
        earlier = {
            stage.weights for stage in manifest.stages if stage.weights and is_whole(stage.weights)
        }
        return manifest.files() - earlier | set(self.chain(manifest.stages))

    def verify(self, folder: RunFolder) -> None:
        for name in sorted(self.manifest.files() - self.contents.keys()):
            folder.get(name)

    def is_new_here(self, folder: str | os.PathLike) -> bool:
        return self.published_in != RunFolder(folder).path.absolute()

    def write(self, folder: RunFolder, overwrite: bool) -> None:
        """Commits a checkpoint to a folder that is locked."""
        manifest, found = self.manifest, folder.state_files()
        if folder.has_run and not overwrite:
            there = folder.read()
            if there["checksum"] != self.origin and there.get("run"):
                raise MiniclError(
                    f"{folder.path} holds a run of train.py, with work that this learner lacks. "
                    "Use another folder, or overwrite=True."
                )
        if manifest.run:
            folder.check_usable()
        self._drop_lost_weights(folder)
        if self.is_migrated:  # format 1 stored each stage whole
            manifest.stages, self.is_migrated = self.encode_stages(self.all_weights()), False
        for name in sorted(manifest.files()):
            if not folder.holds(name):
                folder.put(name, self._get(name))
        self.origin = folder.commit(asdict(manifest), manifest.files(), found)
        self.source = folder.path.absolute()
        self.contents = {
            name: self.contents[name] for name in self.needed_files() & self.contents.keys()
        }

    def drop_unused_contents(self) -> None:
        self.contents = {
            name: self.contents[name] for name in self.manifest.files() & self.contents.keys()
        }

    def _drop_lost_weights(self, folder: RunFolder) -> None:
        is_lost = False
        for stage in self.manifest.stages:
            if stage.weights and is_whole(stage.weights):
                places = [place / stage.weights for place in (folder.path, self.source) if place]
                is_lost = stage.weights not in self.contents and not any(
                    place.exists() for place in places
                )
            if is_lost and stage.weights:
                warn(
                    f"{self.source} no longer has the model as it was after {stage.name!r}, so it is not saved."
                )
                stage.weights = None
