"""What `minicl.json` holds. A `File` is the name of one in the run's `state/`."""

from dataclasses import dataclass, field
from typing import Any

FORMAT = 2
File = str


@dataclass
class TaskRecord:
    """A column of the score matrix."""

    name: str
    description: dict[str, Any]  # from `Task.describe`
    settings: dict[str, Any]  # its own lengths and training settings
    test: File
    fingerprints: dict[str, Any] | None = None  # of its splits; None if it is private
    asked_as: str | None = None  # the name or path that it was read from
    untrained: float | None = None


@dataclass
class Stage:
    """One call of `learn`: a row of the score matrix."""

    name: str
    tasks: list[str]  # only `joint` has several
    is_new: bool = True  # false if it went on in a branch that the task already had
    settings: dict[str, Any] = field(default_factory=dict)
    data: str | None = (
        None  # the fingerprint of more data for an old task, or its name if it is private
    )
    privacy: dict[str, Any] | None = None
    weights: File | None = None  # whole, or as a patch to the stage before
    log: File | None = None
    log_lines: int = 0
    scores: dict[str, float] = field(default_factory=dict)


@dataclass
class Progress:
    """A stage that has begun."""

    stage: Stage
    memory: File | None
    trainer: File
    position: dict[str, Any]


@dataclass
class Manifest:
    model: str
    model_fingerprint: str
    model_files: dict[str, str]
    method: str
    has_own_method: bool
    settings: dict[str, Any]  # of the `Learner`
    method_options: dict[str, Any] = field(
        default_factory=dict
    )  # what a user's class was made with
    revision: str | None = None  # the model's commit on the hub
    run: dict[str, Any] | None = (
        None  # the settings of train.py or `run`. Without them, nothing is scored.
    )
    versions: dict[str, str] = field(default_factory=dict)
    tasks: list[TaskRecord] = field(default_factory=list)
    planned: list[TaskRecord] = field(default_factory=list)  # asked for, and not yet learned
    watched: list[TaskRecord] = field(default_factory=list)  # scored, and never learned
    stages: list[Stage] = field(default_factory=list)
    initial: File | None = None  # the weights, while there is no stage
    memory: File | None = None  # the newest subspace memories
    answers: File | None = None  # the newest answers and mean gates, by task
    progress: Progress | None = None

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Manifest":
        parts: dict[str, Any] = {
            key: [TaskRecord(**task) for task in values[key]]
            for key in ("tasks", "planned", "watched")
        }
        parts["stages"] = [Stage(**stage) for stage in values["stages"]]
        if progress := values["progress"]:
            parts["progress"] = Progress(**progress | {"stage": Stage(**progress["stage"])})
        return cls(**values | parts)

    def task(self, name: str) -> TaskRecord | None:
        return next(
            (task for task in (*self.tasks, *self.planned, *self.watched) if task.name == name),
            None,
        )

    @property
    def begun_stages(self) -> list[Stage]:
        return [*self.stages, self.progress.stage] if self.progress else self.stages

    def files(self) -> set[File]:
        names = [self.initial, self.memory, self.answers]
        names += [task.test for task in (*self.tasks, *self.planned, *self.watched)]
        names += [name for stage in self.begun_stages for name in (stage.weights, stage.log)]
        if self.progress:
            names += [self.progress.memory, self.progress.trainer]
        return {name for name in names if name}
