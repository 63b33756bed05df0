"""A constructor's typed keywords as options, so that a method declares its flags where it uses them."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, Field, dataclass, make_dataclass
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from .options import KINDS, Limit, Options, option


@dataclass(frozen=True)
class Flag:
    """Says more of a keyword: `strength: Annotated[float, Flag("of the pull", POSITIVE)] = 0.1`."""

    help: str = ""
    limit: Limit | None = None
    name: str | None = None  # if it is not the keyword's
    per_task: bool = False  # a list has one value for each task


@dataclass(frozen=True)
class Keyword:
    name: str  # in the constructor
    default: Any  # MISSING if it has none
    about: Mapping[str, Any]  # the arguments of `option`

    def field(self) -> Field:
        default = tuple(self.default) if isinstance(self.default, list) else self.default
        return option(None if default is MISSING else default, **self.about)


def keywords_of(cls: type) -> dict[str, Keyword]:
    """By the option's name. Keywords that text cannot give, such as tensors, are left out."""
    found = {}
    constructor = inspect.getattr_static(cls, "__init__")
    for name, parameter in list(inspect.signature(constructor).parameters.items())[1:]:
        default = MISSING if parameter.default is parameter.empty else parameter.default
        hint = type(default) if parameter.annotation is parameter.empty else parameter.annotation
        if isinstance(hint, str):  # under `from __future__ import annotations`
            with suppress(NameError):
                hint = eval(hint, vars(sys.modules[constructor.__module__]))
        extras = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
        flag = next((extra for extra in extras if isinstance(extra, Flag)), Flag())
        traits = traits_of(get_args(hint)[0] if extras else hint)
        if traits and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            about = traits | {"help": flag.help, "limit": flag.limit, "per_task": flag.per_task}
            found[flag.name or name] = Keyword(name, default, about)
    return found


def traits_of(hint: Any) -> dict[str, Any]:
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Literal:
        return {"kind": type(parts[0]), "choices": parts}
    if origin in (list, tuple, Sequence) and parts:
        item = traits_of(parts[0])
        return item and item | {"many": True, "always_list": True}
    if origin in (Union, UnionType):
        choices = [traits_of(part) for part in parts if part is not type(None)]
        merged = {key: value for choice in choices for key, value in choice.items()}
        if any(choice.get("kind") is float for choice in choices):
            merged["kind"] = float  # which takes whole numbers too
        return merged and merged | {
            "always_list": all(choice.get("always_list") for choice in choices)
        }
    return {"kind": hint} if isinstance(hint, type) and hint in KINDS else {}


def options_class(name: str, keywords: Mapping[str, Keyword]) -> Any:
    entries = [(option_name, Any, keyword.field()) for option_name, keyword in keywords.items()]
    return make_dataclass(name, entries, bases=(Options,), frozen=True)
