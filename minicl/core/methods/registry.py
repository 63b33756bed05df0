"""The methods by name, and the one way in which any method is built from options."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from inspect import signature
from typing import Any

from ..messages import MiniclError
from ..utils.keywords import keywords_of, options_class
from ..utils.options import flag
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
class MethodSpec:
    """A method's class, built in or a user's, and the method that it wraps, if any."""

    cls: type[Method]
    inner: "MethodSpec | None" = None

    def build(self, options: Mapping[str, Any]) -> Method:
        """Check the options that are keywords of the constructor, and call it."""
        name, keywords = self.cls.__name__, keywords_of(self.cls)
        for option, keyword in keywords.items():
            if keyword.default is MISSING and option not in options:
                raise MiniclError(f"{name} needs {flag(option)}.")
        given = {option: keywords[option] for option in keywords if option in options}
        checked = options_class(name, given).among(options)
        values = {keyword.name: getattr(checked, option) for option, keyword in given.items()}
        inner = [self.inner.build(options)] if self.inner else []
        try:
            signature(self.cls.__init__).bind(None, *inner, **values)
        except TypeError as error:
            raise MiniclError(
                f"{name} has an argument which no flag can give ({error}). "
                "Give it a default, or a type."
            ) from None
        return self.cls(*inner, **values)


DEFAULT_METHOD = "routed_lora"
METHODS = {
    "seqlora": MethodSpec(SeqLoRA),
    "inclora": MethodSpec(IncLoRA),
    "olora": MethodSpec(OLoRA),
    "inflora": MethodSpec(InfLoRA),
    "gainlora_olora": MethodSpec(GainLoRA, MethodSpec(OLoRA)),
    "gainlora_inflora": MethodSpec(GainLoRA, MethodSpec(InfLoRA)),
    "routed_lora": MethodSpec(RoutedLoRA),
    "replay": MethodSpec(Replay),
    "ewc": MethodSpec(EWC),
    "lwf": MethodSpec(LwF),
    "ella": MethodSpec(ELLA),
    "migu": MethodSpec(MIGU),
    "nlora": MethodSpec(NLoRA),
    "separate": MethodSpec(Separate),
    "joint": MethodSpec(Joint),
    "finetune": MethodSpec(Finetune),
}
# The options of the built-in methods, by class and by name.
KEYWORDS = {spec.cls: keywords_of(spec.cls) for spec in METHODS.values()}
OPTIONS = {name: keyword for keywords in KEYWORDS.values() for name, keyword in keywords.items()}
MethodOptions: Any = options_class("MethodOptions", OPTIONS)


def make_method(method: str | Method, settings: Any) -> Method:
    """Build a method from its name. `settings` has the fields of `MethodOptions`."""
    if isinstance(method, Method):
        return method
    if not isinstance(method, str) or method not in METHODS:
        raise MiniclError(
            f"Unknown method {method!r}. Choose from {', '.join(METHODS)}, or pass a Method object."
        )
    return METHODS[method].build(vars(settings))


def method_name(method: str | Method) -> str:
    return method if isinstance(method, str) else type(method).__name__


def is_built_in(method: Method) -> bool:
    return all(type(part) in KEYWORDS for part in method.modules() if isinstance(part, Method))
