"""GainLoRA's gate: one number in [0, 1) per prompt, for one branch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Gate(nn.Module):
    def __init__(self, G1: Tensor, G2: Tensor) -> None:
        super().__init__()
        self.G1 = nn.Parameter(G1.detach().clone())  # [hidden, width]
        self.G2 = nn.Parameter(G2.detach().clone())  # [width, hidden]
        self.key = nn.Parameter(G1.new_zeros(len(G2)))  # [width], set from the task's data

    def inputs(self, p0: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the inputs of G1, G2 and the key, for the features p0: [examples, width]."""
        p1 = F.silu(F.linear(p0, self.G1))
        return p0, p1, F.silu(F.linear(p1, self.G2))

    def forward(self, p0: Tensor) -> Tensor:
        _, _, p2 = self.inputs(p0)
        cosine = F.normalize(p2, dim=-1) @ F.normalize(self.key, dim=-1)  # 0 for a zero vector
        return (2 * torch.sigmoid(4 * cosine) - 1).abs()
