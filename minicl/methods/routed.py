"""Routed LoRA: a frozen branch per task, used alone, and a router that needs no training and keeps no examples."""

import torch
from torch import Tensor

from ..adapters.lora import LoRA
from ..adapters.statistics import TaskData
from .baselines import Separate

RIDGE = 0.01


class RoutedLoRA(Separate):
    needs_task_id = False
    means: Tensor  # [tasks, width]
    radii: Tensor  # [tasks]
    scatter: Tensor  # [width, width], the sum over all tasks' prompts of (x - mean)(x - mean)^T

    def __init__(self, reject_margin: float = 1.5, warm_start: bool = False) -> None:
        super().__init__()
        self.reject_margin, self.warm_start = reject_margin, warm_start

    def grow(self, lora: LoRA, feature_width: int | None) -> None:
        assert feature_width is not None
        super().grow(lora, feature_width)
        if not hasattr(self, "scatter"):
            self.register_buffer("means", torch.empty(0, feature_width, dtype=torch.float64))
            self.register_buffer("radii", torch.empty(0, dtype=torch.float64))
            self.register_buffer("scatter", torch.zeros(feature_width, feature_width, dtype=torch.float64))

    def begin_task(self, lora: LoRA, data: TaskData) -> None:
        features = data.features().double()
        mean = features.mean(0, keepdim=True)
        self.means = torch.cat([self.means, mean])
        self.scatter = self.scatter + (features - mean).T @ (features - mean)
        self.radii = torch.cat([self.radii, (features - mean).norm(dim=1).max()[None]])
        if self.warm_start and data.loss and self.branch_count > 1:
            # The new branch is still zero, so its loss is the base model's.
            lora.copy_branch(min(range(self.branch_count), key=data.loss))

    def choose(self, features: Tensor) -> Tensor:
        features = features.double()
        ridge = (RIDGE * self.scatter.diagonal().mean()).clamp(min=1e-12)
        pulls = torch.linalg.solve(self.scatter + ridge * torch.eye(len(self.scatter)).to(ridge), self.means.T)
        nearest = (features @ pulls - (self.means * pulls.T).sum(1) / 2).argmax(1)
        if not self.reject_margin:
            return nearest
        is_near = (torch.cdist(features, self.means) <= self.reject_margin * self.radii).any(1)
        return torch.where(is_near, nearest, -1)

    def forget(self, lora: LoRA, task: int) -> None:
        super().forget(lora, task)
        kept = [index for index in range(len(self.means)) if index != task]
        self.means, self.radii = self.means[kept], self.radii[kept]
