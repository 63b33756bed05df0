"""Passes over a task's data on behalf of a method, shared out over the processes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..adapters.lora import Branches
from ..adapters.statistics import MOST_EXAMPLES, Moment, Recorder, TaskData
from ..attach import in_mode
from ..engine.network import STAND_IN, Network
from ..messages import progress
from ..methods.base import hook_of
from ..models.packing import Pair
from ..utils.seeds import sample

PROBE_EXAMPLES = 32


def task_data(network: Network, examples: Sequence[Pair], task: int) -> TaskData:
    lora, seed = network.adapters.lora, network.settings.seed
    pairs = [examples[index] for index in sample(len(examples), MOST_EXAMPLES, seed, "statistics")]

    def batches(work: Sequence[Sequence[Pair]]) -> Iterator[tuple[Sequence[Pair], bool]]:
        yield from progress(
            network.padded_for_sync(work, [STAND_IN]), "statistics", total=len(work), delay=2
        )

    def whole_examples() -> list[list[Pair]]:
        return [batch for _, batch in network.micro_batches(pairs, task, all_tokens=True)]

    def features() -> Tensor:
        return network.features([pair.prompt for pair in pairs])

    def moments(chunks: Mapping[str, int]) -> list[Moment]:
        recorder = Recorder(lora, chunks)
        with recorder.recording():
            for batch, recorder.is_counting in batches(whole_examples()):
                network.states(batch, task, all_tokens=True)
        for moment in recorder.moments():
            network.dist.all_reduce(moment.total, moment.count)
        return recorder.moments()

    def loss(index: int) -> float:
        probe = [pairs[place] for place in sample(len(pairs), PROBE_EXAMPLES, seed, "probe")]
        return float(np.mean(network.nll(probe, index)))

    @torch.enable_grad()
    def gradients(function: Callable[[Tensor], Tensor]) -> dict[Tensor, Tensor]:
        weights = list(network.adapters.trainable().values())
        totals: dict[Tensor, Tensor] = {weight: torch.zeros_like(weight) for weight in weights}
        method = network.adapters.method
        only_branches = not (
            method.trains_backbone or list(method.parameters()) or hook_of(method, "adapt_layer")
        )
        work = whole_examples() if only_branches else [[pair] for pair in network.dist.share(pairs)]
        for batch, is_real in batches(work):
            if only_branches:
                found = example_gradients(network, batch, task)
            else:
                parts = torch.autograd.grad(
                    network.example_losses(batch, task), weights, materialize_grads=True
                )
                found = {weight: part[None] for weight, part in zip(weights, parts)}
            for weight in weights if is_real else []:
                totals[weight] += function(found[weight]).sum(0) / len(pairs)
        for weight in weights:
            weight.grad = None
        network.dist.all_reduce(*totals.values())
        return totals

    return TaskData(features, moments, loss, lambda: list(examples), gradients)


@torch.no_grad()
def states_with(
    network: Network, pairs: Sequence[Pair], task: int, weights: Mapping[Tensor, Tensor]
) -> Tensor:
    """The states that predict the answers' tokens, if these parameters had those values."""
    own, lora = {weight: weight.data for weight in weights}, network.adapters.lora
    ready = [branches.ready[0] for branches in lora]
    try:
        for weight, value in weights.items():
            weight.data = value.to(weight)
        with in_mode(False, network.backbone, network.adapters.method), lora.unchanging():
            return network.states(pairs, task)
    finally:
        for weight, data in own.items():
            weight.data = data
        for branches, factors in zip(lora, ready):
            branches.ready[0] = factors


class _Tap(torch.autograd.Function):
    """Passes a projection's output on, and shows its gradient and its input to `receive`."""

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
    """For each new A and B: [examples, *its shape], the gradients of the examples' mean token losses, in one pass."""
    found: dict[Tensor, Tensor] = {}

    def receive(branches: Branches, routing: Any, x: Tensor, grad: Tensor) -> None:
        # [examples, 1, tokens]: whether the token is the example's, times the branch's factor there
        owned = (routing.owner == torch.arange(len(pairs), device=x.device)[:, None])[
            :, None
        ] * branches.scale
        if routing.gates is not None:
            owned = owned * routing.gates[:, -1]

        def per_example(low: Tensor, wide: Tensor) -> Tensor:  # [tokens, rank], [tokens, width]
            return ((owned * low.T).flatten(0, 1) @ wide).unflatten(
                0, (len(pairs), -1)
            )  # [examples, rank, width]

        found[branches.A] = per_example(grad @ branches.B, x)
        found[branches.B] = per_example(x @ branches.A.T, grad).mT

    def tap(branches: Branches, inputs: tuple[Any, ...], y: Tensor) -> Tensor:
        return _Tap.apply(y, inputs[0].detach(), partial(receive, branches, inputs[2]))

    hooks = [branches.register_forward_hook(tap) for branches in network.adapters.lora]  # type: ignore[arg-type]
    try:
        with network.adapters.lora.unchanging():
            network.example_losses(
                pairs, task, all_tokens=True
            ).sum().backward()  # a shared prefix would mix examples
    finally:
        for hook in hooks:
            hook.remove()
    return found
