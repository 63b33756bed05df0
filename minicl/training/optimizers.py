"""AdamW, Adafactor, Muon and the rate's schedule.

`torch.optim` is not used: it imports the compiler, which costs seconds, and its Adafactor scales a step by the
size of the weights, so a branch that starts at B = 0 barely moves.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..settings import Training


class Optimizer:
    """All gradients are views of `gradient`, so that summing, clipping and checking them is one operation each."""

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        self.parameters = weights
        self.weights = [weight.detach() for weight in weights]
        self.gradient = self.weights[0].new_zeros(sum(weight.numel() for weight in weights))
        self.gradients = self.views(self.gradient)
        for weight, gradient in zip(weights, self.gradients):
            weight.grad = gradient
        self.state: dict[str, Tensor] = {}

    def adopt_gradients(self) -> None:
        """Takes back the gradients that a method replaced, rather than changed in place."""
        for weight, gradient in zip(self.parameters, self.gradients):
            if weight.grad is not gradient:
                gradient.copy_(gradient.new_zeros(()) if weight.grad is None else weight.grad)
                weight.grad = gradient

    def views(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([weight.numel() for weight in self.weights])
        return [part.view_as(weight) for part, weight in zip(parts, self.weights)]

    def update(self, rate: float, count: int) -> None:
        """`count` is 1 at the first update. The gradient is used up."""
        raise NotImplementedError


class AdamW(Optimizer):
    """With betas 0.9 and 0.999, eps 1e-8 and no weight decay."""

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        super().__init__(weights)
        self.state = {
            "mean": torch.zeros_like(self.gradient),
            "square": torch.zeros_like(self.gradient),
        }
        self.means = self.views(self.state["mean"])

    def update(self, rate: float, count: int) -> None:
        self.state["mean"].lerp_(self.gradient, 0.1)
        self.state["square"].mul_(0.999).addcmul_(self.gradient, self.gradient, value=0.001)
        torch.sqrt(self.state["square"], out=self.gradient).div_(math.sqrt(1 - 0.999**count)).add_(
            1e-8
        )
        torch._foreach_addcdiv_(
            self.weights, self.means, self.gradients, value=-rate / (1 - 0.9**count)
        )


class Adafactor(Optimizer):
    """Shazeer and Stern (2018), with a given rate, no momentum, and updates clipped to a root mean square of 1."""

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        super().__init__(weights)
        for index, weight in enumerate(self.weights):
            rows, columns = weight.reshape(len(weight) if weight.dim() > 1 else 1, -1).shape
            self.state |= {
                f"{index}.rows": weight.new_zeros(rows, 1),
                f"{index}.columns": weight.new_zeros(columns),
            }

    def update(self, rate: float, count: int) -> None:
        for index, (weight, gradient) in enumerate(zip(self.weights, self.gradients)):
            rows, columns = self.state[f"{index}.rows"], self.state[f"{index}.columns"]
            matrix = gradient.view(
                len(rows), -1
            )  # a vector is one row, which factoring leaves exact
            square = matrix.square() + 1e-30
            rows.lerp_(square.mean(1, keepdim=True), count**-0.8)
            columns.lerp_(square.mean(0), count**-0.8)
            matrix.mul_((rows / rows.mean()).rsqrt()).mul_(columns.rsqrt())
            weight.sub_(gradient / matrix.square().mean().sqrt().clamp(min=1), alpha=rate)


class Muon(Optimizer):
    """Jordan et al. (2024), with torch's defaults and no weight decay. A vector counts as a matrix of one row."""

    def __init__(self, weights: Sequence[nn.Parameter]) -> None:
        super().__init__(weights)
        self.state = {"mean": torch.zeros_like(self.gradient)}

    def update(self, rate: float, count: int) -> None:
        self.state["mean"].lerp_(self.gradient, 0.05)
        self.gradient.lerp_(self.state["mean"], 0.95)  # Nesterov's momentum
        for weight, gradient in zip(self.weights, self.gradients):
            matrix = gradient.view(len(weight) if weight.dim() > 1 else 1, -1)
            rows, columns = matrix.shape
            update = orthogonalized(matrix.T).T if rows > columns else orthogonalized(matrix)
            weight.sub_(
                update.reshape(weight.shape), alpha=rate * math.sqrt(max(1, rows / columns))
            )


def orthogonalized(wide: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value near 1."""
    wide = wide / wide.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = wide @ wide.T
        wide = 3.4445 * wide + (2.0315 * gram @ gram - 4.7750 * gram) @ wide
    return wide


OPTIMIZERS = {"adamw": AdamW, "adafactor": Adafactor, "muon": Muon}


def rate_at(step: int, steps: int, training: Training) -> float:
    """`step` counts from 0. No step has a rate of 0."""
    if step < training.warmup_steps:
        return training.lr * (step + 1) / (training.warmup_steps + 1)
    done = (step - training.warmup_steps) / (steps - training.warmup_steps)
    shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return training.lr * shares[training.schedule]
