"""A task: named splits of prompts with their answers."""

import copy
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from ..messages import MiniclError, warn
from ..metrics.scores import METRICS, MOST_LABELS, NUMBER, plain, score, warn_about_labels
from .conversations import Turns, as_plain_text, is_messages, read_turns
from .options import DataOptions

MOST_CHOICES = 1000
LONGEST_LABEL = 8  # words
CUT_LEFT = (0, 0)  # as an input span: a long prompt loses its start
RESULT_MARKERS = ("####", "Answer:", "The answer is")


@dataclass(frozen=True, slots=True)
class Example:
    prompt: str
    answers: tuple[str, ...]
    # Where the input lies in the prompt, in characters. Only that part is cut from a long prompt.
    input_span: tuple[int, int] | None = None
    # A conversation's (role, content) turns before the answer. `prompt` is then the same as plain text.
    messages: Turns | None = None

    @property
    def group(self) -> str:
        """Equal for all turns of one conversation."""
        if not self.messages:
            return self.prompt
        first_question = next(
            (place for place, (role, _) in enumerate(self.messages) if role == "user"), 0
        )
        return as_plain_text(self.messages[: first_question + 1])


Prompt = str | Sequence[Mapping[str, Any]] | Example  # a text, or a list of messages


class Task:
    """Each split holds `(prompt, answer)` pairs. A prompt may be a list of messages, and an answer a list of texts.

    `metric` is "exact_match", "number" or "rouge_l". By default it is exact match when the answers are repeated labels.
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
        self.metric = metric or suitable_metric(self.train + self.test, self.options)
        self.labels = self.labels_in(self.train)  # None unless the answers are a closed set
        self.recipe: dict[str, Any] | None = None  # how a file's fields became the prompts
        self.unused: list[str] = []  # the file's other fields
        self.data_seed: int | None = None  # if it differs from the seed of training

    def __repr__(self) -> str:
        sizes = f"{len(self.train)} train, {len(self.dev)} dev, {len(self.test)} test"
        return f"Task({self.name!r}, {sizes}, {self.metric})"

    def require(self, split: str) -> list[Example]:
        examples: list[Example] = getattr(self, split)
        if not examples:
            raise MiniclError(
                f"The {split} split of task {self.name!r} is empty. Give it at least one example."
            )
        return examples

    def with_more(self, more: "Task") -> "Task":
        """This task, to be trained on the other's examples. Its test split stays, so its scores stay comparable."""
        tested = {example.prompt for example in self.test}
        examples = more.require("train") + (more.test if more.held_out else [])
        task = copy.copy(self)
        task.train, task.dev = (
            [example for example in examples if example.prompt not in tested],
            more.dev,
        )
        task.data_seed = more.data_seed
        if self.labels:
            task.labels = sorted(
                {*self.labels, *(answer for each in task.train for answer in each.answers)}
            )
        if len(task.train) < len(examples):
            warn(f"Task {self.name!r}: new examples that are in its test split are left out.")
        if more.test and not more.held_out:
            warn(f"Task {self.name!r} keeps its test split. The new test examples are not used.")
        return task

    def labels_in(self, examples: Sequence[Example]) -> list[str] | None:
        labels = sorted({answer for example in examples for answer in example.answers})
        is_closed = are_labels(examples if examples is self.test else [*examples, *self.test])
        return (
            labels
            if is_closed and not self.options.answer_after and 1 < len(labels) <= MOST_CHOICES
            else None
        )

    @property
    def is_strict(self) -> bool:
        """Benchmarks, and tasks that began under earlier rules, are scored as they always were."""
        return not self.layout and self.options.rules > 1

    def score(self, example: Example, prediction: str) -> float:
        prediction, *references = (
            after(text, self.options) for text in (prediction, *example.answers)
        )
        value = score(self.metric, prediction, references, self.is_strict, example.prompt)
        if value == 100 and self.is_strict and self.metric != "number" and self.labels:
            # Labels may differ in no more than their case or a full stop.
            is_exact = prediction.strip() in [reference.strip() for reference in references]
            if (
                not is_exact
                and sum(
                    score(self.metric, prediction, [label], True) == 100 for label in self.labels
                )
                > 1
            ):
                return 0.0
        return value

    def mean_score(self, examples: Sequence[Example], predictions: Sequence[str]) -> float:
        return fmean(map(self.score, examples, predictions))

    def warn_about_scores(self) -> None:
        answers = [answer for example in self.test for answer in example.answers]
        if self.layout == "trace":
            return
        if not self.is_strict:
            warn_about_labels(self.metric, answers, self.name)
            return
        spellings = Counter(plain(label) for label in self.labels or [])
        if twins := [label for label in self.labels or [] if spellings[plain(label)] > 1]:
            warn(
                f"Task {self.name!r}: {', '.join(map(repr, twins[:6])):.200} count as different labels."
            )
        answers += [example.answers[0] for example in self.train]
        for marker in () if self.options.answer_after else RESULT_MARKERS:
            if 2 * sum(answer.rfind(marker) > 0 for answer in answers) > len(answers):
                warn(
                    f"Task {self.name!r}: to score the result and not the reasoning, add --answer-after '{marker}'"
                )

    def baseline(self) -> dict[str, Any] | None:
        """For a task with labels: the commonest training answer, and what always giving it would score."""
        if not (self.labels and self.train and self.test):
            return None
        answer = Counter(example.answers[0] for example in self.train).most_common(1)[0][0]
        return {"answer": answer, "score": self.mean_score(self.test, [answer] * len(self.test))}

    def describe(self, is_private: bool = False) -> dict[str, Any]:
        """What a run remembers of the task, as JSON. If it is private, nothing here depends on its training data."""
        found = {
            "metric": self.metric,
            "layout": self.layout,
            "options": self.options.saved(),
            "recipe": self.recipe,
        }
        if is_private:
            return json.loads(
                json.dumps(found | {"labels": self.labels_in(self.test), "baseline": None})
            )
        return json.loads(json.dumps(found | {"labels": self.labels, "baseline": self.baseline()}))

    def test_rows(self) -> list[Any]:
        """The test split, as JSON."""
        return [
            [
                each.prompt,
                each.answers,
                each.input_span,
                *([each.messages] if each.messages else []),
            ]
            for each in self.test
        ]

    @classmethod
    def restore(cls, name: str, description: dict[str, Any], test_rows: list[Any]) -> "Task":
        """The task without its train and dev splits. It scores as the original did."""
        test = [
            Example(
                prompt,
                tuple(answers),
                span and tuple(span),
                tuple(map(tuple, turns[0])) if turns else None,
            )
            for prompt, answers, span, *turns in test_rows
        ]
        options = DataOptions.among(description["options"])
        task = cls(
            name,
            test=test,
            metric=description["metric"],
            layout=description["layout"],
            options=options,
        )
        task.recipe = description.get("recipe")
        task.labels = (
            description["labels"] if "labels" in description else task.labels_in(task.test)
        )  # format 1
        return task

    @property
    def dev_copies_test(self) -> bool:
        """True of all published benchmark tasks. Choosing weights on such a dev split would be choosing on test."""
        return 2 * count_shared(self.dev, self.test) > min(len(self.dev), len(self.test))


def as_examples(items: Iterable[Any], where: str) -> list[Example]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise MiniclError(
            f"{where}: expected a list of (prompt, answer) pairs, not {type(items).__name__}."
        )
    examples = []
    for number, item in enumerate(items, 1):
        if not isinstance(item, Example):
            prompt, answer = (
                item if isinstance(item, tuple | list) and len(item) == 2 else (None, None)
            )
            answers = tuple(answer) if isinstance(answer, tuple | list) else (answer,)
            try:
                turns = read_turns(prompt) if is_messages(prompt) else None
            except MiniclError as error:
                raise MiniclError(f"{where}, example {number}: {error}") from None
            prompt = as_plain_text(turns) if turns else prompt
            if (
                not isinstance(prompt, str)
                or not answers
                or not all(isinstance(text, str) for text in answers)
            ):
                raise MiniclError(
                    f"{where}, example {number}: expected (prompt, answer) as text, not {item!r:.80}."
                )
            item = Example(prompt, answers, None, turns)
        examples.append(item)
    return examples


def as_prompts(prompts: Iterable[Prompt], answers: Iterable[str] | None = None) -> list[Example]:
    for texts in (prompts, [] if answers is None else answers):
        if isinstance(texts, str) or not isinstance(texts, Iterable) or is_messages(texts):
            raise MiniclError("Give a list of strings or of conversations, even for one: [text].")
    items = list(prompts)
    targets = [""] * len(items) if answers is None else list(answers)
    if len(items) != len(targets):
        raise MiniclError(
            f"There are {len(items)} prompts but {len(targets)} answers. Give one for each."
        )
    return as_examples(
        [item if isinstance(item, Example) else (item, x) for item, x in zip(items, targets)],
        "Input",
    )


def after(text: str, options: DataOptions) -> str:
    return text.rpartition(options.answer_after)[2].strip() if options.answer_after else text


def are_labels(examples: Sequence[Example], any_number: bool = True) -> bool:
    """Whether the answers are a closed set: a few, or any number of short ones that mostly repeat."""
    counts = Counter(answer for example in examples for answer in example.answers)
    if len(counts) > max(2, len(examples) // 2):
        return False
    if len(counts) <= MOST_LABELS or not any_number:
        return len(counts) <= MOST_LABELS
    single = sum(count == 1 for count in counts.values())
    return (
        5 * single <= counts.total()
        and median(len(answer.split()) for answer in counts) <= LONGEST_LABEL
    )


def suitable_metric(examples: Sequence[Example], options: DataOptions) -> str:
    if options.answer_after:
        examples = [
            Example("", tuple(after(text, options) for text in each.answers)) for each in examples
        ]
    if are_labels(examples, any_number=options.rules > 1):
        return "exact_match"
    are_numbers = all(
        NUMBER.fullmatch(answer.strip()) for example in examples for answer in example.answers
    )
    return "number" if are_numbers and options.rules > 1 else "rouge_l"


def count_shared(examples: Sequence[Example], others: Sequence[Example]) -> int:
    prompts = {example.prompt for example in others}
    return sum(example.prompt in prompts for example in examples)


def fingerprint(examples: Sequence[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(json.dumps([example.prompt, example.answers]).encode())
    return digest.hexdigest()
