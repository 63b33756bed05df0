"""What a method's `batch_loss` sees of a micro-batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ..models.matmul import linear
from ..models.packing import Pair


@dataclass
class Batch:
    examples: Sequence[Pair]
    labels: Tensor  # [answer tokens], of all examples end to end
    states: Tensor  # [answer tokens, width]
    head: Tensor  # [vocabulary, width]
    states_with: Callable[[Mapping[Tensor, Tensor]], Tensor]

    @cached_property
    def logits(self) -> Tensor:
        """The model's logits: [answer tokens, vocabulary]."""
        return linear(self.states, self.head).float()

    def logits_with(self, weights: Mapping[Tensor, Tensor]) -> Tensor:
        """Return the logits with these parameter values, without dropout or gradients."""
        return linear(self.states_with(weights), self.head.detach()).float()
