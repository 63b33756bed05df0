"""One matrix product for several projections of the same input, such as q, k and v."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from .layers import Linear
from .matmul import cast, linear
from .tokens import Routing

AddBranches = Callable[[Tensor, Tensor, Routing], Tensor]  # takes x and y, and returns the new y


class Fused:
    """The layers keep their names and parameters, which become parts of one matrix.

    `LoRA.unchanging` sets `ready`. Without it, or if a layer has a hook besides its branches',
    the layers run one by one.
    """

    def __init__(self, *layers: Linear) -> None:
        self.layers = layers
        self.sizes = [layer.out_features for layer in layers]
        self.weight: Tensor | None = None
        self.is_sharded = False
        # The weight, the bias, the number of hooks, and what replaces these hooks.
        self.ready: tuple[Tensor, Tensor | None, int, AddBranches | None] | None = None

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        """Returns the layers' outputs side by side."""
        if self.ready is None or self.ready[2] != self.hook_count():
            return torch.cat([layer(x, routing) for layer in self.layers], 1)
        weight, bias, _, add_branches = self.ready
        x = cast(x, weight.dtype)
        y = linear(x, weight) if bias is None else linear(x, weight) + bias
        return y if add_branches is None else add_branches(x, y, routing)

    def apart(self, x: Tensor, routing: Routing) -> Sequence[Tensor]:
        if self.ready is None:
            return [layer(x, routing) for layer in self.layers]
        return self(x, routing).split_with_sizes(self.sizes, 1)

    def hook_count(self) -> int:
        count = 0
        for layer in self.layers:
            count += len(layer._forward_hooks) + len(layer._forward_pre_hooks)
            count += len(layer._backward_hooks) + len(layer._backward_pre_hooks)
        return count

    def joined(self) -> tuple[Tensor, Tensor | None] | None:
        """Returns the joined weight and bias, or None for trained, sharded or quantised layers."""
        parameters = [x for layer in self.layers for x in layer._parameters.values()]
        if self.is_sharded or any(x is not None and x.requires_grad for x in parameters):
            return None
        weights: list[Tensor] = [layer.weight for layer in self.layers]
        dtype = self.layers[0].compute_dtype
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
        biases: list[Tensor] = [layer.bias for layer in self.layers if layer.bias is not None]
        return self.weight, torch.cat(biases) if biases else None
