"""Routed LoRA: a frozen branch per task, used alone, and a router that needs no training and keeps no examples."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from ..adapters.lora import LoRA
from ..adapters.statistics import TaskData
from ..adapters.wording import FEWEST_PROMPTS, Wording, find_wording, has_wording, pairs_of
from ..messages import MiniclError, warn
from ..models.packing import Sequences
from ..utils.keywords import Flag
from ..utils.options import NOT_NEGATIVE
from .baselines import Separate

RIDGE = 0.01
LONG_WORDING = 8  # pairs of tokens
PER_CENTRE, MOST_CENTRES = 10, 64  # a centre is a mean of prompts, and never one of them
Margin = Annotated[float, Flag("routed_lora: how far a task reaches; 0 for no limit", NOT_NEGATIVE)]
WarmStart = Annotated[bool, Flag("routed_lora: start a branch from the most useful earlier one")]


def radius_of(offsets: Tensor, mean: Tensor) -> Tensor:
    # A few prompts lie nearer to their own mean than new ones will, and one says nothing about the spread.
    count = len(offsets)
    radius = (
        offsets.norm(dim=1).quantile(0.99) * (count + 4) / (count - 1)
        if count > 1
        else 2 * mean.norm()
    )
    return radius.clamp(min=1e-4 * mean.norm())


def cluster(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """k-means from evenly spaced points. Returns the centres, and each point's."""
    centres = points[:: len(points) // count][:count]
    for _ in range(20):
        members = F.one_hot(torch.cdist(points, centres).argmin(1), len(centres)).to(
            points
        )  # [points, centres]
        sizes = members.sum(0)
        centres = (members.T @ points / sizes[:, None])[sizes >= sizes.max().clamp(max=3)]
    return centres, torch.cdist(points, centres).argmin(1)


def ridge_solve(scatter: Tensor, rows: Tensor) -> Tensor:
    """Return (scatter + ridge * I)^-1 rows^T, of shape [width, rows]."""
    ridge = (RIDGE * scatter.diagonal().mean()).clamp(min=1e-12)
    identity = torch.eye(len(scatter)).to(scatter)
    return torch.linalg.solve(scatter + ridge * identity, rows.T)


class RoutedLoRA(Separate):
    """A prompt farther from its nearest task's mean than `reject_margin` times that task's radius gets no branch."""

    needs_task_id = False
    transient = ("branch_count", "_solved")
    means: Tensor  # [tasks, width]
    radii: Tensor  # [tasks]
    scatter: (
        Tensor  # [width, width]: the pooled covariance, times a count that no comparison depends on
    )

    def __init__(self, reject_margin: Margin = 1.1, warm_start: WarmStart = False) -> None:
        super().__init__()
        self.reject_margin, self.warm_start = reject_margin, warm_start
        self.counts: dict[int, int] = {}  # of each task's prompts
        self.wordings: dict[int, list[Wording]] = {}  # more data may bring a task another
        self.kept: list[
            tuple[Tensor, Tensor, Tensor]
        ] = []  # for each `keep_base`: a mean, centres and their scatter
        self._solved: dict[bool, tuple] = {}

    def grow(self, lora: LoRA, feature_width: int | None) -> None:
        assert feature_width is not None
        super().grow(lora, feature_width)
        if not hasattr(self, "scatter"):
            self.register_buffer("means", torch.empty(0, feature_width, dtype=torch.float64))
            self.register_buffer("radii", torch.empty(0, dtype=torch.float64))
            self.register_buffer(
                "scatter", torch.zeros(feature_width, feature_width, dtype=torch.float64)
            )

    def begin_task(self, lora: LoRA, data: TaskData) -> None:
        if self.warm_start and data.loss is None:
            raise MiniclError(
                "warm_start compares the branches' losses, which Adapters cannot see. Use a Learner."
            )
        features = data.features().double()
        mean = features.mean(0, keepdim=True)
        offsets = features - mean
        if torch.isclose(self.means, mean).all(1).any():
            warn(
                "This task has the same prompts as an earlier one, so the router cannot tell them apart."
            )
        self.means = torch.cat([self.means, mean])
        self.radii = torch.cat([self.radii, radius_of(offsets, mean)[None]])
        self.scatter = self.scatter + offsets.T @ offsets
        self.counts[len(self.means) - 1] = len(features)
        if data.loss:  # in a user's own loop there are no tokens
            if wording := find_wording([pair.prompt for pair in data.examples()]):
                self.wordings[len(self.means) - 1] = [wording]
            elif self.reject_margin and not self.kept and len(features) >= FEWEST_PROMPTS:
                warn(
                    "This task's prompts share no fixed wording, so its branch will catch foreign prompts too. "
                    "Give it an --instruction or a --template, or give examples of other prompts with --keep-base."
                )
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
        prompts = [pair.prompt for pair in data.examples()]
        known = self.wordings.get(task)
        if known and sum(has_wording(known, pairs_of(prompt)) for prompt in prompts) < 0.98 * len(
            prompts
        ):
            if wording := find_wording(prompts):
                known.append(wording)
            else:
                del self.wordings[task]

    def keep_base(self, lora: LoRA, features: Tensor) -> bool:
        """Prompts like these will get no branch. False if they were given before."""
        if len(features) < 2 * PER_CENTRE:
            raise MiniclError(
                f"--keep-base needs at least {2 * PER_CENTRE} prompts, not {len(features)}."
            )
        features = features.double()
        mean = features.mean(0)
        if any(torch.allclose(mean, known.to(mean)) for known, _, _ in self.kept):
            return False
        centres, nearest = cluster(features, min(MOST_CENTRES, len(features) // PER_CENTRE))
        offsets = features - centres[nearest]
        self.kept = [*self.kept, (mean, centres, offsets.T @ offsets)]
        return True

    def distances(self, features: Tensor, with_base: bool) -> Tensor:
        """Squared Mahalanobis distances to the tasks' means, then the base's centres, less a term common to all."""
        solved = self._solved.get(with_base)
        if (
            solved is None or solved[0] is not self.means or solved[1] is not self.kept
        ):  # a change replaces these
            kept = self.kept if with_base else []
            centres = torch.cat([self.means, *(each.to(features) for _, each, _ in kept)])
            scatter = sum((each.to(features) for _, _, each in kept), self.scatter)
            pulls = ridge_solve(scatter, centres)
            solved = self._solved[with_base] = (
                self.means,
                self.kept,
                pulls,
                (centres * pulls.T).sum(1),
            )
        return solved[3] - 2 * features @ solved[2]

    def task_distances(self, features: Tensor) -> Tensor:
        """Return each prompt's squared Mahalanobis distance to each task's mean: [prompts, tasks].

        Unlike those of `distances`, these values can be compared between prompts. They are taken
        under `scatter`, so all are smaller by one factor than under the covariance itself.
        """
        features = features.to(self.scatter)
        common = (features * ridge_solve(self.scatter, features).T).sum(1, keepdim=True)
        distances = common + self.distances(features, with_base=False)
        return distances.clamp(min=0)  # rounding can leave a tiny negative number

    def choose(self, features: Tensor, has_wording: Tensor | None = None) -> Tensor:
        """The nearest task, or -1. `has_wording`, [prompts, tasks], is 1 or 0, or -1 for a task without one."""
        features = features.double()
        distances = self.distances(features, with_base=False)
        if not self.reject_margin:
            return distances.argmin(1)
        has_wording = torch.full_like(distances, -1) if has_wording is None else has_wording
        nearest = distances.masked_fill(has_wording == 0, torch.inf).argmin(1, keepdim=True)
        worded = has_wording.gather(1, nearest)[:, 0]
        is_near = (features - self.means[nearest[:, 0]]).norm(
            dim=1
        ) <= self.reject_margin * self.radii[nearest[:, 0]]
        if self.kept:
            distances = self.distances(features, with_base=True)
            is_own = distances.gather(1, nearest)[:, 0] <= distances[:, len(self.means) :].amin(1)
        else:
            is_own = torch.ones_like(is_near)
        is_proven = (worded == 1) & self.is_long_worded(nearest[:, 0])
        return torch.where(is_own & (worded != 0) & (is_near | is_proven), nearest[:, 0], -1)

    def is_long_worded(self, tasks: Tensor) -> Tensor:
        """A long wording is proof enough. A short one, such as a cue, may begin any prompt."""
        sizes = [
            min((len(pairs) for pairs, _ in self.wordings.get(task, [])), default=0)
            for task in range(len(self.means))
        ]
        return torch.tensor(sizes, device=tasks.device)[tasks] >= LONG_WORDING

    def gates_from_tokens(self, prompts: Sequences, features: Tensor) -> Tensor:
        if type(self).choose is not RoutedLoRA.choose or type(self).gates is not RoutedLoRA.gates:
            return self.gates(features, None)  # a subclass routes in its own way
        tasks = [self.wordings.get(task) for task in range(len(self.means))]
        sets = (
            [pairs_of(prompt) for prompt in prompts] if any(tasks) else [set[int]()] * len(prompts)
        )
        found = [[has_wording(each, pairs) if each else -1 for each in tasks] for pairs in sets]
        return self.one_hot(
            self.choose(features, features.new_tensor(found).view(len(prompts), len(tasks)))
        )

    def forget(self, lora: LoRA, task: int) -> None:
        super().forget(lora, task)
        kept = [index for index in range(len(self.means)) if index != task]
        self.means, self.radii = self.means[kept], self.radii[kept]
        self.counts = {
            place: self.counts[index] for place, index in enumerate(kept) if index in self.counts
        }
        self.wordings = {
            new: self.wordings[old] for new, old in enumerate(kept) if old in self.wordings
        }
        if not kept:
            del self.means, self.radii, self.scatter
