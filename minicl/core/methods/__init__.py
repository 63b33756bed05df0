"""The methods, one file each."""

from .base import Method
from .baselines import IncLoRA, SeqLoRA
from .ella import ELLA
from .ewc import EWC
from .gainlora import GainLoRA
from .inflora import InfLoRA
from .lwf import LwF
from .migu import MIGU
from .nlora import NLoRA
from .olora import OLoRA
from .registry import DEFAULT_METHOD, METHODS, make_method
from .replay import Replay
from .routed import RoutedLoRA

__all__ = [
    "DEFAULT_METHOD",
    "ELLA",
    "EWC",
    "METHODS",
    "MIGU",
    "GainLoRA",
    "IncLoRA",
    "InfLoRA",
    "LwF",
    "Method",
    "NLoRA",
    "OLoRA",
    "Replay",
    "RoutedLoRA",
    "SeqLoRA",
    "make_method",
]
