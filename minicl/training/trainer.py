"""The training of one task, step by step. Its state can be saved after any step."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from ..adapters.statistics import TaskData
from ..attach import in_mode
from ..data.tokenizing import Pair
from ..engine.network import STAND_IN, Network
from ..generation.generate import generate, mean_score
from ..messages import MiniclError, progress, warn
from ..utils.seeds import derive_seed, shuffled
from .diagnosis import check_before_task, checksum, first_bad_tensor, first_not_finite
from .optimizers import OPTIMIZERS, rate_at
from .prepare import PreparedTask

FIRST_LOSS_SCALE = 1024.0
STEPS_TO_DOUBLE_SCALE = 500
MOST_SKIPS_IN_A_ROW = 12  # by then the first scale has halved to below 1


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
        self, network: Network, lesson: PreparedTask, saved: tuple[dict, dict[str, Tensor]] | None = None
    ) -> None:
        """Begins the task. With `saved`, from `state`, the adapters must already be as they were then."""
        self.network, self.lesson, self.training = network, lesson, lesson.training
        self.adapters, self.name, self.pairs = network.adapters, lesson.name, lesson.train
        self.steps_per_epoch = math.ceil(len(self.pairs) / self.training.batch_size)
        self.total_steps = self.training.epochs * self.steps_per_epoch
        if saved is None:
            self.adapters.grow()
            self.adapters.consult(self.adapters.method.begin_task, self.task_data())
            network.broadcast_state()
        self.task = self.adapters.lora.task_count - 1
        with self.training_mode("check"):
            check_before_task(network, self.name, self.probe())
        self.weights = self.adapters.trainable()
        self.optimizer = OPTIMIZERS[self.training.optimizer](list(self.weights.values()))
        self.at = Position(checksum(self.optimizer.weights), FIRST_LOSS_SCALE if network.precision == "fp16" else 1.0)
        self.best: dict[str, Tensor] = {}
        self.order: tuple[int, list[int]] = (-1, [])
        if saved is not None:
            self.at = Position(**saved[0])
            for name, tensor in self.optimizer.state.items():
                tensor.copy_(saved[1][f"optimizer.{name}"])
            self.best = {name: tensor for name, tensor in saved[1].items() if name.startswith("best.")}

    def state(self) -> tuple[dict, dict[str, Tensor]]:
        return asdict(self.at), self.best | {f"optimizer.{name}": x.cpu() for name, x in self.optimizer.state.items()}

    def steps(self) -> Iterator[dict[str, Any]]:
        """Takes the remaining steps, and yields each one's line of the log."""
        with progress(None, self.name[:30], total=self.total_steps, initial=self.at.step) as bar:
            while self.at.step < self.total_steps:
                record = self.take_step()
                epochs, is_mid_epoch = divmod(self.at.step, self.steps_per_epoch)
                is_due = epochs % self.training.dev_every == 0 or epochs == self.training.epochs
                if self.lesson.dev and is_due and not is_mid_epoch:
                    record["dev"] = self.keep_if_best()
                shown = {key: record.get(key) for key in ("loss", "penalty", "skipped")}
                bar.set_postfix({key: value for key, value in shown.items() if value}, refresh=False)
                bar.update()
                yield record

    def take_step(self) -> dict[str, Any]:
        started, at, gradient = time.perf_counter(), self.at, self.optimizer.gradient
        batch, rate = self.next_batch(), rate_at(at.step, self.total_steps, self.training)
        loss, penalty = self.compute_gradient(batch)
        norm = float(gradient.norm(dtype=torch.float64))
        is_overflow = not math.isfinite(norm) and self.network.precision == "fp16"
        if not math.isfinite((loss or 0) + penalty) or (not math.isfinite(norm) and not is_overflow):
            raise self.not_finite(first_bad_tensor(self.network, lambda: self.compute_gradient(batch)))
        if is_overflow:
            self.skip_step()
        else:
            gradient.mul_(min(1.0, self.training.max_grad_norm / (norm + 1e-6)))
            updates, at.skipped_in_a_row = at.step - at.skipped + 1, 0
            with torch.no_grad(), self.adapters.constrain():
                self.optimizer.update(rate, updates)
            if not math.isfinite(checksum(self.optimizer.weights)):
                raise self.not_finite(f"{first_not_finite(self.weights)}, after the update")
            if self.network.precision == "fp16" and updates % STEPS_TO_DOUBLE_SCALE == 0:
                at.loss_scale *= 2
        at.step += 1
        record = {"task": self.name, "step": at.step, "epoch": math.ceil(at.step / self.steps_per_epoch)}
        record |= {"loss": loss, "penalty": penalty, "lr": rate} | ({"skipped": at.skipped} if at.skipped else {})
        return record | {"seconds": round(time.perf_counter() - started, 4)}

    def next_batch(self) -> list[Pair]:
        epoch, place = divmod(self.at.step, self.steps_per_epoch)
        if self.order[0] != epoch:
            self.order = epoch, shuffled(len(self.pairs), self.network.settings.seed, "order", self.task, epoch)
        size = self.training.batch_size
        return [self.pairs[index] for index in self.order[1][place * size : (place + 1) * size]]

    def compute_gradient(self, batch: Sequence[Pair]) -> tuple[float | None, float]:
        """Leaves the same gradient in every process. Returns the loss and the penalty."""
        self.optimizer.gradient.zero_()
        with self.training_mode(self.at.step):
            loss = self.data_gradient(batch)
            penalty = self.adapters.penalty()
            if penalty.requires_grad:
                penalty.backward()
        return loss, float(penalty.detach())

    def data_gradient(self, batch: Sequence[Pair]) -> float | None:
        network, gradient = self.network, self.optimizer.gradient
        tokens = sum(len(pair.answer) for pair in batch)  # of the whole step, however it is split
        total = gradient.new_zeros(1)
        for (_, pairs), is_real in network.in_step(network.micro_batches(batch, self.task), ([], [STAND_IN])):
            loss = network.token_losses(pairs, self.task).sum() * (is_real / tokens)
            (loss * self.at.loss_scale).backward()
            total += loss.detach()
        network.dist.all_reduce(gradient, total)
        gradient.div_(self.at.loss_scale)
        return float(total)

    def task_data(self) -> TaskData:
        return self.network.task_data(self.pairs)

    def probe(self) -> Sequence[Pair]:
        """Examples for the check before the task."""
        return sorted(self.pairs[:16], key=lambda pair: len(pair.prompt))[:2]

    def dropout_seed(self, moment: int | str) -> int:
        return derive_seed(self.network.settings.seed, "dropout", self.task, moment, self.network.dist.rank)

    @contextmanager
    def training_mode(self, moment: int | str) -> Iterator[None]:
        """Dropout and gradients on. The caller's random state is left as it was."""
        gpus, seed = [self.network.device.index] * (self.network.device.type == "cuda"), self.dropout_seed(moment)
        with (
            torch.random.fork_rng(gpus),
            torch.enable_grad(),
            in_mode(True, self.network.backbone, self.adapters.method),
        ):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
                generator.manual_seed(seed)
            yield

    def skip_step(self) -> None:
        at = self.at
        at.skipped, at.skipped_in_a_row, at.loss_scale = at.skipped + 1, at.skipped_in_a_row + 1, at.loss_scale / 2
        if at.skipped_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise MiniclError(
                f"Task {self.name!r}, step {at.step + 1}: {at.skipped_in_a_row} steps in a row were skipped, because "
                "the gradient overflows fp16. Use --precision bf16 or fp32."
            )

    def not_finite(self, tensor: str) -> MiniclError:
        return MiniclError(
            f"Task {self.name!r}, step {self.at.step + 1}: the first tensor that is not finite is {tensor}. "
            "Nothing of this step was saved. Lower --lr, or use a higher --precision."
        )

    def keep_if_best(self) -> float:
        answers = generate(self.network, [pair.prompt for pair in self.lesson.dev], self.task)
        score = mean_score(self.lesson.metric, self.lesson.dev_examples, answers)
        if self.at.best_score is None or score >= self.at.best_score:
            self.at.best_score = score
            self.best = {f"best.{name}": weight.detach().to("cpu", copy=True) for name, weight in self.weights.items()}
        return score

    def finish(self) -> dict[str, Any] | None:
        """Ends the task. Returns the privacy that it spent, if it was private."""
        for name, weight in self.weights.items():
            weight.grad = None
            if self.best:
                weight.detach().copy_(self.best[f"best.{name}"])
        skips = f"{self.at.skipped} of {self.total_steps} steps were skipped, because the gradient overflowed fp16"
        if checksum(self.optimizer.weights) == self.at.first_checksum:
            cause = f"{skips}. Use a higher --precision" if self.at.skipped else "Check --lr and the data"
            raise MiniclError(f"Task {self.name!r} changed no weight. {cause}.")
        if self.at.skipped:
            warn(f"Task {self.name!r}: {skips}.")
        self.adapters.consult(self.adapters.method.end_task, self.task_data())
        self.network.broadcast_state()
        return None
