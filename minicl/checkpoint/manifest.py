"""The content of `minicl.json`. It is immutable: `History` replaces it through named operations."""

from dataclasses import dataclass, field
from typing import Any

from ..data.definition import TaskDefinition
from ..data.options import DataOptions
from ..settings import Settings, StageTraining, TaskSettings, Tokenization, Training

FORMAT = 3
File = str  # the name of a file in the run's `state/`


@dataclass(frozen=True)
class TaskRecord:
    """What a run stores about a task, which is a column of the score matrix."""

    name: str
    definition: TaskDefinition
    reading: DataOptions  # the flags with which its files were read
    training: StageTraining  # how it was first trained
    test: File
    baseline: dict[str, Any] | None = None  # the commonest label, and its score
    fingerprints: dict[str, Any] | None = None  # of its splits; None if it is private
    asked_as: str | None = None  # the name or path that it was read from
    untrained: float | None = None  # the base model's score

    @property
    def settings(self) -> TaskSettings:
        return TaskSettings(self.definition.tokenization, self.training)


@dataclass(frozen=True)
class Stage:
    """One call of `learn`, which is a row of the score matrix."""

    name: str
    tasks: tuple[str, ...]  # only `joint` has several
    training: StageTraining
    is_new: bool = True  # false if it continued a branch that the task already had
    data: str | None = None  # for more data of an old task: its fingerprint, or a private path
    replaced: TaskRecord | None = None  # that task's record before this stage
    # Settings that had other values in this stage than the manifest shows now.
    other_settings: dict[str, Any] = field(default_factory=dict)
    privacy: dict[str, Any] | None = None
    weights: File | None = None  # complete, or a patch to those of the stage before
    log: File | None = None
    log_lines: int = 0
    scores: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Progress:
    """A stage that has begun and not finished."""

    stage: Stage
    tokenization: Tokenization
    memory: File | None
    trainer: File
    position: dict[str, Any]

    @property
    def settings(self) -> TaskSettings:
        return TaskSettings(self.tokenization, self.stage.training)


@dataclass(frozen=True)
class RunSettings:
    """What train.py was given besides the `Learner`'s settings. Added tasks inherit most of it."""

    training: Training
    reading: DataOptions
    preset: str | None = None
    score: str = "all"
    data_seed: int | None = None

    def by_name(self) -> dict[str, Any]:
        own = {"preset": self.preset, "score": self.score, "data_seed": self.data_seed}
        return own | self.reading.saved() | self.training.saved()


@dataclass(frozen=True)
class Manifest:
    model: str
    model_fingerprint: str
    model_files: dict[str, str]
    method: str
    has_own_method: bool
    settings: Settings
    method_options: dict[str, Any] = field(default_factory=dict)  # of a user's class
    revision: str | None = None  # the model's commit on the hub
    run: RunSettings | None = None  # None for a plain `Learner`, which scores nothing by itself
    versions: dict[str, str] = field(default_factory=dict)
    tasks: tuple[TaskRecord, ...] = ()
    planned: tuple[TaskRecord, ...] = ()  # asked for, and not yet learned
    watched: tuple[TaskRecord, ...] = ()  # scored, and never learned
    stages: tuple[Stage, ...] = ()
    initial: File | None = None  # the weights, while there is no stage
    memory: File | None = None  # the newest subspace memories
    answers: File | None = None  # the newest answers and mean gates, by task
    progress: Progress | None = None

    @property
    def records(self) -> tuple[TaskRecord, ...]:
        return self.tasks + self.planned + self.watched

    def task(self, name: str) -> TaskRecord | None:
        return next((record for record in self.records if record.name == name), None)

    @property
    def branches(self) -> list[str]:
        """The name of each stage that began a task, oldest first."""
        return [stage.name for stage in self.stages if stage.is_new]

    @property
    def begun_stages(self) -> tuple[Stage, ...]:
        return (*self.stages, self.progress.stage) if self.progress else self.stages

    def tasks_after(self, stage_count: int) -> tuple[TaskRecord, ...]:
        """Return the learned tasks' records as they were after this many stages."""
        records = {record.name: record for record in self.tasks}
        for stage in reversed(self.stages[stage_count:]):
            if stage.replaced:
                records[stage.replaced.name] = stage.replaced
        learned = {name for stage in self.stages[:stage_count] for name in stage.tasks}
        return tuple(record for record in records.values() if record.name in learned)

    def stage_records(self) -> list[tuple[int, Stage, TaskRecord]]:
        """Return each stage's number, the stage, and each of its tasks as that stage left it."""
        records, found = {record.name: record for record in self.tasks}, []
        for number, stage in reversed(list(enumerate(self.stages, 1))):
            found += [(number, stage, records[name]) for name in reversed(stage.tasks)]
            if stage.replaced:
                records[stage.replaced.name] = stage.replaced
        return found[::-1]

    def as_first_learned(self, record: TaskRecord) -> TaskRecord:
        earlier = (stage.replaced for stage in self.stages if stage.name == record.name)
        return next(filter(None, earlier), record)

    def settings_by_name(self) -> dict[str, Any]:
        """Return all settings of the run, by the names of their flags."""
        if self.run is None:
            return self.settings.saved()
        return {"method": self.method} | self.run.by_name() | self.settings.saved()

    def files(self) -> set[File]:
        names = [self.initial, self.memory, self.answers]
        names += [record.test for record in self.records]
        for stage in self.begun_stages:
            names += [stage.weights, stage.log, stage.replaced.test if stage.replaced else None]
        if self.progress:
            names += [self.progress.memory, self.progress.trainer]
        return {name for name in names if name}
