"""Learning without forgetting (Li and Hoiem, 2016).

A distillation loss keeps the model's outputs on new data near those it gave before the task.
"""

from typing import Annotated

import torch.nn.functional as F
from torch import Tensor

from ..adapters.batch import Batch
from ..adapters.lora import LoRA
from ..adapters.statistics import TaskData
from ..utils.keywords import Flag
from ..utils.options import NOT_NEGATIVE
from .baselines import SeqLoRA

TEMPERATURE = 2
Weight = Annotated[float, Flag("Weight of LwF's distillation loss.", NOT_NEGATIVE)]


class LwF(SeqLoRA):
    reads_data = True

    def __init__(self, lwf_weight: Weight = 1.0) -> None:
        super().__init__()
        self.lwf_weight = lwf_weight
        self.teacher: list[Tensor] = []  # the branch after the last task

    def batch_loss(self, lora: LoRA, batch: Batch) -> Tensor | None:
        if not self.teacher:
            return None
        old_weights: dict[Tensor, Tensor] = dict(zip(lora.parameters(), self.teacher))
        teacher = batch.logits_with(old_weights)  # [answer tokens, vocabulary]
        target = F.log_softmax(teacher / TEMPERATURE, -1)
        student = F.log_softmax(batch.logits / TEMPERATURE, -1)
        return self.lwf_weight * F.kl_div(student, target, reduction="sum", log_target=True)

    def end_task(self, lora: LoRA, data: TaskData) -> None:
        self.teacher = [weight.detach().clone() for weight in lora.parameters()]
