"""The settings that `Adapters` takes."""

from dataclasses import dataclass

from ..utils.options import BELOW_ONE, POSITIVE, option, within
from .registry import MethodOptions


@dataclass(frozen=True)
class AdapterSettings(MethodOptions):
    """The settings of the LoRA branches. Each method declares its own options in its file."""

    seed: int = option(0, int, "Seed for initial weights, data samples, data order and dropout.")
    lora_rank: int = option(4, int, "Rank of each LoRA branch.", within(1, 4096), fixed=True)
    lora_alpha: float = option(
        32.0, float, "The output of a LoRA branch is scaled by alpha / rank.", POSITIVE, fixed=True
    )
    lora_dropout: float = option(
        0.0, float, "Dropout rate on the input of the LoRA branches.", BELOW_ONE, per_task=True
    )
    targets: str | list[str] | None = option(
        None,
        str,
        "Names of the linear layers to adapt, or all-linear. "
        "The default is the query and value projections.",
        many=True,
        fixed=True,
    )
