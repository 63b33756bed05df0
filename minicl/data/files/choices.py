"""Multiple choice: each row has its own list of choices, and its answer names one of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from ...core.messages import MiniclError
from ..example import Example
from .records import Number, Record, from_cell

MOST_CHOICES_IN_A_ROW = 1000
ENOUGH_ROWS = 10  # among this many indices from 0, one is likely to be 0


def choices_in(value: Any, field: str) -> tuple[list[Any], list[Any]]:
    """Return a cell's choices, and their own labels if it has any, as in the ARC data set."""
    value = from_cell(value)
    labels: Any = None
    if isinstance(value, Record) and isinstance(value.get("text"), list):
        value, labels = value["text"], value.get("label")
    elif (
        isinstance(value, Record)
        and any(len(key) > 1 for key in value.spelled)
        and all(isinstance(cell, Number) for cell in value.cells)
    ):
        value = list(value.spelled)  # each choice with its score, as in BIG-bench
    elif isinstance(value, Record):  # {"A": ..., "B": ...}
        value, labels = list(value.cells), list(value.spelled)
    elif isinstance(value, list) and all(isinstance(x, Record) and "text" in x for x in value):
        value, labels = [x["text"] for x in value], [x.get("label") for x in value]
    if not isinstance(value, list) or not 2 <= len(value) <= MOST_CHOICES_IN_A_ROW:
        raise MiniclError(
            f"the field {field!r} must be a list of 2 to {MOST_CHOICES_IN_A_ROW:,} choices, "
            'in JSON, such as ["yes", "no"].'
        )
    return value, list(map(str, labels)) if isinstance(labels, list) else []


def as_letters(answers: Sequence[str], choices: list[Any], labels: list[Any]) -> tuple[str, ...]:
    """Convert the labels that a file gives its choices, such as 1 to 4, or a mask, to letters."""
    if len(answers) == len(choices) and {*answers} == {"0", "1"}:
        return tuple(letter for letter, mark in zip(ascii_uppercase, answers) if mark == "1")
    letters = dict(zip(labels, ascii_uppercase))
    return tuple(letters.get(answer.strip(), answer) for answer in answers)


def by_text(answer: str, choices: Sequence[str]) -> str | None:
    return next((choice for choice in choices if choice.strip() == answer), None)


def by_letter(answer: str, choices: Sequence[str]) -> str | None:
    return dict(zip(ascii_uppercase, choices)).get(answer.strip("().").upper())


def by_index(answer: str, choices: Sequence[str]) -> str | None:
    return {str(index): choice for index, choice in enumerate(choices)}.get(answer)


def by_number(answer: str, choices: Sequence[str] | None) -> str | None:
    return {str(number): choice for number, choice in enumerate(choices or (), 1)}.get(answer)


READINGS: dict[str, Callable[[str, Sequence[str]], str | None]] = {
    "the text of a choice": by_text,
    "its letter": by_letter,
    "its index from 0": by_index,
}


def with_chosen_answers(
    examples: Sequence[Example], rows: Sequence[Record], path: Path
) -> list[Example]:
    """Replace each answer by the text of the choice that it names.

    One reading must fit the whole file, or else each row must have only one meaning.
    """
    meanings = {
        name: [tuple(read(x.strip(), row.choices or ()) for x in row.answers) for row in examples]
        for name, read in READINGS.items()
    }
    fitting = {name: each for name, each in meanings.items() if all(map(all, each))}
    from_one = [tuple(by_number(x.strip(), row.choices) for x in row.answers) for row in examples]
    if all(map(all, from_one)):
        if not fitting:
            fitting = {"its number from 1": from_one}
        elif len(examples) >= ENOUGH_ROWS and list(fitting) == ["its index from 0"]:
            raise MiniclError(
                f"{path}: the answers could count from 0 or from 1. Give them as letters."
            )
    found = []
    for index, (example, row) in enumerate(zip(examples, rows)):
        options = {each[index] for each in (fitting or meanings).values() if all(each[index])}
        answer = f"{path}, {row.place}: the answer {example.answers[0]!r:.60}"
        if not options:
            raise MiniclError(f"{answer} is not {', nor '.join(READINGS)}.")
        if len(options) > 1:
            raise MiniclError(
                f"{answer} could be the text of one choice, or name another. Give the "
                "answers as letters."
            )
        found.append(replace(example, answers=options.pop()))  # type: ignore[arg-type]
    return found
