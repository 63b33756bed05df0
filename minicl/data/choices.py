"""Multiple choice: each row has its own list of choices, and its answer names one of them."""

import ast
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from string import ascii_uppercase
from typing import Any

from ..messages import MiniclError
from .example import Example
from .records import Record

MOST_CHOICES_IN_A_ROW = 1000


def choices_in(value: Any, field: str) -> tuple[list[Any], list[Any]]:
    """Return a cell's choices, and their own labels if it has any, as in the ARC data set."""
    if isinstance(value, str):  # a table holds the list as text
        with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            value = [str(item) for item in as_list_literal(value)]
    labels: Any = None
    if isinstance(value, Record) and isinstance(value.get("text"), list):
        value, labels = value["text"], value.get("label")
    elif isinstance(value, Record):  # {"A": ..., "B": ...}
        value, labels = list(value.cells), list(value.spelled)
    elif isinstance(value, list) and all(isinstance(x, Record) and "text" in x for x in value):
        value, labels = [x["text"] for x in value], [x.get("label") for x in value]
    if not isinstance(value, list) or not 2 <= len(value) <= MOST_CHOICES_IN_A_ROW:
        raise MiniclError(
            f"the field {field!r} must be a list of 2 to {MOST_CHOICES_IN_A_ROW:,} choices, "
            'such as ["yes", "no"].'
        )
    return value, labels if isinstance(labels, list) and len(labels) == len(value) else []


def as_list_literal(text: str) -> list[Any]:
    value = ast.literal_eval(text.strip())
    if not isinstance(value, list):
        raise ValueError
    return value


def by_text(answer: str, choices: Sequence[str]) -> str | None:
    return next((choice for choice in choices if choice.strip() == answer), None)


def by_letter(answer: str, choices: Sequence[str]) -> str | None:
    return dict(zip(ascii_uppercase, choices)).get(answer.strip("().").upper())


def by_index(answer: str, choices: Sequence[str]) -> str | None:
    return {str(index): choice for index, choice in enumerate(choices)}.get(answer)


READINGS: dict[str, Callable[[str, Sequence[str]], str | None]] = {
    "the text of a choice": by_text,
    "its letter": by_letter,
    "its index from 0": by_index,
}


def with_chosen_answers(examples: Sequence[Example], lines: Sequence[int]) -> list[Example]:
    """Replace each answer by the text of the choice that it names.

    One reading must fit the whole file, or else each row must have only one meaning.
    """
    meanings = {
        name: [tuple(read(x.strip(), row.choices or ()) for x in row.answers) for row in examples]
        for name, read in READINGS.items()
    }
    fitting = {name: rows for name, rows in meanings.items() if all(map(all, rows))}
    found = []
    for index, (example, line) in enumerate(zip(examples, lines)):
        options = {rows[index] for rows in (fitting or meanings).values() if all(rows[index])}
        answer = f"line {line}: the answer {example.answers[0]!r:.60}"
        if not options:
            raise MiniclError(f"{answer} is not {', nor '.join(READINGS)}.")
        if len(options) > 1:
            raise MiniclError(
                f"{answer} could be the text of one choice, or name another. Give all answers "
                "as letters, or all as indices from 0."
            )
        found.append(replace(example, answers=options.pop()))  # type: ignore[arg-type]
    return found
