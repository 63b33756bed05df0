"""What a method's loss hooks see of a micro-batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ..models.kernels import token_losses
from ..models.matmul import linear
from ..models.tokens import Pair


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

    @cached_property
    def token_losses(self) -> Tensor:
        """The cross-entropy of each answer token."""
        return token_losses(self.states, self.head, self.labels)

    def logits_with(self, weights: Mapping[Tensor, Tensor]) -> Tensor:
        """Return the logits with these parameter values, without dropout or gradients."""
        return linear(self.states_with(weights), self.head.detach()).float()
