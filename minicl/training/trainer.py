"""The training of one task, step by step. Its state can be saved after any step."""

import math
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..adapters.batch import Batch
from ..adapters.statistics import TaskData
from ..attach import in_mode
from ..engine.network import STAND_IN, Network
from ..generation.generate import generate
from ..messages import MiniclError, log, progress, warn
from ..methods.base import hook_of
from ..models.compiling import compiled_passes
from ..models.kernels import token_losses
from ..models.packing import Pair
from ..utils.seeds import derive_seed, seeded, shuffled
from .diagnosis import check_before_task, checksum, first_bad_tensor, first_not_finite
from .optimizers import OPTIMIZERS, rate_at
from .passes import states_with, task_data
from .prepare import PreparedTask

FIRST_LOSS_SCALE = 1024.0
STEPS_TO_DOUBLE_SCALE = 500
MOST_SKIPS_IN_A_ROW = 12  # by then the first scale has halved to below 1
LARGEST_WEIGHT = 1e8
Saved = tuple[
    dict, dict[str, Tensor]
]  # a `Position`, and the optimiser's and best weights' tensors


@dataclass
class Position:
    """With the optimiser's tensors, all that resuming needs: data order and dropout follow from the step."""

    first_checksum: float
    loss_scale: float
    step: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    best_score: float | None = None


class Trainer:
    def __init__(
        self,
        network: Network,
        prepared: PreparedTask,
        saved: Saved | None = None,
        into: int | None = None,
    ) -> None:
        """Begins the task, or goes on in the branch `into`. With `saved`, the adapters must be as they were then."""
        self.network, self.prepared, self.training = network, prepared, prepared.training
        self.adapters, self.name = network.adapters, prepared.name
        self.task = self.adapters.lora.task_count - (saved is not None) if into is None else into
        if saved is None:
            self.adapters.open_task(self.task_data(), into)
            network.broadcast_state()
        self.adapters.lora.reopened = into
        self.pairs = list(prepared.train)
        if extra_examples := hook_of(self.adapters.method, "extra_examples"):
            with self.adapters.seeded("extra_examples"):
                self.pairs += [
                    Pair(array("i", prompt), array("i", answer))
                    for prompt, answer in extra_examples()
                ]
        self.steps_per_epoch = math.ceil(len(self.pairs) / self.training.batch_size)
        self.total_steps = self.training.epochs * self.steps_per_epoch
        with self.training_mode("check"):
            check_before_task(network, self.name, self.probe(), self.task, self.summed_loss)
        self.weights = self.adapters.trainable()
        self.optimizer = OPTIMIZERS[self.training.optimizer](list(self.weights.values()))
        self.at = Position(
            checksum(self.optimizer.weights),
            FIRST_LOSS_SCALE if network.precision == "fp16" else 1.0,
        )
        self.best: dict[str, Tensor] = {}
        self.compiles = network.compiles
        self.in_flight: Sequence[Pair] = []  # the latest micro-batch
        self.order: tuple[int, list[int]] = (-1, [])  # an epoch, and its order of examples
        if saved is not None:
            position, tensors = saved
            self.at = Position(**position)
            for name, tensor in self.optimizer.state.items():
                tensor.copy_(tensors[f"optimizer.{name}"])
            self.best = {
                name: tensor for name, tensor in tensors.items() if name.startswith("best.")
            }

    def require_finite_weights(self) -> None:
        """Before weights are kept. Between steps, the next loss tells, and asking would wait for the GPU."""
        if not math.isfinite(checksum(self.optimizer.weights)):
            raise self.not_finite(
                f"{first_not_finite(self.weights)}, after the update", self.at.step
            )

    def state(self) -> Saved:
        self.require_finite_weights()
        return asdict(self.at), self.best | {
            f"optimizer.{name}": x.cpu() for name, x in self.optimizer.state.items()
        }

    def steps(self) -> Iterator[dict[str, Any]]:
        """Takes the remaining steps, and yields each one's line of the log."""
        first = self.at.step
        with progress(None, self.name[:30], total=self.total_steps, initial=first) as bar:
            while self.at.step < self.total_steps:
                record = self.take_step()
                if self.compiles and self.at.step == first + 1:
                    log.info(f"The first step took {record['seconds']:.0f} s, with any compiling.")
                epochs, is_mid_epoch = divmod(self.at.step, self.steps_per_epoch)
                is_due = epochs % self.training.dev_every == 0 or epochs == self.training.epochs
                if self.prepared.dev and is_due and not is_mid_epoch:
                    record["dev"] = self.keep_if_best()
                shown = {key: record.get(key) for key in ("loss", "penalty", "skipped")}
                bar.set_postfix(
                    {key: value for key, value in shown.items() if value}, refresh=False
                )
                bar.update()
                yield record

    def take_step(self) -> dict[str, Any]:
        started, at = time.perf_counter(), self.at
        batch = self.next_batch()
        rate = rate_at(at.step, self.total_steps, self.training)
        loss, penalty, norm = self.compute_gradient(batch)

        # fp16 gradients overflow now and then, and such a step is skipped. Anything else that is not finite is a fault.
        is_overflow = not math.isfinite(norm) and self.network.precision == "fp16"
        if not math.isfinite((loss or 0) + penalty) or (
            not math.isfinite(norm) and not is_overflow
        ):
            self.compiles = False  # compiled layers cannot be watched
            raise self.not_finite(
                first_bad_tensor(self.network, lambda: self.compute_gradient(batch)), at.step + 1
            )
        if is_overflow:
            self.skip_step()
        else:
            self.update(rate, norm)

        at.step += 1
        record = {
            "task": self.name,
            "step": at.step,
            "epoch": math.ceil(at.step / self.steps_per_epoch),
        }
        record |= {"loss": loss, "penalty": penalty, "lr": rate}
        if at.skipped:
            record["skipped"] = at.skipped
        return record | {"seconds": round(time.perf_counter() - started, 4)}

    def update(self, rate: float, norm: float) -> None:
        at, gradient, method = self.at, self.optimizer.gradient, self.adapters.method
        updates = at.step - at.skipped + 1
        with self.adapters.seeded("update", at.step), torch.no_grad():
            if hook_of(method, "before_step"):
                self.adapters.before_step()
                self.optimizer.adopt_gradients()
                norm = float(gradient.norm(dtype=torch.float64))
            gradient.mul_(min(1.0, self.training.max_grad_norm / (norm + 1e-6)))
            with method.constrain():
                self.optimizer.update(rate, updates)
        at.skipped_in_a_row = 0
        if self.network.precision == "fp16" and updates % STEPS_TO_DOUBLE_SCALE == 0:
            at.loss_scale *= 2

    def next_batch(self) -> list[Pair]:
        epoch, place = divmod(self.at.step, self.steps_per_epoch)
        if self.order[0] != epoch:
            self.order = (
                epoch,
                shuffled(len(self.pairs), self.network.settings.seed, "order", self.task, epoch),
            )
        size = self.training.batch_size
        return [self.pairs[index] for index in self.order[1][place * size : (place + 1) * size]]

    def compute_gradient(self, batch: Sequence[Pair]) -> tuple[float | None, float, float]:
        """Leaves the same gradient in every process. Returns the loss, the penalty and the gradient's length."""
        gradient = self.optimizer.gradient
        loss, penalty = self.data_gradient(batch), gradient.new_zeros(())
        if hook_of(self.adapters.method, "penalty"):
            # Every process adds the same penalty, after the sum over processes.
            with self.training_mode(self.at.step), self.adapters.seeded("penalty", self.at.step):
                penalty = self.adapters.penalty()
                if penalty.requires_grad:
                    penalty.backward()
        figures = [penalty if loss is None else loss, penalty, gradient.norm(dtype=torch.float64)]
        read = torch.stack(
            [x.detach().to(figures[2]).reshape(()) for x in figures]
        ).tolist()  # the one wait for a GPU
        return None if loss is None else read[0], read[1], read[2]

    def data_gradient(self, batch: Sequence[Pair]) -> Tensor | None:
        total = self.within_memory(lambda: self.own_gradient(batch))
        self.network.dist.all_reduce(
            self.optimizer.gradient, total, *self.adapters.observed.values()
        )
        self.optimizer.gradient.div_(self.at.loss_scale)
        return total

    def own_gradient(self, batch: Sequence[Pair]) -> Tensor:
        """Of this process's part of the batch. Returns its part of the loss."""
        network, total = self.network, self.optimizer.gradient.new_zeros(1)
        tokens = sum(len(pair.answer) for pair in batch)  # of the whole step, however it is split
        work = network.micro_batches(batch, self.task, self.sees_all_tokens)
        for (_, pairs), is_real in network.padded_for_sync(work, ([], [STAND_IN])):
            self.adapters.is_observing, self.in_flight = is_real, pairs
            with self.adapters.lora.unchanging(), compiled_passes(network.backbone, self.compiles):
                loss = self.summed_loss(pairs) * (is_real / tokens)
                (loss * self.at.loss_scale).backward()
            total += loss.detach()
        return total

    def within_memory(self, work: Callable[[], Tensor]) -> Tensor:
        """Repeats the passes in smaller micro-batches until they fit. They send nothing, so the others just wait."""
        network = self.network
        while True:
            self.optimizer.gradient.zero_()
            self.adapters.observed = {}
            try:
                with self.training_mode(self.at.step):
                    return work()
            except torch.OutOfMemoryError:
                if (
                    network.is_sharded or len(self.in_flight) < 2
                ):  # sharded passes do send, and cannot start again
                    raise
            tokens = len(self.in_flight) * max(
                len(pair.prompt) + len(pair.answer) for pair in self.in_flight
            )
            network.token_budget = max(1, min(network.token_budget, tokens) // 2)
            warn(f"Out of memory. Repeating the step with --token-budget {network.token_budget}.")

    def summed_loss(self, pairs: Sequence[Pair]) -> Tensor:
        """Over the answers' tokens, with the method's own loss."""
        network = self.network
        states = network.states(pairs, self.task, self.sees_all_tokens)  # [answer tokens, width]
        head, labels = network.backbone.head, network.labels(pairs)
        loss = token_losses(states, head, labels).sum()
        if batch_loss := hook_of(self.adapters.method, "batch_loss"):
            batch = Batch(
                pairs, labels, states, head, partial(states_with, network, pairs, self.task)
            )
            extra = batch_loss(self.adapters.lora, batch)
            loss = loss if extra is None else loss + extra
        return loss

    @property
    def sees_all_tokens(self) -> bool:
        """Tokens cannot be shared between examples if each is to be observed, or to have a dropout mask of its own."""
        return bool(
            hook_of(self.adapters.method, "observe_layer")
            or self.prepared.tokenizer.settings.lora_dropout
        )

    def task_data(self) -> TaskData:
        return task_data(self.network, self.prepared.train, self.task)

    def probe(self) -> Sequence[Pair]:
        """Examples for the check before the task."""
        return sorted(self.pairs[:16], key=lambda pair: len(pair.prompt))[:2]

    def dropout_seed(self, moment: int | str) -> int:
        return derive_seed(
            self.network.settings.seed, "dropout", self.task, moment, self.network.dist.rank
        )

    @contextmanager
    def training_mode(self, moment: int | str) -> Iterator[None]:
        """Dropout and gradients on. The caller's random state is left as it was."""
        backbone, dropout = self.network.backbone, self.prepared.tokenizer.settings.dropout
        backbone.dropout = self.network.own_dropout if dropout is None else dropout
        self.adapters.lora.dropout = self.prepared.tokenizer.settings.lora_dropout
        with (
            seeded(self.dropout_seed(moment), self.network.device),
            torch.enable_grad(),
            in_mode(True, self.network.backbone, self.adapters.method),
        ):
            yield

    def skip_step(self) -> None:
        at = self.at
        at.skipped, at.skipped_in_a_row, at.loss_scale = (
            at.skipped + 1,
            at.skipped_in_a_row + 1,
            at.loss_scale / 2,
        )
        if at.skipped_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise MiniclError(
                f"Task {self.name!r}, step {at.step + 1}: {at.skipped_in_a_row} steps in a row were skipped, because "
                "the gradient overflows fp16. Use --precision bf16 or fp32."
            )

    def not_finite(self, tensor: str, step: int) -> MiniclError:
        return MiniclError(
            f"Task {self.name!r}, step {step}: the first tensor that is not finite is {tensor}. "
            "Nothing of this step was saved. Lower --lr, or use a higher --precision."
        )

    def keep_if_best(self) -> float:
        prepared = self.prepared
        answers = generate(self.network, prepared.dev, self.task, tokenizer=prepared.tokenizer)
        score = prepared.dev_score(answers)
        if self.at.best_score is None or score >= self.at.best_score:
            self.at.best_score = score
            self.best = {
                f"best.{name}": weight.detach().to("cpu", copy=True)
                for name, weight in self.weights.items()
            }
        return score

    def finish(self) -> dict[str, Any] | None:
        """Ends the task. Returns the privacy that it spent, if it was private."""
        self.require_finite_weights()
        for name, weight in self.weights.items():
            weight.grad = None
            if self.best:
                weight.detach().copy_(self.best[f"best.{name}"])
        skips = f"{self.at.skipped} of {self.total_steps} steps were skipped, because the gradient overflowed fp16"
        if checksum(self.optimizer.weights) == self.at.first_checksum:
            self.on_no_change(
                f"{skips}. Use a higher --precision"
                if self.at.skipped
                else "Check --lr and the data"
            )
        largest = max(float(weight.abs().max()) for weight in self.optimizer.weights)
        if largest > LARGEST_WEIGHT or not all(
            map(math.isfinite, self.network.nll(self.probe(), self.task))
        ):
            raise MiniclError(
                f"Task {self.name!r} has diverged: its weights reach {largest:.3g}. It was not learned. Lower --lr."
            )
        if self.at.skipped:
            warn(f"Task {self.name!r}: {skips}.")
        self.adapters.close_task(self.task_data())
        self.network.broadcast_state()
        return None

    def on_no_change(self, mend: str) -> None:
        raise MiniclError(f"Task {self.name!r} changed no weight. {mend}.")
