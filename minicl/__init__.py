"""Continual learning with LoRA on T5 and LLaMA, in plain PyTorch."""

from .attach import Adapters
from .data.loading import load_task
from .data.task import Task
from .experiment.run import run
from .learner import Learner
from .messages import MiniclError, MiniclWarning
from .methods import (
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
from .tokenizers import load_tokenizer
from .utils.keywords import Flag
from .version import __version__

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
    "Replay",
    "RoutedLoRA",
    "SeqLoRA",
    "Task",
    "__version__",
    "load_task",
    "load_tokenizer",
    "run",
]
