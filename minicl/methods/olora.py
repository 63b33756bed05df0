"""O-LoRA (Wang et al., 2023): a penalty keeps the new branch's A orthogonal to all old ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..adapters.lora import LoRA
from ..messages import MiniclError
from .baselines import IncLoRA


class OLoRA(IncLoRA):
    """Each lambda is one value, or a value per task."""

    def __init__(self, lambda1: float | Sequence[float] = 0.5, lambda2: float | Sequence[float] = 0.0) -> None:
        super().__init__()
        self.lambda1, self.lambda2 = lambda1, lambda2

    def penalty(self, lora: LoRA) -> Tensor:
        overlap = torch.stack([(branches.old_A @ branches.A.T).abs().sum() for branches in lora]).sum()
        penalty = value_for_task("lambda1", self.lambda1, lora.task_count) * overlap
        if lambda2 := value_for_task("lambda2", self.lambda2, lora.task_count):
            # norm() has a zero gradient at B = 0, where the root of a sum of squares has NaN.
            penalty = penalty + lambda2 * torch.stack([part.A.norm() + part.B.norm() for part in lora]).sum()
        return penalty


def value_for_task(name: str, values: float | Sequence[float], task_number: int) -> float:
    if not isinstance(values, Sequence):
        return values
    if task_number > len(values):
        raise MiniclError(f"{name} has {len(values)} values, but there are {task_number} tasks. Give one per task.")
    return values[task_number - 1]
