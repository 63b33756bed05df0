"""Stacked LoRA branches: y = W x + (alpha / r) * sum_i g_i B_i A_i x."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..messages import MiniclError
from ..models.kernels import dropout
from ..models.layers import Backbone, Linear
from ..models.matmul import cast, multiply
from ..models.tokens import Routing
from ..utils.seeds import derive_seed

ALL_LINEAR = "all-linear"  # as a target: every projection but the head


class Branches(nn.Module):
    """All branches of one projection.

    The newest branch is `A` and `B`. The frozen ones are stacked along the rank.
    """

    old_A: Tensor  # [old branches * rank, in]
    old_B: Tensor  # [out, old branches * rank]

    def __init__(self, in_features: int, out_features: int, rank: int, scale: float) -> None:
        super().__init__()
        self.rank = rank
        self.scale = scale
        self.register_buffer("old_A", torch.empty(0, in_features))
        self.register_buffer("old_B", torch.empty(out_features, 0))
        self.A = nn.Parameter(self.old_A.clone())
        self.B = nn.Parameter(self.old_B.clone())
        # Factors cached by `LoRA.unchanging`. Assigning to a list is faster than to a module.
        self.ready: list[Any] = [None]

    def stacked(self) -> tuple[Tensor, Tensor]:
        """Return A, [branches * rank, in], and B, [out, branches * rank], of all branches."""
        if not len(self.old_A):
            return self.A, self.B
        return torch.cat([self.old_A, self.A]), torch.cat([self.old_B, self.B], 1)

    def assign(self, A: Tensor, B: Tensor) -> None:
        """Replace all branches by these stacked ones."""

        def own(x: Tensor) -> Tensor:
            x = x.detach().to(self.A.device, torch.float32)
            return x.clone(memory_format=torch.contiguous_format)

        is_same_size = len(A) == len(self.old_A) + len(self.A)
        old = max(0, len(A) - self.rank)
        self.old_A = own(A[:old])
        self.old_B = own(B[:, :old])
        if is_same_size:  # an optimiser may hold these parameters
            self.A.detach().copy_(A[old:])
            self.B.detach().copy_(B[:, old:])
            return
        self.A = nn.Parameter(own(A[old:]), self.A.requires_grad)
        self.B = nn.Parameter(own(B[:, old:]), self.B.requires_grad)

    def add(self, generator: torch.Generator) -> None:
        """Freeze the newest branch, and add one with a random A and a zero B."""
        A, B = self.stacked()
        new_A = uniform((self.rank, A.shape[1]), generator).to(A.device)
        self.assign(torch.cat([A, new_A]), F.pad(B, (0, self.rank)))

    def forward(self, x: Tensor, y: Tensor, routing: Routing) -> Tensor:
        """Add the branches' output to y = W x. x is [tokens, in], and y is [tokens, out]."""
        ready = self.ready[0]
        if ready is None:
            ready = factors([self.old_A, self.A, self.old_B, self.B], self.scale, y.dtype)
        down, up = ready
        return add_low_rank(cast(x, y.dtype), y, routing, down, up, 1)


def add_low_rank(x: Tensor, y: Tensor, at: Routing, down: Tensor, up: Tensor, count: int) -> Tensor:
    low = multiply(x, down)  # [tokens, count * branches * rank], for `count` fused projections
    if at.gates is not None:
        low = cast(low * at.repeated_gates(count), y.dtype)
    return multiply(low, up, plus=y)


def factors(weights: Sequence[Tensor], scale: float, dtype: torch.dtype) -> list[Tensor]:
    """Return A^T and scale * B^T of all branches, so that any number of them takes two products.

    The weights may have a leading dimension of layers.
    """
    old_A, A, old_B, B = weights
    down = torch.cat([old_A, A], -2).to(dtype).mT
    up = (scale * torch.cat([old_B, B], -1)).to(dtype).mT
    return [down, up]


def total(parts: Iterable[Tensor]) -> Tensor:
    """Add up scalars, which may be on several devices if the model is."""
    first, *others = parts
    return torch.stack([first, *(part.to(first.device) for part in others)]).sum()


def uniform(shape: tuple[int, int], generator: torch.Generator) -> Tensor:
    """Return the usual initial weights of a linear layer: uniform in +-1/sqrt(inputs)."""
    return (2 * torch.rand(shape, generator=generator) - 1) * shape[1] ** -0.5


class _Hook(partial):
    """Marks a layer as adapted."""


class LoRA(nn.Module):
    """The branches of all adapted projections; iterating gives each projection's `Branches`.

    They are attached with forward hooks, so the model keeps its own layers, names and state.
    """

    def __init__(
        self, model: nn.Module, targets: Sequence[str], rank: int, alpha: float, seed: int
    ) -> None:
        super().__init__()
        self.rank = rank
        self.alpha = alpha
        self.seed = seed
        self.task_count = 0  # the task in training included
        self.projections = find_projections(model, targets)
        for name, layer in self.projections.items():
            if any(isinstance(hook, _Hook) for hook in layer._forward_hooks.values()):
                raise MiniclError(
                    f"{name} already has adapters. Call their remove() first, or use a new model."
                )
        self.branches = nn.ModuleList(
            Branches(layer.in_features, layer.out_features, rank, alpha / rank)
            for layer in self.projections.values()
        )
        self.branches_of = dict(zip(self.projections.values(), self))
        self.fused = model.fused() if isinstance(model, Backbone) else []
        self.fuse: Any = None  # `fusing.fuse`, which only a `Network` needs
        self.root = [model]  # in a list, so that it does not become a submodule
        self.is_decoder_only = isinstance(model, Backbone) and not model.is_encoder_decoder
        self.reopened: int | None = None  # an old branch that is swapped with the newest
        self.is_on = True
        self.lent_model: Any = None  # see `model`
        self.dropout = 0.0
        self.needs_gates = False
        # Set by `Adapters.gated`, for models whose forward pass has no argument for gates.
        self.scoped_gates: Tensor | None = None
        self.hooks = [
            layer.register_forward_hook(_Hook(self._add_branches, name, branches))
            for (name, branches), layer in zip(self.items(), self.projections.values())
        ]

    def __iter__(self) -> Iterator[Branches]:
        return iter(self.branches)  # type: ignore[arg-type]

    def items(self) -> Iterator[tuple[str, Branches]]:
        return zip(self.projections, self)

    @property
    def model(self) -> Any:
        """A handle on the model, for hooks. It is a `training.handle.Model`."""
        if self.lent_model is None:
            raise MiniclError(
                "lora.model exists only while a Learner trains a task. It is not available with "
                "Adapters, or in grow and forget, which also run without one."
            )
        return self.lent_model

    @property
    def branch_count(self) -> int:
        return next((len(branches.old_A) + len(branches.A) for branches in self), 0) // self.rank

    def stacks(self, *names: str) -> Iterator[list[Tensor]]:
        """Yield these attributes as [projections, ...], for each group of one shape and device."""
        for group in self._alike(self.branches_of).values():
            yield [torch.stack([getattr(branches, name) for branches in group]) for name in names]

    def _alike(self, layers: Iterable[Any]) -> dict[tuple[Any, ...], list[Branches]]:
        groups = defaultdict(list)
        for layer in layers:
            branches, dtype = self.branches_of[layer], getattr(layer, "compute_dtype", None)
            groups[dtype, layer.in_features, layer.out_features, branches.A.device].append(branches)
        return groups

    def factors_of(self, group: list[Branches], dtype: torch.dtype) -> list[Tensor]:
        weights = zip(*((x.old_A, x.A, x.old_B, x.B) for x in group))
        return factors([torch.stack(each) for each in weights], self.alpha / self.rank, dtype)

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        """Compute all layers' factors once, and fuse the projections that share an input.

        No weight may change inside the block, and at most one backward pass may run.
        """
        all_branches = list(self.branches_of.values())
        outer = [x.ready[0] for x in all_branches], [fused.ready for fused in self.fused]
        try:
            for branches in all_branches:
                branches.ready[0] = None
            covered = self.fuse(self) if self.fuse else ()
            for kind, group in self._alike(x for x in self.branches_of if x not in covered).items():
                for branches, *ready in zip(group, *self.factors_of(group, kind[0])):
                    branches.ready[0] = ready
            yield
        finally:
            for branches, ready in zip(all_branches, outer[0]):
                branches.ready[0] = ready
            for fused, ready in zip(self.fused, outer[1]):
                fused.ready = ready

    def generator(self, purpose: str) -> torch.Generator:
        """Return a generator that depends only on the seed, the task's number and the purpose."""
        return torch.Generator().manual_seed(derive_seed(self.seed, self.task_count, purpose))

    def add_branch(self) -> None:
        for name, branches in self.items():
            branches.add(self.generator(name))

    def copy_branch(self, index: int) -> None:
        """Copy the values of the branch `index` into the newest branch."""
        rows = slice(index * self.rank, (index + 1) * self.rank)
        for branches in self:
            A, B = branches.stacked()
            branches.A.detach().copy_(A[rows])
            branches.B.detach().copy_(B[:, rows])

    def swap_with_newest(self, index: int) -> None:
        """Swap a branch with the newest one, which is the only one that trains."""
        order = list(range(self.branch_count))
        order[index], order[-1] = order[-1], order[index]
        rows = [place * self.rank + row for place in order for row in range(self.rank)]
        for branches in self:
            A, B = branches.stacked()
            branches.assign(A[rows], B[:, rows])

    def remove_branch(self, index: int) -> None:
        kept = [row for row in range(self.branch_count * self.rank) if row // self.rank != index]
        for branches in self:
            A, B = branches.stacked()
            branches.assign(A[kept], B[:, kept])

    def _add_branches(
        self, name: str, branches: Branches, layer: nn.Module, inputs: tuple[Any, ...], y: Tensor
    ) -> Tensor:
        """The forward hook of an adapted layer. Only a backbone passes its layers a `Routing`."""
        if not (self.is_on and branches.A.shape[0]):
            return y
        x, routing = inputs[0], inputs[-1]
        if isinstance(routing, Routing):
            if self.dropout and self.root[0].training:
                x = dropout(x, self.dropout)
            return branches(x, y, routing)
        x = dropout(x, self.dropout if layer.training else 0.0)
        if y.device != branches.A.device:
            raise MiniclError(
                f"{name} has moved to {y.device}. "
                "Move the adapters too, with adapters.follow_model()."
            )
        routing = self._scoped_routing(name, inputs[0])
        x = x.reshape(-1, x.shape[-1])
        return branches(x, y.reshape(len(x), -1), routing).view_as(y)

    def _scoped_routing(self, name: str, x: Tensor) -> Routing:
        """Give each token of x, [examples, ..., in], its example's gates."""
        examples = len(x) if x.dim() > 1 else 1
        tokens_per_example = x.shape[1:-1].numel()
        owner = torch.arange(examples, device=x.device).repeat_interleave(tokens_per_example)
        if not self.needs_gates:
            return Routing(owner, None)
        # A recomputed pass could get another batch's gates, and be silently wrong.
        if is_in_backward():
            raise MiniclError(
                "Gated methods cannot be used with activation checkpointing in your own model."
            )
        if self.scoped_gates is None:
            raise MiniclError(
                "This method has gates: call the model inside `with adapters.gated(features):`."
            )
        if x.dim() < 2 or len(x) != len(self.scoped_gates):
            raise MiniclError(
                f"{name} got an input of shape {list(x.shape)}, but there are gates for "
                f"{len(self.scoped_gates)} examples. The first dimension must be the batch."
            )
        return Routing.of(owner, self.scoped_gates.to(x.device))


def is_in_backward() -> bool:
    """Return whether this forward pass is being recomputed by activation checkpointing."""
    return torch._C._current_graph_task_id() != -1


def find_projections(model: nn.Module, targets: Sequence[str]) -> dict[str, Any]:
    """Return the linear layers whose dotted name ends in one of the targets."""
    # nn.MultiheadAttention uses out_proj's weights without calling it, so a hook would never run.
    never_called = {
        module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)
    }
    linears = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Linear) and layer not in never_called
    }
    if ALL_LINEAR in targets:
        get_head = getattr(model, "get_output_embeddings", None)
        head = get_head() if get_head else None
        linears.pop("lm_head", None)
        return {name: layer for name, layer in linears.items() if layer is not head}
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in linears):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in linears}))
            raise MiniclError(
                f"No linear layer that can be adapted is named {target!r}. The model has: {known}."
            )
    endings = tuple(f".{target}" for target in targets)
    return {name: layer for name, layer in linears.items() if f".{name}".endswith(endings)}
