"""The KL divergence between two models' next-token distributions."""

from typing import Any

import torch
from torch import Tensor

from .matmul import product

LOGITS_ON_A_CPU = 1 << 22  # at a time
LOGITS_ON_A_GPU = 1 << 26


def summed_kl(hidden: Tensor, head: Tensor, target: Tensor, target_head: Tensor) -> Tensor:
    """Returns the sum over tokens of KL(p || q), for p from `target` and q from `hidden`.

    hidden, target: [tokens, width]; head, target_head: [vocabulary, width]
    """
    target = target.detach().to(hidden)
    return _SummedKL.apply(hidden, head, target, target_head.detach(), torch.is_grad_enabled())


class _SummedKL(torch.autograd.Function):
    """Takes a few tokens at a time, and keeps only their gradient `(q - p) @ head`."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, target: Tensor, target_head: Tensor, has_grad: bool
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        grad_hidden = torch.zeros_like(hidden) if has_grad and hidden.requires_grad else None
        grad_head = torch.zeros_like(head) if has_grad and head.requires_grad else None
        size = max(1, (LOGITS_ON_A_CPU if hidden.is_cpu else LOGITS_ON_A_GPU) // len(head))
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            # Clamping avoids slow subnormal numbers.
            log_p = product(target[rows], target_head).float().log_softmax(1).clamp_(min=-60)
            log_q = product(hidden[rows], head).float().log_softmax(1)
            p = log_p.exp()
            total += log_p.sub_(log_q).mul_(p).sum()
            grad = log_q.clamp_(min=-60).exp_().sub_(p).to(head.dtype)  # subtracted in fp32
            if grad_hidden is not None:
                grad_hidden[rows] = product(grad, head.T)
            if grad_head is not None:
                grad_head.addmm_(grad.T, hidden[rows])
        ctx.gradients = grad_hidden, grad_head
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scaled = [None if x is None else (x.float() * grad).to(x.dtype) for x in ctx.gradients]
        return *scaled, None, None, None
