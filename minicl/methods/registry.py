"""The methods by name, and their options. Each option is a typed keyword of a method's constructor."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..messages import MiniclError
from ..utils.keywords import keywords_of, options_class
from ..utils.options import as_list
from .base import Method
from .baselines import Finetune, IncLoRA, Joint, Separate, SeqLoRA
from .ella import ELLA
from .ewc import EWC
from .gainlora import GainLoRA
from .inflora import InfLoRA
from .lwf import LwF
from .migu import MIGU
from .nlora import NLoRA
from .olora import OLoRA
from .replay import Replay
from .routed import RoutedLoRA


@dataclass(frozen=True)
class Maker:
    cls: type[Method]
    inner: "Maker | None" = None

    def __call__(self, settings: Any) -> Method:
        arguments = [self.inner(settings)] if self.inner else []
        keywords = {
            keyword.name: getattr(settings, name) for name, keyword in keywords_of(self.cls).items()
        }
        return self.cls(*arguments, **keywords)


DEFAULT_METHOD = "routed_lora"
METHODS: dict[str, Callable[[Any], Method]] = {
    "seqlora": Maker(SeqLoRA),
    "inclora": Maker(IncLoRA),
    "olora": Maker(OLoRA),
    "inflora": Maker(InfLoRA),
    "gainlora_olora": Maker(GainLoRA, Maker(OLoRA)),
    "gainlora_inflora": Maker(GainLoRA, Maker(InfLoRA)),
    "routed_lora": Maker(RoutedLoRA),
    "replay": Maker(Replay),
    "ewc": Maker(EWC),
    "lwf": Maker(LwF),
    "ella": Maker(ELLA),
    "migu": Maker(MIGU),
    "nlora": Maker(NLoRA),
    "separate": Maker(Separate),
    "joint": Maker(Joint),
    "finetune": Maker(Finetune),
}
KEYWORDS = {
    maker.cls: keywords_of(maker.cls) for maker in METHODS.values() if isinstance(maker, Maker)
}
OPTIONS = {name: keyword for keywords in KEYWORDS.values() for name, keyword in keywords.items()}
MethodOptions: Any = options_class("MethodOptions", OPTIONS)


def make_method(method: str | Method, settings: Any) -> Method:
    """`settings` has the fields of `MethodOptions`."""
    if isinstance(method, Method):
        return method
    if not isinstance(method, str) or method not in METHODS:
        raise MiniclError(
            f"Unknown method {method!r}. Choose from {', '.join(METHODS)}, or pass a Method object."
        )
    return METHODS[method](settings)


def held_options(method: Method) -> Iterator[tuple[str, nn.Module, str]]:
    """Each of our options that this object holds, with the part that holds it and its attribute there."""
    for part in method.modules():
        for cls in type(part).__mro__:
            for name, keyword in KEYWORDS.get(cls, {}).items():
                if hasattr(part, keyword.name):
                    yield name, part, keyword.name


def with_options_of(method: str | Method, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, made true of a method object. One that the object left open is applied to it."""
    held: dict[str, Any] = {}
    for name, part, attribute in held_options(method) if isinstance(method, Method) else []:
        if getattr(part, attribute) is None and name in options:
            setattr(part, attribute, getattr(MethodOptions(**{name: options[name]}), name))
        held.setdefault(name, getattr(part, attribute))
    for name, value in held.items():
        if options.get(name) is not None and as_list(options[name]) != as_list(value):
            raise MiniclError(
                f"{name}={options[name]!r} contradicts the method object, which has {value!r}. "
                "Give the value to the method's constructor alone."
            )
    return dict(options) | held


def own_options(method: Method) -> dict[str, Any]:
    """What a user's classes were made with, as JSON, and whatever else `with_options_of` does not record."""
    found: dict[str, Any] = {}
    outer: dict[str, Any] = {}
    for name, part, attribute in held_options(method):
        if outer.setdefault(name, getattr(part, attribute)) != getattr(part, attribute):
            found[f"inner.{name}"] = getattr(part, attribute)
    for prefix, part in method.named_modules():
        constructor = inspect.getattr_static(type(part), "__init__")
        if not isinstance(part, Method) or constructor in [cls.__init__ for cls in KEYWORDS]:
            continue
        arguments, keywords = vars(part)["_made_with"]
        given = inspect.signature(constructor).bind_partial(part, *arguments, **keywords)
        given.apply_defaults()
        for name, keyword in keywords_of(type(part)).items():
            value = given.arguments.get(keyword.name)
            items = [
                item if isinstance(item, int | float | str) else str(item)
                for item in as_list(value)
            ]
            is_one = value is not None and not isinstance(value, list | tuple)
            found[f"{prefix}.{name}".lstrip(".")] = (
                None if value is None else items[0] if is_one else items
            )
    return found
