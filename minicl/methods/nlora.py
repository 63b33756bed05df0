"""N-LoRA (Yang et al., 2025): an L1 penalty makes the new branch sparse, so that it collides less with old ones."""

from typing import Annotated

import torch
from torch import Tensor

from ..adapters.lora import LoRA
from ..messages import MiniclError
from ..utils.keywords import Flag
from ..utils.options import NOT_NEGATIVE
from .baselines import IncLoRA

Strength = Annotated[float, Flag("N-LoRA: the weight of the penalty", NOT_NEGATIVE)]


class NLoRA(IncLoRA):
    def __init__(self, nlora_lambda: Strength = 0.4) -> None:
        super().__init__()
        self.nlora_lambda = nlora_lambda

    def grow(self, lora: LoRA, feature_width: int | None) -> None:
        for name, layer in lora.projections.items():
            if layer.in_features != layer.out_features:
                raise MiniclError(
                    f"nlora penalises A B, which needs square projections, and {name} has {layer.in_features} inputs "
                    f"and {layer.out_features} outputs. Choose other --targets, or another model."
                )
        lora.add_branch()

    def penalty(self, lora: LoRA) -> Tensor:
        # The official code's product: [rank, rank], not the change of the weight, B A.
        return (
            self.nlora_lambda
            * torch.stack([(branches.A @ branches.B).abs().sum() for branches in lora]).sum()
        )
