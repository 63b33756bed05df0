"""Continual learning with LoRA on T5 and LLaMA, in plain PyTorch."""

from .attach import Adapters
from .data.task import Task
from .learner import Learner
from .messages import MiniclError, MiniclWarning
from .methods import GainLoRA, IncLoRA, InfLoRA, Method, OLoRA, RoutedLoRA, SeqLoRA
from .tokenizers import load_tokenizer
from .version import __version__

__all__ = [
    "Adapters",
    "GainLoRA",
    "IncLoRA",
    "InfLoRA",
    "Learner",
    "Method",
    "MiniclError",
    "MiniclWarning",
    "OLoRA",
    "RoutedLoRA",
    "SeqLoRA",
    "Task",
    "__version__",
    "load_tokenizer",
]
