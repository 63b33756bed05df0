"""A task: named splits of prompts with their answers."""

import copy
import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ..messages import MiniclError, warn
from ..metrics.scores import METRICS, MOST_LABELS, score, warn_about_labels
from .options import DataOptions


@dataclass(frozen=True, slots=True)
class Example:
    prompt: str
    answers: tuple[str, ...]
    # Where the input lies in the prompt, in characters. Only that part is cut from a long prompt.
    input_span: tuple[int, int] | None = None
    # A conversation's (role, content) turns before the answer. `prompt` is then the same as plain text.
    messages: tuple[tuple[str, str], ...] | None = None


class Task:
    """Each split holds `(prompt, answer)` pairs; an answer may be a list of acceptable texts.

    `metric` is "exact_match" or "rouge_l". By default it is exact match when the answers are a few repeated labels.
    `layout` names the benchmark that the task was read from, if any. `held_out` says that the test split was cut
    from the training file.
    """

    def __init__(
        self,
        name: str,
        train: Iterable[Any] = (),
        test: Iterable[Any] = (),
        dev: Iterable[Any] = (),
        *,
        metric: str | None = None,
        layout: str | None = None,
        held_out: bool = False,
        options: DataOptions | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise MiniclError(f"A task's name must be a non-empty string, not {name!r}.")
        if metric is not None and metric not in METRICS:
            raise MiniclError(f"Unknown metric {metric!r}. Choose from {', '.join(METRICS)}.")
        self.name, self.layout, self.held_out = name, layout, held_out
        self.options = options or DataOptions()
        self.train = as_examples(train, f"Task {name!r}, train")
        self.test = as_examples(test, f"Task {name!r}, test")
        self.dev = as_examples(dev, f"Task {name!r}, dev")
        self.metric = metric or suitable_metric(self.train + self.test)

    def __repr__(self) -> str:
        sizes = f"{len(self.train)} train, {len(self.dev)} dev, {len(self.test)} test"
        return f"Task({self.name!r}, {sizes}, {self.metric})"

    def require(self, split: str) -> list[Example]:
        examples: list[Example] = getattr(self, split)
        if not examples:
            raise MiniclError(f"The {split} split of task {self.name!r} is empty. Give it at least one example.")
        return examples

    def with_more(self, more: "Task") -> "Task":
        """This task, to be trained on the other's examples. Its test split stays, so its scores stay comparable."""
        tested = {example.prompt for example in self.test}
        examples = more.require("train") + (more.test if more.held_out else [])
        task = copy.copy(self)
        task.train, task.dev = [example for example in examples if example.prompt not in tested], more.dev
        if len(task.train) < len(examples):
            warn(f"Task {self.name!r}: new examples that are in its test split are left out.")
        if more.test and not more.held_out:
            warn(f"Task {self.name!r} keeps its test split. The new test examples are not used.")
        return task

    def score(self, example: Example, prediction: str) -> float:
        return score(self.metric, prediction, example.answers)

    def mean_score(self, examples: Sequence[Example], predictions: Sequence[str]) -> float:
        return fmean(map(self.score, examples, predictions))

    def warn_about_scores(self) -> None:
        warn_about_labels(self.metric, (answer for example in self.test for answer in example.answers), self.name)

    def describe(self, is_private: bool = False) -> dict[str, Any]:
        """What a run remembers of the task, as JSON. If it is private, nothing here depends on its training data."""
        return {"metric": self.metric, "layout": self.layout, "options": self.options.saved()}

    def test_rows(self) -> list[Any]:
        """The test split, as JSON."""
        return [[example.prompt, example.answers, example.input_span] for example in self.test]

    @classmethod
    def restore(cls, name: str, description: dict[str, Any], test_rows: list[Any]) -> "Task":
        """The task without its train and dev splits. It scores, and describes itself, as the original did."""
        test = [Example(prompt, tuple(answers), span and tuple(span)) for prompt, answers, span in test_rows]
        options = DataOptions.among(description["options"])
        return cls(name, test=test, metric=description["metric"], layout=description["layout"], options=options)

    @property
    def dev_copies_test(self) -> bool:
        """True of all published benchmark tasks. Choosing weights on such a dev split would be choosing on test."""
        return 2 * count_shared(self.dev, self.test) > min(len(self.dev), len(self.test))


def as_examples(items: Iterable[Any], where: str) -> list[Example]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise MiniclError(f"{where}: expected a list of (prompt, answer) pairs, not {type(items).__name__}.")
    examples = []
    for number, item in enumerate(items, 1):
        if not isinstance(item, Example):
            prompt, answer = item if isinstance(item, tuple | list) and len(item) == 2 else (None, None)
            answers = tuple(answer) if isinstance(answer, tuple | list) else (answer,)
            if not isinstance(prompt, str) or not answers or not all(isinstance(text, str) for text in answers):
                raise MiniclError(f"{where}, example {number}: expected (prompt, answer) as text, not {item!r:.80}.")
            item = Example(prompt, answers)
        examples.append(item)
    return examples


def suitable_metric(examples: Sequence[Example]) -> str:
    distinct = {answer for example in examples for answer in example.answers}
    return "exact_match" if len(distinct) <= min(MOST_LABELS, max(2, len(examples) // 2)) else "rouge_l"


def count_shared(examples: Sequence[Example], others: Sequence[Example]) -> int:
    prompts = {example.prompt for example in others}
    return sum(example.prompt in prompts for example in examples)


def fingerprint(examples: Sequence[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(json.dumps([example.prompt, example.answers]).encode())
    return digest.hexdigest()
