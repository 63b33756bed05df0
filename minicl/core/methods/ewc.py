"""Elastic weight consolidation (Kirkpatrick et al., 2017).

A penalty holds the weights that old tasks depend on near their old values.
"""

from typing import Annotated

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from ..adapters.lora import LoRA
from ..adapters.statistics import TaskData
from ..utils.keywords import Flag
from ..utils.options import NOT_NEGATIVE
from .baselines import SeqLoRA

Strength = Annotated[float, Flag("Weight of EWC's penalty.", NOT_NEGATIVE)]


class EWC(SeqLoRA):
    reads_data = True
    fisher: Tensor | None  # [trained numbers]: squared gradients, summed over the tasks
    anchor: Tensor | None  # [trained numbers]: the weights after the last task

    def __init__(self, ewc_lambda: Strength = 1e4) -> None:
        super().__init__()
        self.ewc_lambda = ewc_lambda
        self.register_buffer("fisher", None)
        self.register_buffer("anchor", None)

    def penalty(self, lora: LoRA) -> Tensor | None:
        if self.fisher is None or self.anchor is None:
            return None
        change = parameters_to_vector(lora.parameters()) - self.anchor
        return self.ewc_lambda / 2 * (self.fisher * change.square()).sum()

    def end_task(self, lora: LoRA, data: TaskData) -> None:
        squares = data.gradients(torch.square)
        fisher = parameters_to_vector(squares[weight] for weight in lora.parameters())
        self.fisher = fisher if self.fisher is None else self.fisher + fisher
        self.anchor = parameters_to_vector(lora.parameters())
