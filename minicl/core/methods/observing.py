"""Call a method's `adapt_layer` and `observe_layer` after each adapted projection."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..adapters.lora import LoRA
from ..adapters.projections import is_in_backward
from .base import Method, has_hooks, hook_of


class Observer:
    def __init__(self, model: nn.Module, method: Method, lora: LoRA) -> None:
        self.model, self.method, self.lora = model, method, lora
        self.sums: dict[str, Tensor] = {}  # of `observe_layer` since the last step
        # A user's loop may train in eval mode, to switch dropout off. None: no such loop is open.
        self.sums_in_eval: dict[str, Tensor] | None = None
        self.is_counting = True
        if has_hooks(method, ("adapt_layer", "observe_layer")):
            for name, layer in lora.projections.items():
                lora.hooks.append(layer.register_forward_hook(partial(self._after_layer, name)))

    def take(self) -> dict[str, Tensor]:
        """Return the step's sums, and start new ones."""
        # Beside a pass in training mode, one in eval mode is validation and does not count.
        sums, self.sums = self.sums or self.sums_in_eval or {}, {}
        if self.sums_in_eval:
            self.sums_in_eval = {}
        return sums

    def _after_layer(
        self, name: str, _: nn.Module, inputs: tuple[Any, ...], output: Tensor
    ) -> Tensor:
        if not (self.lora.is_on and self.lora.task_count):
            return output
        follow_mode(self.method, self.model)
        x = inputs[0].reshape(-1, inputs[0].shape[-1]).float()  # [tokens, in]
        y = output.reshape(-1, output.shape[-1])  # [tokens, out]
        if adapt := hook_of(self.method, "adapt_layer"):
            y = adapt(name, x, y).to(y.dtype)
        observe = hook_of(self.method, "observe_layer")
        sums = self.sums if self.model.training else self.sums_in_eval
        if observe and sums is not None and torch.is_grad_enabled() and not is_in_backward():
            with torch.no_grad():
                found = observe(name, x, y.float()) * self.is_counting
            sums[name] = sums.get(name, 0) + found
        return y.view_as(output)


def follow_mode(method: Method, model: nn.Module) -> None:
    if method.training != model.training:
        method.train(model.training)
