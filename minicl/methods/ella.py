"""ELLA (arXiv 2601.02232): a penalty on changing the weights that old branches changed."""

from typing import Annotated

import torch
from torch import Tensor

from ..adapters.lora import LoRA
from ..utils.keywords import Flag
from ..utils.options import NOT_NEGATIVE
from .baselines import IncLoRA

Strength = Annotated[float, Flag("Weight of ELLA's penalty.", NOT_NEGATIVE)]


class ELLA(IncLoRA):
    def __init__(self, ella_lambda: Strength = 3e4) -> None:
        super().__init__()
        self.ella_lambda = ella_lambda

    def penalty(self, lora: LoRA) -> Tensor | None:
        if lora.branch_count == 1:
            return None
        overlaps = []
        for branches in lora:
            past = branches.scale * branches.old_B @ branches.old_A  # [out, in]
            new = branches.scale * branches.B @ branches.A
            overlaps.append((new * past).square().sum())
        return self.ella_lambda * torch.stack(overlaps).sum()
