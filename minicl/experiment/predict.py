"""A run at work: answers for inputs that have none, each with its task and a confidence."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ..checkpoint.folder import MANIFEST, OUTPUTS
from ..data.options import DataOptions
from ..data.prompts import Recipe
from ..data.task import Example, Task
from ..data.unlabelled import OUTPUT_SUFFIXES, format_rows, read_unlabelled, recipe_of
from ..generation.choices import answer_probabilities
from ..generation.generate import generate_ids
from ..learner import Learner, find_name
from ..messages import MiniclError, progress, warn
from ..models.packing import Pair
from ..settings import Decoding
from ..utils.files import write_file

ROWS_AT_A_TIME = 1024
Choices = Sequence[str] | Literal["own"] | None  # "own": the task's labels, if it has a set


@dataclass
class Prediction:
    text: str | None = None
    task: str | None = None  # None: the base model, or a model that all tasks share
    confidence: float | None = None


class Predictor:
    def __init__(
        self, learner: Learner, task: str | None, choices: Choices, decoding: Decoding
    ) -> None:
        self.learner, self.choices, self.decoding = learner, choices, decoding
        records = learner.history.manifest.tasks
        if task is not None:
            records = [records[find_name(task, [record.name for record in records])]]
        self.tasks = [learner.history.task(record) for record in records] or [Task("base")]
        self.named = records[0].name if task is not None else None
        if learner.adapters.method.needs_task_id and len(records) == 1:
            self.named = records[0].name

    def recipe(self) -> Recipe:
        recipes = [replace(recipe_of(task), target="") for task in self.tasks]
        if len(set(recipes)) > 1:
            names = ", ".join(task.name for task in self.tasks)
            raise MiniclError(
                f"The tasks' fields or templates differ, so say which is meant with --task: {names}."
            )
        return recipes[0]

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        by_task = defaultdict(list)
        for place, name in enumerate(self.route(examples)):
            by_task[name].append(place)
        found = [Prediction()] * len(examples)
        for name, places in by_task.items():
            for place, (text, confidence) in zip(
                places, self.answer([examples[place] for place in places], name)
            ):
                found[place] = Prediction(text, name, confidence)
        return found

    def route(self, examples: Sequence[Example]) -> list[str | None]:
        if self.named or not (self.learner.adapters.method.uses_one_branch and self.learner.tasks):
            return [
                self.named or (self.tasks[0].name if len(self.learner.tasks) == 1 else None)
            ] * len(examples)
        gates = self.learner.gates(examples)
        return [self.learner.tasks[int(row.argmax())] if row.any() else None for row in gates]

    def labels(self, name: str | None) -> Sequence[str] | None:
        if self.choices != "own":
            return self.choices
        if name is None and self.learner.adapters.method.uses_one_branch:
            return None  # the base model answers for itself
        sets = {tuple(task.labels or ()) for task in self.tasks if name in (None, task.name)}
        return sets.pop() if len(sets) == 1 else None

    def answer(self, examples: list[Example], name: str | None) -> list[tuple[str, float]]:
        learner, labels = self.learner, self.labels(name)
        name = (
            name if learner.adapters.method.uses_one_branch else self.named
        )  # other methods are not told the task
        if labels:
            chances, best = learner.classify(examples, labels, name).max(1)
            return [
                (labels[index], chance) for index, chance in zip(best.tolist(), chances.tolist())
            ]
        encoder, index = learner.encoder(name), learner.branch_of(name)
        pairs = encoder.encode(examples, "Input", answers=False)
        answers = generate_ids(learner.network, pairs, index, self.decoding, encoder)
        longest = self.decoding.max_new_tokens or encoder.settings.max_target_length
        whole = [
            Pair(
                pair.prompt,
                ids
                if len(ids) >= longest
                else [*ids, encoder.end_id(bool(encoder.turns_of(example)))],
            )
            for example, pair, ids in zip(examples, pairs, answers)
        ]
        return list(
            zip(map(encoder.decode, answers), answer_probabilities(learner.network, whole, index))
        )

    def label_file(self, source: Path, target: Path, given: dict[str, Any]) -> int:
        """`given` are reading options that hold for this file. Returns its number of rows."""
        dist, recipe = self.learner.network.dist, self.recipe()
        reading = {name: getattr(self.tasks[0].options, name) for name in ("no_header", "encoding")}
        options = DataOptions.among(reading | given)
        records, prompts = dist.on_main(
            lambda: read_unlabelled(source, recipe, options, options.input_field)
        )
        places = [place for place, prompt in enumerate(prompts) if prompt is not None]
        found = [Prediction()] * len(records)
        with progress(None, "predicting", total=len(places), unit="rows") as bar:
            for start in range(0, len(places), ROWS_AT_A_TIME):
                part = places[start : start + ROWS_AT_A_TIME]
                examples = [prompt for place in part if (prompt := prompts[place])]
                try:
                    predictions = self.predict(examples)
                except MiniclError as error:
                    raise self.located(
                        error, examples, [records[place].line for place in part], source
                    ) from None
                for place, prediction in zip(part, predictions):
                    found[place] = prediction
                bar.update(len(part))
        if len(places) < len(records):
            line = next(record.line for record, prompt in zip(records, prompts) if prompt is None)
            warn(
                f"{source}: {len(records) - len(places):,} rows have no input and no prediction, from line {line} on."
            )
        if self.learner.adapters.method.uses_one_branch and (
            far := sum(found[place].task is None for place in places)
        ):
            warn(
                f"{far:,} rows are like no learned task, and the base model answered them. --task forces a branch."
            )
        added: dict[str, list[Any]] = {
            "prediction": [each.text for each in found],
            "task": [each.task for each in found],
            "confidence": [
                None if each.confidence is None else float(f"{each.confidence:.6g}")
                for each in found
            ],
        }
        text = format_rows(records, added, target.suffix.lower())
        dist.on_main(lambda: write_file(target, text.encode(errors="backslashreplace")))
        return len(records)

    def located(
        self, error: MiniclError, examples: list[Example], lines: list[int], source: Path
    ) -> MiniclError:
        """Halves the rows until one is left that fails alone."""
        while len(examples) > 1:
            half = len(examples) // 2
            try:
                self.predict(examples[:half])
                examples, lines = examples[half:], lines[half:]
            except MiniclError:
                examples, lines = examples[:half], lines[:half]
        return MiniclError(f"{source}, line {lines[0]}: {error} Nothing was written.")


def check_output(source: Path, target: Path, run: Path) -> None:
    if target.suffix.lower() not in OUTPUT_SUFFIXES:
        raise MiniclError(
            f"--output must end in one of {', '.join(OUTPUT_SUFFIXES)}, which says its format."
        )
    if source.exists() and target.exists() and os.path.samefile(source, target):
        raise MiniclError(f"--output would replace {source}, the input. Give another name.")
    if target.resolve().parent == run.resolve() and target.name in (MANIFEST, *OUTPUTS):
        raise MiniclError(f"--output would replace the run's own {target.name}. Give another name.")
    nearest = next(folder for folder in target.absolute().parents if folder.exists())
    if target.is_dir() or not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise MiniclError(
            f"Cannot write {target}. Give a file's name, in a folder that you may write in."
        )
