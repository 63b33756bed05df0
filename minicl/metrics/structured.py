"""Metrics that compare values: JSON, tool calls, and sets of labels."""

import ast
import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from ..replies import parsed, split_calls

FENCE = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL)
SEPARATORS = re.compile(r"[,;|\n]|(?<=\w)#(?=\w)")


def comparable(value: Any) -> Any:
    """Make a value hashable. The order of keys does not count, 1 is 1.0, and true is not 1."""
    if isinstance(value, dict):
        return frozenset((key, comparable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(comparable, value))
    return str(value).encode() if isinstance(value, bool) else value


def json_in(text: str) -> Any:
    """Return the object or list that a text is, perhaps in a code fence, or None."""
    fenced = FENCE.fullmatch(text)
    return parsed(fenced[1] if fenced else text, parse_float=Decimal)


def python_in(text: str) -> Any:
    """Return the dict or list that a text spells as Python prints it, or None."""
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        if text.lstrip().startswith(("[", "{")):
            return json_in(json.dumps(ast.literal_eval(text.strip())))
    return None


def values_match(prediction: str, reference: str) -> bool | None:
    """Compare calls in any order, or JSON. Return None if neither text has either."""
    expected = split_calls(reference)[1]
    if expected or split_calls(prediction)[1]:
        rest, found = split_calls(prediction, may_be_bare=True)
        is_same = Counter(map(comparable, found)) == Counter(map(comparable, expected))
        return is_same and "<tool_call>" not in rest
    predicted, wanted = json_in(prediction), json_in(reference)
    if wanted is None and python_in(reference) is not None:
        predicted, wanted = python_in(prediction), python_in(reference)
    if predicted is None and wanted is None:
        return None
    try:
        return comparable(predicted) == comparable(wanted)
    except RecursionError:
        return False


def are_masks(lists: Sequence[Sequence[Any]]) -> bool:
    """Return whether lists of one length mark each of their positions with 0 or 1."""
    marks = {str(item).lower().removesuffix(".0") for each in lists for item in each}
    lengths = set(map(len, lists))
    return len(lengths) == 1 and min(lengths) > 1 and marks <= {"0", "1", "true", "false"}


def items_in(text: str) -> list[str]:
    """Split a JSON list, or a text with separators, into its items."""
    items = parsed(text)
    if items is None and isinstance(printed := python_in(text), list):
        return list(map(str, printed))
    if not isinstance(items, list):
        return [item for item in SEPARATORS.split(text) if item.strip()]
    return [x if isinstance(x, str) else json.dumps(x, sort_keys=True) for x in items]
