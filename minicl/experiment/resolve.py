"""Resolve a command's settings into typed objects. No other module merges settings.

From weakest to strongest, the sources are the defaults, the saved run, the preset, the config
file, the flags, and a task's own table.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..data.loading import reading_as
from ..data.options import DataOptions
from ..data.prompts import Recipe
from ..settings import RULES, TASK_SETTINGS, Settings, TaskSettings, TaskTraining
from ..store.manifest import Manifest, RunSettings, TaskRecord
from .commands import READING, Amend
from .requests import Request

Values = Mapping[str, Any]


@dataclass(frozen=True)
class Resolver:
    saved: Values  # what the command inherits from its run
    given: Values  # the flags, above the config file
    preset: Values = field(default_factory=dict)

    @property
    def values(self) -> Values:
        return {**self.saved, **self.preset, **self.given}

    def settings(self) -> Settings:
        return Settings.among(self.values)

    def run(self) -> RunSettings:
        command = Amend.among(self.values)
        training, reading = TaskTraining.among(self.values), data_options(self.values)
        return RunSettings(training, reading, command.preset, command.score, command.data_seed)

    def reading(self, request: Request, record: TaskRecord | None = None) -> DataOptions:
        """Return how to read a task. `record` is its record, if the run has begun it."""
        # One flag serves all tasks, and only some of them need be multiple choice.
        values = {**self.values, "may_lack_choices": "choices_field" not in request.own}
        return data_options({**values, **request.own, **rules_of(record)})

    def reading_more(
        self, request: Request, record: TaskRecord
    ) -> tuple[DataOptions, Recipe | None]:
        """Return how to read more data for a task: as the task was, unless flags say otherwise."""
        given = {name: x for name, x in {**self.given, **request.own}.items() if name in READING}
        if not record.definition.recipe.choices:  # the flag is then for a watched task
            given["choices_field"] = None
        if self.given.get("data_seed") is not None:
            given["seed"] = self.given["data_seed"]
        given["validate"] = record.reading.validate
        return reading_as(record.reading, record.definition, given)

    def task(self, request: Request, record: TaskRecord | None, base: Values) -> TaskSettings:
        """Return how to train a task. `base` has its own values from a preset or its record."""
        values = {**self.values, **base, **self.given, **request.own, **rules_of(record)}
        return self.settings().for_task({x: values[x] for x in TASK_SETTINGS if x in values})


def inherited_from(manifest: Manifest) -> Values:
    """Return what `--add` and `--forget` take from a run. That excludes how its files were read."""
    values = manifest.settings_by_name()
    if manifest.run is None and manifest.tasks:  # it was saved from Python
        values |= manifest.as_first_learned(manifest.tasks[0]).settings.by_name()
        values["thinking"] = manifest.settings.thinking  # and not what that task's data made of it
    values |= {"model": manifest.model, "rules": RULES, "head": False, "keep_test": False}
    if manifest.tasks:
        values["validate"] = manifest.tasks[0].reading.validate
    return {name: value for name, value in values.items() if name not in READING}


def rules_of(record: TaskRecord | None) -> Values:
    """A task keeps the rules that it began under."""
    if record is None or record.definition.tokenization.rules == RULES:
        return {}
    tokenization = record.definition.tokenization
    return {"rules": tokenization.rules} | ({"chat": "off"} if tokenization.rules == 1 else {})


def data_options(values: Values) -> DataOptions:
    """Build the reading options, with those that follow from a preset or a published order."""
    resolved = {"one_reference": values.get("preset") == "paper", **values}
    for name in (values.get("preset"), (values.get("order") or "").rstrip("123456")):
        if name in ("olora", "trace"):
            resolved["benchmark"] = name
    if values.get("data_seed") is not None:
        resolved["seed"] = values["data_seed"]
    return DataOptions.among(resolved)
