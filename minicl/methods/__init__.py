"""The methods by name."""

from collections.abc import Callable

from ..messages import MiniclError
from ..settings import AdapterSettings
from .base import Method
from .baselines import Finetune, IncLoRA, Joint, Separate, SeqLoRA
from .gainlora import GainLoRA
from .inflora import InfLoRA
from .olora import OLoRA
from .routed import RoutedLoRA

__all__ = ["METHODS", "GainLoRA", "IncLoRA", "InfLoRA", "Method", "OLoRA", "RoutedLoRA", "SeqLoRA", "make_method"]

DEFAULT_METHOD = "routed_lora"


def gained(inner: str) -> Callable[[AdapterSettings], Method]:
    return lambda s: GainLoRA(METHODS[inner](s), s.gate_hidden or 100, s.memory_eps, s.memory_horizon)


METHODS: dict[str, Callable[[AdapterSettings], Method]] = {
    "seqlora": lambda s: SeqLoRA(),
    "inclora": lambda s: IncLoRA(),
    "olora": lambda s: OLoRA(s.lambda1, s.lambda2),
    "inflora": lambda s: InfLoRA(s.memory_eps, s.memory_horizon, s.chunks),
    "gainlora_olora": gained("olora"),
    "gainlora_inflora": gained("inflora"),
    "routed_lora": lambda s: RoutedLoRA(s.reject_margin, s.warm_start),
    "separate": lambda s: Separate(),
    "joint": lambda s: Joint(),
    "finetune": lambda s: Finetune(),
}


def make_method(method: str | Method, settings: AdapterSettings) -> Method:
    if isinstance(method, Method):
        return method
    if not isinstance(method, str) or method not in METHODS:
        raise MiniclError(f"Unknown method {method!r}. Choose from {', '.join(METHODS)}, or pass a Method object.")
    return METHODS[method](settings)
