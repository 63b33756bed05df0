"""One matrix product for several projections of the same input, such as q, k and v."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .layers import Linear
from .matmul import cast, linear
from .tokens import Routing

AddBranches = Callable[[Tensor, Tensor, Routing], Tensor]  # takes x and y, and returns the new y
# Joining copies weights that were only mapped from their file, and gains a CPU little beyond this.
MOST_CPU_WEIGHTS = 1 << 22


class Fused:
    """The layers keep their names and parameters, which become parts of one matrix.

    `adapters/fusing.py` sets `ready`. Without it, or if a layer has a hook besides its branches',
    the layers run one by one.
    """

    def __init__(self, owner: nn.Module, *names: str) -> None:
        self.modules, self.names = owner._modules, names  # a user may replace a layer
        self.branches: Sequence[nn.Module] = ()  # which a fused product does not call either
        self.sizes = [layer.out_features for layer in self.layers]
        self.weight: Tensor | None = None
        self.is_sharded = False
        # The weight, the bias, and what replaces the hooks of the branches.
        self.ready: tuple[Tensor, Tensor | None, AddBranches | None] | None = None

    @property
    def layers(self) -> list[Any]:
        return [self.modules[name] for name in self.names]

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        """Returns the layers' outputs side by side."""
        is_apart = self.ready is None or self.hook_count() != len(self.branches)
        if not routing.is_compiled:  # checkpointing must repeat this choice, even if a hook is gone
            is_apart = routing.choices.setdefault(self, is_apart)
        if is_apart or self.ready is None:
            return torch.cat([layer(x, routing) for layer in self.layers], 1)
        weight, bias, add_branches = self.ready
        x = cast(x, weight.dtype)
        y = linear(x, weight) if bias is None else linear(x, weight) + bias
        return y if add_branches is None else add_branches(x, y, routing)

    def apart(self, x: Tensor, routing: Routing) -> Sequence[Tensor]:
        if self.ready is None:
            return [layer(x, routing) for layer in self.layers]
        return self(x, routing).split_with_sizes(self.sizes, 1)

    def hook_count(self) -> int:
        count = 0
        for layer in (*self.layers, *self.branches):
            count += len(layer._forward_hooks) + len(layer._forward_pre_hooks)
            count += len(layer._backward_hooks) + len(layer._backward_pre_hooks)
        return count

    def joined(self) -> tuple[Tensor, Tensor | None] | None:
        """Returns the joined weight and bias, or None for trained, sharded or quantised layers."""
        layers = self.layers
        if any(type(layer) is not Linear or "forward" in vars(layer) for layer in layers):
            return None
        parameters = [x for layer in layers for x in layer._parameters.values()]
        if self.is_sharded or any(x is not None and x.requires_grad for x in parameters):
            return None
        weights: list[Tensor] = [layer.weight for layer in layers]
        if weights[0].is_cpu and sum(weight.numel() for weight in weights) > MOST_CPU_WEIGHTS:
            return None
        dtype = layers[0].compute_dtype
        if not all(isinstance(x, nn.Parameter) and x.dtype is dtype for x in weights):
            return None
        # A weight may have been moved or replaced since it was joined.
        is_joined = self.weight is not None and self.weight.data_ptr() == weights[0].data_ptr()
        is_joined &= all(x.data_ptr() + x.nbytes == y.data_ptr() for x, y in pairwise(weights))
        if self.weight is None or not is_joined:
            with torch.inference_mode(False):
                self.weight = torch.cat(weights)
                for weight, part in zip(weights, self.weight.split(self.sizes)):
                    weight.data = part
        biases: list[Tensor] = [layer.bias for layer in layers if layer.bias is not None]
        return self.weight, torch.cat(biases) if biases else None
