"""DP-SGD (Abadi et al., 2016). Whatever is random here comes from the operating system, never from the seed."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..adapters.lora import Branches
from ..adapters.statistics import TaskData
from ..data.tokenizing import Pair
from ..engine.network import STAND_IN, Network
from ..messages import MiniclError, warn
from .accountant import epsilon, find_noise
from .prepare import PreparedTask
from .trainer import Trainer


def uniforms(count: int) -> np.ndarray:
    """In (0, 1)."""
    return ((np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)) + 0.5) / 2**52


def gaussians(count: int) -> Tensor:
    return torch.special.ndtri(torch.from_numpy(uniforms(count))).float()


def refuse_idle_privacy(options: Mapping[str, Any]) -> None:
    if options.get("dp_epsilon") is None and options.keys() & {"dp_delta", "dp_clip"}:
        raise MiniclError("--dp-delta and --dp-clip do nothing without --dp-epsilon (dp_epsilon). Give that too.")


def plan_budget(network: Network, lesson: PreparedTask) -> dict[str, Any]:
    """The noise that the task needs, and what it will spend. Refuses what the accounting would not cover."""
    training, method, examples = lesson.training, network.adapters.method, len(lesson.train)
    if method.reads_data or method.has_gates or method.learns_jointly or list(method.parameters()):
        raise MiniclError(
            "Private training works with seqlora, inclora and olora. Other methods read activation statistics of "
            "the private data, or train other weights, outside the privacy accounting."
        )
    if network.precision == "fp16":
        raise MiniclError("In fp16, private data would decide which steps are skipped. Use bf16 or fp32.")
    if training.dp_delta * examples >= 1:
        warn(f"Task {lesson.name!r}: a delta of {training.dp_delta} protects little. Choose one below 1 / examples.")
    assert training.dp_epsilon is not None
    rate, steps = min(1.0, training.batch_size / examples), training.epochs * -(-examples // training.batch_size)
    noise = find_noise(training.dp_epsilon, training.dp_delta, rate, steps)
    spent = {"task": lesson.name, "epsilon": epsilon([(noise, rate, steps)], training.dp_delta)}
    return spent | {"delta": training.dp_delta, "noise_multiplier": noise, "sample_rate": rate, "steps": steps}


def total_budget(budgets: Sequence[dict[str, Any] | None]) -> dict[str, float] | None:
    """The cost for someone whose data is in every task. None unless all tasks were private."""
    private = [budget for budget in budgets if budget]
    if not private or len(private) < len(budgets):
        return None
    delta = min(budget["delta"] for budget in private)
    history = [(budget["noise_multiplier"], budget["sample_rate"], budget["steps"]) for budget in private]
    return {"epsilon": epsilon(history, delta), "delta": delta}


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


def example_gradients(network: Network, pairs: Sequence[Pair], task: int) -> Tensor:
    """[examples, trained numbers]: the gradient of each example's mean token loss, from one backward pass."""
    found: dict[Tensor, Tensor] = {}

    def receive(branches: Branches, owner: Tensor, x: Tensor, grad: Tensor) -> None:
        owned = (owner == torch.arange(len(pairs), device=x.device)[:, None])[:, None] * branches.scale

        def per_example(low: Tensor, wide: Tensor) -> Tensor:  # [tokens, rank], [tokens, width]
            return ((owned * low.T).flatten(0, 1) @ wide).unflatten(0, (len(pairs), -1))  # [examples, rank, width]

        found[branches.A] = per_example(grad @ branches.B, x)
        found[branches.B] = per_example(x @ branches.A.T, grad).mT

    def tap(branches: Branches, inputs: tuple[Any, ...], y: Tensor) -> Tensor:
        return _Tap.apply(y, inputs[0].detach(), partial(receive, branches, inputs[2].owner))

    hooks = [branches.register_forward_hook(tap) for branches in network.adapters.lora]  # type: ignore[arg-type]
    try:
        network.example_losses(pairs, task, all_tokens=True).sum().backward()  # a shared prefix would mix examples
    finally:
        for hook in hooks:
            hook.remove()
    return torch.cat([found[weight].flatten(1) for weight in network.adapters.trainable().values()], 1)


class PrivateTrainer(Trainer):
    def __init__(
        self, network: Network, lesson: PreparedTask, saved: tuple[dict, dict[str, Tensor]] | None = None
    ) -> None:
        self.budget = plan_budget(network, lesson)
        super().__init__(network, lesson, saved)

    def next_batch(self) -> list[Pair]:
        chosen = self.network.dist.on_main(lambda: uniforms(len(self.pairs)) < self.budget["sample_rate"])
        return [self.pairs[index] for index in chosen.nonzero()[0]]

    def clipped_sum(self, batch: Sequence[Pair]) -> Tensor:
        """Over this process's part of the batch."""
        network, total = self.network, torch.zeros_like(self.optimizer.gradient)
        work = network.micro_batches(batch, self.task, all_tokens=True)
        for (_, pairs), is_real in network.in_step(work, ([], [STAND_IN])):
            gradients = example_gradients(network, pairs, self.task)
            if is_real:
                total += (self.training.dp_clip / gradients.norm(dim=1).clamp(min=self.training.dp_clip)) @ gradients
        return total

    def data_gradient(self, batch: Sequence[Pair]) -> None:
        total = self.clipped_sum(batch)
        if self.network.dist.is_main:
            deviation = self.budget["noise_multiplier"] * self.training.dp_clip
            total.add_(gaussians(len(total)).to(total.device), alpha=deviation)
        self.network.dist.all_reduce(total)
        self.optimizer.gradient.copy_(total / (self.budget["sample_rate"] * len(self.pairs)))

    def task_data(self) -> TaskData:
        def refuse(*arguments: Any) -> NoReturn:
            raise MiniclError("In private training, a method may not read the data outside the privacy accounting.")

        return TaskData(refuse, refuse, refuse)

    def probe(self) -> Sequence[Pair]:
        return [Pair([3, 4, 5], [6, 7, self.network.encoder.eos_id])]

    def dropout_seed(self, moment: int | str) -> int:
        # With known masks, one more example would shift every other example's mask, and so its gradient.
        return int.from_bytes(os.urandom(7), "big")

    def finish(self) -> dict[str, Any]:
        super().finish()
        return self.budget


def make_trainer(
    network: Network, lesson: PreparedTask, saved: tuple[dict, dict[str, Tensor]] | None = None
) -> Trainer:
    return (Trainer if lesson.training.dp_epsilon is None else PrivateTrainer)(network, lesson, saved)
