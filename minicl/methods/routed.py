"""Routed LoRA: a frozen branch per task, used alone, and a router that needs no training and keeps no examples."""

from typing import Annotated

import torch
from torch import Tensor

from ..adapters.lora import LoRA
from ..adapters.statistics import TaskData
from ..messages import MiniclError, warn
from ..utils.keywords import Flag
from ..utils.options import NOT_NEGATIVE
from .baselines import Separate

RIDGE = 0.01
Margin = Annotated[float, Flag("routed_lora: how far a task reaches; 0 for no limit", NOT_NEGATIVE)]
WarmStart = Annotated[bool, Flag("routed_lora: start a branch from the most useful earlier one")]


def radius_of(offsets: Tensor, mean: Tensor) -> Tensor:
    # A few prompts lie nearer to their own mean than new ones will, and one says nothing about the spread.
    count = len(offsets)
    radius = offsets.norm(dim=1).quantile(0.99) * (count + 4) / (count - 1) if count > 1 else 2 * mean.norm()
    return radius.clamp(min=1e-4 * mean.norm())


class RoutedLoRA(Separate):
    """A prompt farther from its nearest task's mean than `reject_margin` times that task's radius gets no branch."""

    needs_task_id = False
    transient = ("branch_count", "_solved")
    means: Tensor  # [tasks, width]
    radii: Tensor  # [tasks]
    scatter: Tensor  # [width, width]: the pooled covariance, times a count that no comparison depends on

    def __init__(self, reject_margin: Margin = 1.1, warm_start: WarmStart = False) -> None:
        super().__init__()
        self.reject_margin, self.warm_start = reject_margin, warm_start
        self.counts: dict[int, int] = {}  # of each task's prompts
        self._solved: tuple[Tensor, Tensor] | None = None

    def grow(self, lora: LoRA, feature_width: int | None) -> None:
        assert feature_width is not None
        super().grow(lora, feature_width)
        if not hasattr(self, "scatter"):
            self.register_buffer("means", torch.empty(0, feature_width, dtype=torch.float64))
            self.register_buffer("radii", torch.empty(0, dtype=torch.float64))
            self.register_buffer("scatter", torch.zeros(feature_width, feature_width, dtype=torch.float64))

    def begin_task(self, lora: LoRA, data: TaskData) -> None:
        if self.warm_start and data.loss is None:
            raise MiniclError("warm_start compares the branches' losses, which Adapters cannot see. Use a Learner.")
        features = data.features().double()
        mean = features.mean(0, keepdim=True)
        offsets = features - mean
        if torch.isclose(self.means, mean).all(1).any():
            warn("This task has the same prompts as an earlier one, so the router cannot tell them apart.")
        self.means = torch.cat([self.means, mean])
        self.radii = torch.cat([self.radii, radius_of(offsets, mean)[None]])
        self.scatter = self.scatter + offsets.T @ offsets
        self.counts[len(self.means) - 1] = len(features)
        if self.warm_start and data.loss and self.branch_count > 1:
            # The new branch is still zero, so its loss is the base model's.
            lora.copy_branch(min(range(self.branch_count), key=data.loss))

    def extend_task(self, lora: LoRA, data: TaskData, task: int) -> None:
        """The mean and the covariance become those of all the task's prompts so far."""
        features, old_mean = data.features().double(), self.means[task]
        old_count = self.counts.get(task, len(features))  # format 1 did not count
        self.counts[task] = old_count + len(features)
        mean = (old_count * old_mean + features.sum(0)) / self.counts[task]
        offsets, shift = features - mean, old_mean - mean
        self.scatter = self.scatter + offsets.T @ offsets + old_count * torch.outer(shift, shift)
        # The old prompts are gone, so their whole ball is kept inside the new one.
        self.radii[task] = max(self.radii[task] + shift.norm(), offsets.norm(dim=1).quantile(0.99))
        self.means = torch.cat([self.means[:task], mean[None], self.means[task + 1 :]])

    def choose(self, features: Tensor) -> Tensor:
        """The nearest task by Mahalanobis distance, or -1."""
        features = features.double()
        if self._solved is None or self._solved[0] is not self.means:  # every change replaces the means
            ridge = (RIDGE * self.scatter.diagonal().mean()).clamp(min=1e-12)
            covariance = self.scatter + ridge * torch.eye(len(self.scatter)).to(features)
            self._solved = self.means, torch.linalg.solve(covariance, self.means.T)
        pulls = self._solved[1]  # [width, tasks]
        nearest = ((self.means * pulls.T).sum(1) - 2 * features @ pulls).argmin(1)  # the term in x alone is common
        is_near = (features - self.means[nearest]).norm(dim=1) <= self.reject_margin * self.radii[nearest]
        return torch.where(is_near, nearest, -1) if self.reject_margin else nearest

    def forget(self, lora: LoRA, task: int) -> None:
        super().forget(lora, task)
        kept = [index for index in range(len(self.means)) if index != task]
        self.means, self.radii = self.means[kept], self.radii[kept]
        self.counts = {place: self.counts[index] for place, index in enumerate(kept) if index in self.counts}
        if not kept:
            del self.means, self.radii, self.scatter
