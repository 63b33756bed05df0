"""The option system: a typed field with a default, a limit and its help is a keyword in Python and a flag."""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, TypeVar

from ..messages import MiniclError

Limit = tuple[str, Callable[[Any], bool]]
POSITIVE: Limit = ("above 0", lambda value: value > 0)
NOT_NEGATIVE: Limit = ("of 0 or more", lambda value: value >= 0)
TWO_OR_MORE: Limit = ("of 2 or more", lambda value: value >= 2)
BELOW_ONE: Limit = ("from 0 to below 1", lambda value: 0 <= value < 1)
SHARE: Limit = ("above 0 and at most 1", lambda value: 0 < value <= 1)
NOT_BLANK: Limit = ("that is not blank", lambda value: bool(value.strip()))
KINDS = {
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    str: (str, "text"),
    bool: (bool, "a boolean"),
}
Self = TypeVar("Self", bound="Options")


def within(lowest: float, highest: float) -> Limit:
    return f"from {lowest:,} to {highest:,}", lambda value: lowest <= value <= highest


def option(default: Any, kind: type, help: str, limit: Limit | None = None, **traits: Any) -> Any:
    """A field of `Options`, with these traits:

    choices   the values that it may take
    many      one value, or a list; with `always_list`, one value becomes a list
    local     a run neither saves nor compares it
    per_task  each task of a run may have its own value
    hidden    it has no flag
    """
    return field(default=default, metadata={"kind": kind, "help": help, "limit": limit, **traits})


def checked(name: str, value: Any, about: Mapping[str, Any]) -> Any:
    kind, (family, expected) = about["kind"], KINDS[about["kind"]]
    is_valid = isinstance(value, family) and isinstance(value, bool) == (kind is bool)
    if is_valid and kind is float:
        is_valid = math.isfinite(value)
    if about["limit"]:
        expected, is_valid = (
            f"{expected} {about['limit'][0]}",
            is_valid and about["limit"][1](value),
        )
    if "choices" in about:
        expected, is_valid = (
            f"one of {', '.join(map(str, about['choices']))}",
            is_valid and value in about["choices"],
        )
    if is_valid and kind is str and not about.get("local") and re.search("[\ud800-\udfff]", value):
        # Bytes that are not valid in the terminal's encoding reach Python as surrogates, which no tokenizer takes.
        expected, is_valid = "valid Unicode", False
    if not is_valid:
        raise MiniclError(f"{name} ({flag(name)}) must be {expected}, not {value!r}.")
    return kind(value)


def refuse_unknown(given: Iterable[str], names: Sequence[str]) -> None:
    for name in given:
        if name not in names:
            close = difflib.get_close_matches(name, names, 1)
            hint = (
                f"Did you mean {close[0]}?"
                if close
                else f"The options here are {', '.join(names)}."
            )
            raise MiniclError(f"Unknown option {name!r}. {hint}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Options:
    def __post_init__(self) -> None:
        for entry in fields(self):
            value = getattr(self, entry.name)
            if entry.metadata.get("many") and isinstance(value, list | tuple) and value:
                value = [checked(entry.name, item, entry.metadata) for item in value]
            elif value is not None or entry.default is not None:
                value = checked(entry.name, value, entry.metadata)
                value = [value] if entry.metadata.get("always_list") else value
            object.__setattr__(self, entry.name, value)

    @classmethod
    def of(cls: type[Self], values: Mapping[str, Any]) -> Self:
        refuse_unknown(values, [entry.name for entry in fields(cls)])
        return cls(**values)

    @classmethod
    def among(cls: type[Self], values: Mapping[str, Any]) -> Self:
        return cls(
            **{entry.name: values[entry.name] for entry in fields(cls) if entry.name in values}
        )

    def saved(self) -> dict[str, Any]:
        return {
            entry.name: getattr(self, entry.name)
            for entry in fields(self)
            if not entry.metadata.get("local")
        }


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def value_for_task(name: str, values: Any, task_number: int) -> Any:
    """`values` is one value for all tasks, or a list with one for each."""
    if not isinstance(values, Sequence):
        return values
    if task_number > len(values):
        raise MiniclError(
            f"{name} has {len(values)} values, but there are {task_number} tasks. Give one per task."
        )
    return values[task_number - 1]
