"""Predict on unlabelled inputs. Each prediction has an answer, a task and a confidence."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ..core.generation.choices import answer_probabilities
from ..core.generation.generate import generate_ids
from ..core.messages import MiniclError, log, progress, warn
from ..core.models.tokens import Pair
from ..data.example import Example
from ..data.files.records import Record
from ..data.files.unlabelled import OUTPUT_SUFFIXES, read_unlabelled, write_rows
from ..data.loading import warn_about_header
from ..data.options import DataOptions
from ..data.prompts import Recipe
from ..data.tokenizing import ExampleTokenizer
from ..inference.answering import Answerer
from ..inference.routing import find_name, group_places
from ..learner import Learner
from ..metrics.calibration import FEWEST_ROWS
from ..settings import Decoding
from ..store.folder import LOCK, MANIFEST, OUTPUTS

ROWS_AT_A_TIME = 1024
FILE_OPTIONS = ("input_field", "no_header", "encoding", "skip_incomplete", "choices_field")
Choices = Sequence[str] | Literal["own"] | None  # "own" means the task's labels, if it has any


@dataclass(frozen=True)
class Prediction:
    text: str | None = None
    task: str | None = None  # None for the base model, or a model that several tasks share
    confidence: float | None = None


class Predictor:
    def __init__(
        self,
        learner: Learner,
        task: str | None,
        choices: Choices,
        decoding: Decoding,
        min_confidence: float | None = None,
    ) -> None:
        if min_confidence is not None and not 0 <= min_confidence <= 1:
            raise MiniclError(f"--min-confidence must be from 0 to 1, not {min_confidence}.")
        self.min_confidence = min_confidence or 0
        self.calibrations = learner.history.manifest.latest("calibrations")
        self.learner, self.choices, self.decoding = learner, choices, decoding
        self.is_routed = learner.adapters.method.uses_one_branch
        self.definitions = learner.dispatcher.definitions()  # of the tasks that may answer
        self.named = None
        names = list(self.definitions)
        if task is not None:
            self.named = names[find_name(task, names)]
            self.definitions = {self.named: self.definitions[self.named]}
        elif len(names) == 1 and (learner.adapters.method.needs_task_id or not self.is_routed):
            self.named = names[0]

    def recipe(self) -> Recipe:
        """Return the recipe with which to read inputs, which all candidate tasks must share."""
        definitions = list(self.definitions.values())
        if not definitions:
            return Recipe.for_examples([])
        recipes = {
            replace(x.recipe, target="", optional=(), whole_lists=False) for x in definitions
        }
        modes = {(x.tokenization.chat, x.tokenization.special_tokens) for x in definitions}
        if len(recipes) > 1 or (len(modes) > 1 and not self.is_routed):
            raise MiniclError(
                "The tasks' fields, templates or chat modes differ, so say which is meant with "
                f"--task: {', '.join(self.definitions)}."
            )
        optional = set.intersection(*(set(x.recipe.optional) for x in definitions))
        return replace(definitions[0].recipe, optional=tuple(sorted(optional)))

    def labels(self, name: str | None) -> Sequence[str] | None:
        record = self.learner.history.manifest.task(name or "")
        if self.choices != "own" and (self.choices or not (record and record.head)):
            return self.choices
        if name is not None:
            return self.definitions[name].labels
        if self.is_routed:
            return None  # the base model answers freely
        label_sets = {definition.labels for definition in self.definitions.values()}
        return label_sets.pop() if len(label_sets) == 1 else None

    def predict(self, examples: list[Example]) -> list[Prediction]:
        names: list[str | None] = [self.named] * len(examples)
        if self.is_routed and not self.named:
            names = self.learner.dispatcher.route(examples)
        found = [Prediction()] * len(examples)
        for name, places in group_places(names).items():
            answers = self.answer([examples[place] for place in places], name)
            for place, (text, confidence) in zip(places, answers):
                is_sure = confidence >= self.min_confidence
                found[place] = Prediction(text if is_sure else None, name, confidence)
        return found

    def answer(self, examples: list[Example], name: str | None) -> list[tuple[str, float]]:
        """Return each example's answer and its probability."""
        labels = self.labels(name)
        calibration = self.calibrations.get(name or "") if labels else None
        if self.min_confidence and not calibration and (name or not self.is_routed):
            warn(
                "The confidence is not calibrated, so --min-confidence is a rough guide. That "
                f"needs a known task with labels, and {FEWEST_ROWS} rows held out of training."
            )

        def work(examples: list[Example], tokenizer: ExampleTokenizer, branch: int | None) -> list:
            answerer = Answerer(self.learner.network, self.learner.history, tokenizer, branch, name)
            if self.choices == "own" and examples[0].choices:
                return answerer.choose(examples)
            if not labels:
                return self.answer_freely(answerer, examples)
            logits, in_scope = answerer.label_scores(examples, labels, "Input")
            temperature = calibration["temperature"] if calibration else 1
            chances, best = (logits / temperature).softmax(1).max(1)
            return list(zip([labels[i] for i in best.tolist()], (chances * in_scope).tolist()))

        return self.learner.dispatcher.run(work, examples, name)

    def answer_freely(self, answerer: Answerer, examples: list[Example]) -> list[tuple[str, float]]:
        network, tokenizer, branch = answerer.network, answerer.tokenizer, answerer.branch
        pairs = tokenizer.encode(examples, "Input", answers=False)
        answers = generate_ids(network, pairs, branch, self.decoding, tokenizer)
        longest = self.decoding.max_new_tokens or tokenizer.settings.max_target_length
        answered = []
        for example, pair, ids in zip(examples, pairs, answers):
            if len(ids) < longest:  # the model chose to stop, which counts towards the probability
                ids = [*ids, tokenizer.end_id(tokenizer.turns_of(example) is not None)]
            answered.append(Pair(pair.prompt, ids))
        chances = answer_probabilities(network, answered, branch)
        found = list(zip(map(tokenizer.decode, answers), chances))
        for owner, places in answerer.by_owner(examples):
            group, texts = [examples[i] for i in places], [found[i][0] for i in places]
            for place, text in zip(places, answerer.under_present_names(group, owner, texts)):
                is_retired = owner and owner.definition.spellings.meaning(found[place][0]) is None
                found[place] = text, 0.0 if is_retired else chances[place]
        return found

    # Files

    def label_file(self, source: Path, target: Path, given: Mapping[str, Any]) -> int:
        """Write `source`'s rows to `target` with predictions, and return their number.

        `given` has the reading options of this file.
        """
        dist, recipe = self.learner.network.dist, self.recipe()
        options = self.reading_options(given)
        records, prompts = dist.on_main(lambda: read_unlabelled(source, recipe, options))
        found = self.predict_rows(records, prompts, source)

        if skipped := [row.line for row, prompt in zip(records, prompts) if prompt is None]:
            warn(
                f"{source}: {len(skipped):,} rows have no input and no prediction, "
                f"from line {skipped[0]} on."
            )
        foreign = sum(each.task is None for each in found) - len(skipped)
        if self.is_routed and foreign:
            warn(
                f"{foreign:,} rows are like no learned task, and the base model answered them. "
                "--task forces a branch."
            )
        if unsure := sum(each.text is None for each in found) - len(skipped):
            log.info(f"{unsure:,} rows are below --min-confidence, and have no prediction.")
        dist.on_main(lambda: write_rows(target, records, as_columns(found), source, options))
        return len(records)

    def reading_options(self, given: Mapping[str, Any]) -> DataOptions:
        own = {name: given[name] for name in FILE_OPTIONS if name in given}
        record = self.learner.history.manifest.task(next(iter(self.definitions), ""))
        if record:
            # Without a header, the task's fields are the numbers of columns.
            is_numbered = record.reading.no_header and own.get("input_field", "1").isdigit()
            own = {"no_header": is_numbered} | own
        options = DataOptions.of(own)
        warn_about_header(options, given)
        return options

    def predict_rows(
        self, records: list[Record], prompts: list[Example | None], source: Path
    ) -> list[Prediction]:
        filled = [(place, prompt) for place, prompt in enumerate(prompts) if prompt is not None]
        found = [Prediction()] * len(records)
        with progress(None, "predicting", total=len(filled), unit="rows") as bar:
            for start in range(0, len(filled), ROWS_AT_A_TIME):
                places, examples = map(list, zip(*filled[start : start + ROWS_AT_A_TIME]))
                try:
                    predictions = self.predict(examples)
                except MiniclError as error:
                    line = records[places[self.first_failure(examples)]].line
                    message = f"{source}, line {line}: {error} Nothing was written."
                    raise MiniclError(message) from None
                for place, prediction in zip(places, predictions):
                    found[place] = prediction
                bar.update(len(places))
        return found

    def first_failure(self, examples: list[Example]) -> int:
        """Find, by bisection, the index of an example that fails alone."""
        start, end = 0, len(examples)
        while end - start > 1:
            middle = (start + end) // 2
            try:
                self.predict(examples[start:middle])
                start = middle
            except MiniclError:
                end = middle
        return start


def as_columns(found: Sequence[Prediction]) -> dict[str, list[Any]]:
    return {
        "prediction": [each.text for each in found],
        "task": [each.task for each in found],
        "confidence": [each.confidence and float(f"{each.confidence:.6g}") for each in found],
    }


def check_output(source: Path, target: Path, run: Path) -> None:
    if target.suffix.lower() not in OUTPUT_SUFFIXES:
        raise MiniclError(
            f"--output must end in one of {', '.join(OUTPUT_SUFFIXES)}, which says its format."
        )
    if source.exists() and target.exists() and os.path.samefile(source, target):
        raise MiniclError(f"--output would replace {source}, the input. Give another name.")
    refuse_run_files("--output", target, run)
    nearest = next(folder for folder in target.absolute().parents if folder.exists())
    if target.is_dir() or not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise MiniclError(
            f"Cannot write {target}. Give a file's name, in a folder that you may write in."
        )


def refuse_run_files(flag: str, target: Path, run: Path) -> None:
    """Refuse to write over a file of this run, or of any other."""
    target = target.resolve()
    for folder in target.parents:
        if folder == run.resolve() or (folder / MANIFEST).exists():
            name = target.relative_to(folder).parts[0]
            if name in ("state", MANIFEST, LOCK, *OUTPUTS):
                raise MiniclError(f"{flag} would replace the run's own {name}. Give another name.")
