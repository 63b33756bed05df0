"""Continual learning with LoRA on T5 and LLaMA, in plain PyTorch.

Each name is imported on first use, so `from minicl import Adapters` loads only what it needs.
"""

import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .version import __version__

if TYPE_CHECKING:
    from .core.attach import Adapters
    from .core.messages import MiniclError, MiniclWarning, UpdateRejected
    from .core.methods import (
        EWC,
        GainLoRA,
        IncLoRA,
        InfLoRA,
        LwF,
        Method,
        OLoRA,
        Replay,
        RoutedLoRA,
        SeqLoRA,
    )
    from .core.models.tokens import Pair
    from .core.utils.keywords import Flag
    from .data.loading import load_task
    from .data.task import Task
    from .experiment.run import run
    from .hub import load_tokenizer
    from .learner import Learner

__all__ = [
    "EWC",
    "Adapters",
    "Flag",
    "GainLoRA",
    "IncLoRA",
    "InfLoRA",
    "Learner",
    "LwF",
    "Method",
    "MiniclError",
    "MiniclWarning",
    "OLoRA",
    "Pair",
    "Replay",
    "RoutedLoRA",
    "SeqLoRA",
    "Task",
    "UpdateRejected",
    "__version__",
    "load_task",
    "load_tokenizer",
    "run",
]

_MODULE_OF = {
    "Adapters": ".core.attach",
    "EWC": ".core.methods",
    "Flag": ".core.utils.keywords",
    "GainLoRA": ".core.methods",
    "IncLoRA": ".core.methods",
    "InfLoRA": ".core.methods",
    "Learner": ".learner",
    "LwF": ".core.methods",
    "Method": ".core.methods",
    "MiniclError": ".core.messages",
    "MiniclWarning": ".core.messages",
    "OLoRA": ".core.methods",
    "Pair": ".core.models.tokens",
    "Replay": ".core.methods",
    "RoutedLoRA": ".core.methods",
    "SeqLoRA": ".core.methods",
    "Task": ".data.task",
    "UpdateRejected": ".core.messages",
    "load_task": ".data.loading",
    "load_tokenizer": ".hub",
    "run": ".experiment.run",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        return _import_submodule(__name__, name)
    try:
        module = import_module(_MODULE_OF[name], __name__)
    except ModuleNotFoundError as error:
        if not str(error.name).startswith(f"{__name__}."):
            raise  # a dependency is missing, and not a part of this package
        raise ImportError(
            f"{name} needs the module {error.name}, which this copy of minicl lacks. "
            f"Copy the complete package to use {name}."
        ) from error
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _import_submodule(package: str, name: str) -> ModuleType:
    if name.isidentifier() and not name.startswith("_") and find_spec(f"{package}.{name}"):
        return import_module(f"{package}.{name}")
    raise AttributeError(f"module {package!r} has no attribute {name!r}")


class _Package(ModuleType):
    """Makes the subpackages lazy too, so that `minicl.evaluation.compare` needs no import."""

    def __setattr__(self, name: str, value: Any) -> None:
        # Python assigns a subpackage to its parent as soon as it has imported it.
        package = f"{__name__}.{name}"
        if value is sys.modules.get(package) and hasattr(value, "__path__"):
            vars(value).setdefault("__getattr__", partial(_import_submodule, package))
        super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
