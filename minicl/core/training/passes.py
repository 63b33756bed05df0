"""Extra passes over a task's data that a method may ask for, split across the processes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..adapters.lora import Branches
from ..adapters.statistics import MOST_EXAMPLES, Moment, Recorder, TaskData
from ..batching import own_passes, retrying
from ..generation.choices import mean_losses
from ..messages import progress
from ..methods.base import hook_of
from ..models.tokens import Pair
from ..network import Network
from ..utils.seeds import sample

PROBE_EXAMPLES = 32
MOST_GRADIENTS = 64  # of single examples in one pass, whose cost grows with examples * tokens


def task_data(network: Network, examples: Sequence[Pair], task: int) -> TaskData:
    """Build the `TaskData` of a task. Nothing is computed until the method asks for it."""
    seed = network.settings.seed
    pairs = [examples[index] for index in sample(len(examples), MOST_EXAMPLES, seed, "statistics")]

    def features() -> Tensor:
        return network.features([pair.prompt for pair in pairs])

    def loss(index: int) -> float:
        probe = [pairs[chosen] for chosen in sample(len(pairs), PROBE_EXAMPLES, seed, "probe")]
        return float(np.mean(mean_losses(network, probe, index)))

    moments = partial(input_moments, network, pairs, task)
    gradients = partial(mean_over_gradients, network, pairs, task)
    return TaskData(features, moments, loss, lambda: list(examples), gradients)


def input_moments(
    network: Network, pairs: Sequence[Pair], task: int, chunks: Mapping[str, int]
) -> list[Moment]:
    """Return the second moments of the adapted projections' inputs."""

    def record() -> list[Moment]:
        recorder = Recorder(network.adapters.lora, chunks)
        with recorder.recording():
            passes = own_passes(network, pairs, task, all_tokens=True)
            for batch, is_real in progress(passes, "statistics", delay=2):
                recorder.is_counting = is_real
                network.states(batch, task, all_tokens=True)
        return recorder.moments()

    moments = retrying(network, record)
    for moment in moments:
        network.dist.all_reduce(moment.total, moment.count)
    return moments


@torch.enable_grad()
def mean_over_gradients(
    network: Network, pairs: Sequence[Pair], task: int, function: Callable[[Tensor], Tensor]
) -> dict[Tensor, Tensor]:
    """Return, for each trainable weight, the mean over examples of `function(gradient)`."""
    method = network.adapters.method
    weights = list(network.adapters.trainable().values())
    # `example_gradients` covers plain LoRA branches only. Anything else needs a pass per example.
    one_by_one = (
        method.trains_backbone or list(method.parameters()) or hook_of(method, "adapt_layer")
    )

    def gradients_of(batch: list[Pair]) -> dict[Tensor, Tensor]:
        if not one_by_one:
            return example_gradients(network, batch, task)
        loss = network.example_losses(batch, task)
        parts = torch.autograd.grad(loss, weights, materialize_grads=True)
        return {weight: part[None] for weight, part in zip(weights, parts)}

    def add_up() -> dict[Tensor, Tensor]:
        totals: dict[Tensor, Tensor] = {weight: torch.zeros_like(weight) for weight in weights}
        passes = own_passes(network, pairs, task, True, 1 if one_by_one else MOST_GRADIENTS)
        for batch, is_real in progress(passes, "statistics", delay=2):
            gradients = gradients_of(batch)
            for weight in weights if is_real else ():
                totals[weight] += function(gradients[weight]).sum(0) / len(pairs)
        return totals

    totals = retrying(network, add_up)
    for weight in weights:
        weight.grad = None
    network.dist.all_reduce(*totals.values())
    return totals


class _Tap(torch.autograd.Function):
    """An identity on a projection's output `y`. Its backward pass calls `receive(x, grad)`."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, receive: Any) -> Tensor:
        ctx.save_for_backward(x)
        ctx.receive = receive
        return y.view_as(y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        ctx.receive(ctx.saved_tensors[0].float(), grad.float())
        return grad, None, None


def example_gradients(network: Network, pairs: Sequence[Pair], task: int) -> dict[Tensor, Tensor]:
    """Compute the gradient of each example's mean token loss, in a single pass.

    Returns a tensor [examples, *weight.shape] for the A and the B of each new branch.
    """
    gradients: dict[Tensor, Tensor] = {}

    def receive(branches: Branches, routing: Any, x: Tensor, grad: Tensor) -> None:
        # [examples, 1, tokens]: the branch's scale and gate on the example's tokens, 0 elsewhere
        examples = torch.arange(len(pairs), device=x.device)
        mask = (routing.owner == examples[:, None])[:, None] * branches.scale
        if routing.gates is not None:
            mask = mask * routing.gates[:, -1]

        def per_example(low: Tensor, wide: Tensor) -> Tensor:
            """[tokens, rank], [tokens, width] -> [examples, rank, width]"""
            return ((mask * low.T).flatten(0, 1) @ wide).unflatten(0, (len(pairs), -1))

        gradients[branches.A] = per_example(grad @ branches.B, x)
        gradients[branches.B] = per_example(x @ branches.A.T, grad).mT

    def tap(branches: Any, inputs: tuple[Any, ...], y: Tensor) -> Tensor:
        return _Tap.apply(y, inputs[0].detach(), partial(receive, branches, inputs[2]))

    with ExitStack() as hooks:
        for branches in network.adapters.lora:
            hooks.enter_context(branches.register_forward_hook(tap))
        with network.adapters.lora.unchanging():
            # Sharing a prefix would mix the examples' gradients.
            network.example_losses(pairs, task, all_tokens=True).sum().backward()
    return gradients
