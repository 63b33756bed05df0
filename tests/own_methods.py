"""Methods as a researcher writes them, outside the package."""

from __future__ import annotations

import os
import random
import signal
from typing import Literal

import torch
from torch import nn

from minicl import Method, SeqLoRA


class Experts(nn.Module):
    def __init__(self, inputs, outputs, count, rank):
        super().__init__()
        self.router, self.noise = nn.Linear(inputs, count), nn.Dropout(0.0)
        self.A = nn.Parameter(torch.randn(count, rank, inputs) / inputs**0.5)
        self.B = nn.Parameter(torch.zeros(count, outputs, rank))

    def forward(self, x):
        gates = self.router(self.noise(x)).softmax(-1)  # [tokens, experts]
        return torch.einsum("te,eor,eri,ti->to", gates, self.B, self.A, x)


class Mixture(Method):
    """LoRA experts with a gate per token, in place of the stacked branches."""

    def __init__(self, experts: int = 3, scale: float = 4.0):
        super().__init__()
        self.count, self.scale, self.layers, self.steps = experts, scale, nn.ModuleDict(), 0

    def grow(self, lora, feature_width):
        for name, layer in lora.projections.items() if not self.layers else ():
            self.layers[name.replace(".", "/")] = Experts(
                layer.in_features, layer.out_features, self.count, lora.rank
            )

    def adapt_layer(self, name, x, y):
        return y + self.scale * self.layers[name.replace(".", "/")](x)

    def before_step(self, lora, observed):
        self.steps += 1
        if os.environ.get("DIE_AT_STEP") == str(self.steps):
            os.kill(os.getpid(), signal.SIGKILL)


class Anchor(SeqLoRA):
    def __init__(
        self,
        strength: float = 0.1,
        norm: Literal["l1", "l2"] = "l2",
        fail: bool = False,
        on: bool = True,
    ):
        super().__init__()
        self.strength, self.norm, self.fail, self.on, self.anchors = strength, norm, fail, on, []

    def end_task(self, lora, data):
        self.anchors = [weight.clone() for weight in lora.parameters()]

    def penalty(self, lora):
        if self.fail:
            return 1 / 0
        power = {"l1": 1, "l2": 2}[self.norm]
        moves = [
            (weight - old).abs().pow(power).sum()
            for weight, old in zip(lora.parameters(), self.anchors)
        ]
        return self.strength * sum(moves) if moves and self.on else None


class Noisy(SeqLoRA):
    """Draws from every global generator, in every kind of hook."""

    def begin_task(self, lora, data):
        for branches in lora:
            branches.A.add_(0.01 * torch.randn_like(branches.A) * random.random())

    def penalty(self, lora):
        return sum((branches.B * torch.randn_like(branches.B)).sum() for branches in lora) * 0.01

    def before_step(self, lora, observed):
        for weight in lora.parameters():
            weight.grad = weight.grad * (torch.rand_like(weight) > 0.5)


class Clashing(SeqLoRA):
    def __init__(self, lr: float = 1.0):
        super().__init__()


class Needy(SeqLoRA):
    def __init__(self, size: int):
        super().__init__()


class Plain:
    pass
