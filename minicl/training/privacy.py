"""DP-SGD (Abadi et al., 2016). Whatever is random here comes from the operating system, never from the seed."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..adapters.statistics import TaskData
from ..engine.network import STAND_IN, Network
from ..messages import MiniclError, warn
from ..methods.base import hook_of
from ..models.packing import Pair
from .accountant import epsilon, find_noise
from .passes import example_gradients
from .prepare import PreparedTask
from .trainer import Saved, Trainer


def uniforms(count: int) -> np.ndarray:
    """In (0, 1)."""
    return ((np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)) + 0.5) / 2**52


def gaussians(count: int) -> Tensor:
    return torch.special.ndtri(torch.from_numpy(uniforms(count))).float()


def refuse_idle_privacy(options: Mapping[str, Any]) -> None:
    if options.get("dp_epsilon") is None and options.keys() & {"dp_delta", "dp_clip"}:
        raise MiniclError(
            "--dp-delta and --dp-clip do nothing without --dp-epsilon (dp_epsilon). Give that too."
        )


def plan_budget(network: Network, prepared: PreparedTask) -> dict[str, Any]:
    """The noise that the task needs, and what it will spend. Refuses what the accounting would not cover."""
    training, method, examples = prepared.training, network.adapters.method, len(prepared.train)
    sees_data = any(
        hook_of(method, name)
        for name in ("extra_examples", "batch_loss", "adapt_layer", "observe_layer")
    )
    if (
        method.reads_data
        or sees_data
        or method.has_gates
        or method.learns_jointly
        or list(method.parameters())
    ):
        raise MiniclError(
            "Private training works with seqlora, inclora, olora, ella and nlora. Other methods keep examples or "
            "statistics of the private data, or train other weights, outside the privacy accounting."
        )
    if network.precision == "fp16":
        raise MiniclError(
            "In fp16, private data would decide which steps are skipped. Use bf16 or fp32."
        )
    if training.dp_delta * examples >= 1:
        warn(
            f"Task {prepared.name!r}: a delta of {training.dp_delta} protects little. Choose one below 1 / examples."
        )
    assert training.dp_epsilon is not None
    rate = min(1.0, training.batch_size / examples)
    steps = training.epochs * math.ceil(examples / training.batch_size)
    noise = find_noise(training.dp_epsilon, training.dp_delta, rate, steps)
    spent = {"task": prepared.name, "epsilon": epsilon([(noise, rate, steps)], training.dp_delta)}
    return spent | {
        "delta": training.dp_delta,
        "noise_multiplier": noise,
        "sample_rate": rate,
        "steps": steps,
    }


def total_budget(budgets: Sequence[dict[str, Any] | None]) -> dict[str, float] | None:
    """The cost for someone whose data is in every task. None unless all tasks were private."""
    private = [budget for budget in budgets if budget]
    if not private or len(private) < len(budgets):
        return None
    delta = min(budget["delta"] for budget in private)
    history = [
        (budget["noise_multiplier"], budget["sample_rate"], budget["steps"]) for budget in private
    ]
    return {"epsilon": epsilon(history, delta), "delta": delta}


class PrivateTrainer(Trainer):
    def __init__(
        self,
        network: Network,
        prepared: PreparedTask,
        saved: Saved | None = None,
        into: int | None = None,
    ) -> None:
        self.budget = plan_budget(network, prepared)
        super().__init__(network, prepared, saved, into)
        if self.compiles:
            warn("--compile does not work with private training. Going on without --compile.")
            self.compiles = False

    def next_batch(self) -> list[Pair]:
        chosen = self.network.dist.on_main(
            lambda: uniforms(len(self.pairs)) < self.budget["sample_rate"]
        )
        return [self.pairs[index] for index in chosen.nonzero()[0]]

    def clipped_sum(self, batch: Sequence[Pair]) -> Tensor:
        """Over this process's part of the batch."""
        network, total = self.network, torch.zeros_like(self.optimizer.gradient)
        work = network.micro_batches(batch, self.task, all_tokens=True)
        for (_, pairs), is_real in network.padded_for_sync(work, ([], [STAND_IN])):
            self.in_flight = pairs
            found = example_gradients(network, pairs, self.task)
            gradients = torch.cat([found[weight].flatten(1) for weight in self.weights.values()], 1)
            if is_real:
                total += (
                    self.training.dp_clip / gradients.norm(dim=1).clamp(min=self.training.dp_clip)
                ) @ gradients
        return total

    def data_gradient(self, batch: Sequence[Pair]) -> None:
        total = self.within_memory(lambda: self.clipped_sum(batch))
        if self.network.dist.is_main:
            deviation = self.budget["noise_multiplier"] * self.training.dp_clip
            total.add_(gaussians(len(total)).to(total.device), alpha=deviation)
        self.network.dist.all_reduce(total)
        self.optimizer.gradient.copy_(total / (self.budget["sample_rate"] * len(self.pairs)))

    def task_data(self) -> TaskData:
        def refuse(*arguments: Any) -> NoReturn:
            raise MiniclError(
                "In private training, a method may not read the data outside the privacy accounting."
            )

        return TaskData(refuse, refuse, refuse, refuse, refuse)

    def probe(self) -> Sequence[Pair]:
        return [Pair([3, 4, 5], [6, 7, self.network.example_tokenizer.eos_id])]

    def dropout_seed(self, moment: int | str) -> int:
        # With known masks, one more example would shift every other example's mask, and so its gradient.
        return int.from_bytes(os.urandom(7), "big")

    def finish(self) -> dict[str, Any]:
        super().finish()
        return self.budget

    def on_no_change(self, mend: str) -> None:
        # Refusing would strand the run, since a private task cannot start again.
        warn(
            f"Task {self.name!r} changed no weight, perhaps because none of its steps was saved. Its budget of epsilon "
            f"{self.budget['epsilon']:.3g} counts as spent. To spend more on it, give its data again with --into."
        )


def make_trainer(
    network: Network, prepared: PreparedTask, saved: Saved | None = None, into: int | None = None
) -> Trainer:
    return (Trainer if prepared.training.dp_epsilon is None else PrivateTrainer)(
        network, prepared, saved, into
    )
