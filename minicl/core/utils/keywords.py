"""Turn a constructor's typed keywords into options, so that a method declares its own flags."""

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
    """Describes a keyword: `strength: Annotated[float, Flag("Weight of the penalty.")] = 0.1`."""

    help: str = ""
    limit: Limit | None = None
    name: str | None = None  # of the flag, if it differs from the keyword's
    per_task: bool = False  # a list has one value for each task
    fixed: bool = False  # it shapes the trained weights, so a saved run cannot change it


@dataclass(frozen=True)
class Keyword:
    name: str  # in the constructor
    default: Any  # MISSING if it has none
    about: Mapping[str, Any]  # the arguments of `option`

    def field(self) -> Field:
        default = tuple(self.default) if isinstance(self.default, list) else self.default
        return option(None if default is MISSING else default, **self.about)


def keywords_of(cls: type) -> dict[str, Keyword]:
    """Return a class's keywords by option name, without those that a flag cannot give."""
    found = {}
    constructor = inspect.getattr_static(cls, "__init__")
    for name, parameter in list(inspect.signature(constructor).parameters.items())[1:]:
        default = MISSING if parameter.default is parameter.empty else parameter.default
        hint = type(default) if parameter.annotation is parameter.empty else parameter.annotation
        if isinstance(hint, str):  # under `from __future__ import annotations`
            with suppress(NameError):
                hint = eval(hint, vars(sys.modules[constructor.__module__]))
        flag = Flag()
        if get_origin(hint) is Annotated:
            hint, *extras = get_args(hint)
            flag = next((extra for extra in extras if isinstance(extra, Flag)), flag)
        traits = traits_of(hint)
        if traits and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            about = {key: value for key, value in vars(flag).items() if key != "name"}
            found[flag.name or name] = Keyword(name, default, traits | about)
    return found


def traits_of(hint: Any) -> dict[str, Any]:
    """Translate a type into the arguments of `option`. They are empty if that is impossible."""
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
        if merged:
            merged["always_list"] = all(choice.get("always_list") for choice in choices)
        return merged
    return {"kind": hint} if isinstance(hint, type) and hint in KINDS else {}


def options_class(name: str, keywords: Mapping[str, Keyword]) -> Any:
    entries = [(option_name, Any, keyword.field()) for option_name, keyword in keywords.items()]
    return make_dataclass(name, entries, bases=(Options,), frozen=True)
