"""O-LoRA (Wang et al., 2023): a penalty keeps the new branch's A orthogonal to all old ones."""

from collections.abc import Sequence
from typing import Annotated

from torch import Tensor

from ..adapters.lora import LoRA
from ..utils.keywords import Flag
from ..utils.options import NOT_NEGATIVE, value_for_task
from .baselines import IncLoRA

PerTask = float | Sequence[float]
Lambda1 = Annotated[
    PerTask, Flag("O-LoRA: orthogonality, or one per task", NOT_NEGATIVE, per_task=True)
]
Lambda2 = Annotated[
    PerTask, Flag("O-LoRA: weight norm, or one per task", NOT_NEGATIVE, per_task=True)
]


class OLoRA(IncLoRA):
    def __init__(self, lambda1: Lambda1 = 0.5, lambda2: Lambda2 = 0.0) -> None:
        super().__init__()
        self.lambda1, self.lambda2 = lambda1, lambda2

    def penalty(self, lora: LoRA) -> Tensor:
        overlap = sum((old_A @ A.mT).abs().sum() for old_A, A in lora.stacks("old_A", "A"))
        penalty = value_for_task("lambda1", self.lambda1, lora.task_count) * overlap
        if lambda2 := value_for_task("lambda2", self.lambda2, lora.task_count):
            # norm() has a zero gradient at B = 0, where the root of a sum of squares has NaN.
            norms = sum(
                (A.norm(dim=(1, 2)) + B.norm(dim=(1, 2))).sum() for A, B in lora.stacks("A", "B")
            )
            penalty = penalty + lambda2 * norms
        return penalty
