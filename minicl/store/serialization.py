"""Convert typed dataclasses to JSON values and back."""

from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from ..core.utils.options import Options

type_hints = cache(get_type_hints)


def to_json(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float | dict):
        return value
    if isinstance(value, Options):
        return value.saved()
    if is_dataclass(value):
        return {entry.name: to_json(getattr(value, entry.name)) for entry in fields(value)}
    if isinstance(value, tuple | list):
        return [to_json(item) for item in value]
    return value


def from_json(kind: Any, value: Any) -> Any:
    """Build a value of type `kind`. Absent fields of a dataclass get their defaults."""
    if value is None:
        return None
    if get_origin(kind) in (Union, UnionType):
        kind = get_args(kind)[0]
    if get_origin(kind) is tuple:
        return tuple(from_json(get_args(kind)[0], item) for item in value)
    if not (is_dataclass(kind) and isinstance(kind, type)):
        return value
    if issubclass(kind, Options):
        return kind.among(value)
    hints = type_hints(kind)
    return kind(**{name: from_json(hints[name], item) for name, item in value.items()})
