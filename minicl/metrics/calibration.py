"""Temperature scaling (Guo et al., 2017), so that a confidence of 0.9 is right 9 times in 10."""

import torch
import torch.nn.functional as F
from torch import Tensor

FEWEST_ROWS = 50


def fit_temperature(scores: Tensor, targets: Tensor) -> float:
    """Return the divisor of `scores`, [rows, labels], with the lowest loss on held-out rows."""
    candidates = torch.logspace(-3, 2, 201).tolist()
    # As in Platt scaling, some doubt remains even if every row is answered correctly.
    doubt = 1 / (len(targets) + 2)
    runner_up = scores.scatter(1, targets[:, None], -torch.inf).argmax(1)

    def loss(temperature: float) -> float:
        scaled = scores / temperature
        right, wrong = F.cross_entropy(scaled, targets), F.cross_entropy(scaled, runner_up)
        return float((1 - doubt) * right + doubt * wrong)

    return min(candidates, key=loss)
