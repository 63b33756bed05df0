"""N-LoRA (Yang et al., 2025): an L1 penalty makes branches sparse, so that they collide less."""

from typing import Annotated

from torch import Tensor

from ..adapters.lora import LoRA, total
from ..messages import MiniclError
from ..utils.keywords import Flag
from ..utils.options import NOT_NEGATIVE
from .baselines import IncLoRA

Strength = Annotated[float, Flag("Weight of N-LoRA's penalty.", NOT_NEGATIVE)]


class NLoRA(IncLoRA):
    def __init__(self, nlora_lambda: Strength = 0.4) -> None:
        super().__init__()
        self.nlora_lambda = nlora_lambda

    def grow(self, lora: LoRA, feature_width: int | None) -> None:
        for name, layer in lora.projections.items():
            if layer.in_features != layer.out_features:
                raise MiniclError(
                    f"nlora penalises A B, which needs square projections, and {name} has "
                    f"{layer.in_features} inputs and {layer.out_features} outputs. "
                    "Choose other --targets, or another model."
                )
        lora.add_branch()

    def penalty(self, lora: LoRA) -> Tensor:
        # The official code's product: [rank, rank], not the change of the weight, B A.
        norms = [(branches.A @ branches.B).abs().sum() for branches in lora]
        return self.nlora_lambda * total(norms)
