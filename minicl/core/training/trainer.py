"""The training loop for one task. Its state can be saved after any step."""

import math
import time
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from ...general.examples import General
from ...inference.documents import document_answers
from ...preparing import PreparedTask
from ..adapters.batch import Batch
from ..adapters.statistics import TaskData
from ..attach import in_mode
from ..generation.choices import best_choices
from ..generation.generate import generate
from ..messages import MiniclError, progress, warn
from ..methods.base import hook_of
from ..models.compiling import compiled_passes
from ..models.fast_paths import COMPILE
from ..models.tokens import Pair
from ..network import STAND_IN, Network
from ..utils.seeds import derive_seed, seeded, shuffled
from .diagnosis import check_before_task, checksum, first_bad_tensor, first_not_finite
from .handle import Model
from .optimizers import OPTIMIZERS, rate_at
from .passes import task_data
from .tuned import TunedPasses

FIRST_LOSS_SCALE = 1024.0
STEPS_TO_DOUBLE_SCALE = 500
MAX_SKIPS_IN_A_ROW = 12  # by then the initial loss scale has been halved to below 1
MAX_WEIGHT = 1e8  # a larger weight means that training has diverged

# A `Position` as a dict, and the tensors of the optimiser and of the best weights so far.
TrainerState = tuple[dict, dict[str, Tensor]]


@dataclass
class Position:
    """Progress through a task. Data order and dropout masks are derived from the step."""

    first_checksum: float
    loss_scale: float
    step: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    best_score: float | None = None


class Trainer:
    """Trains one task: iterate over `steps()`, then call `finish()`.

    `into` is the index of an existing branch to train further, instead of a new one. `saved`
    resumes from an earlier `state()`; the adapters must already be restored to that step.
    `general` has the examples for `--base-kl`.
    """

    def __init__(
        self,
        network: Network,
        prepared: PreparedTask,
        saved: TrainerState | None = None,
        into: int | None = None,
        general: General | None = None,
    ) -> None:
        self.network = network
        self.adapters = network.adapters
        self.prepared = prepared
        self.training = prepared.training
        self.name = prepared.name
        network.tuning.release()

        if into is not None:
            self.task = into
        elif saved is not None:
            self.task = self.adapters.lora.task_count - 1  # its branch was added before saving
        else:
            self.task = self.adapters.lora.task_count
        self.model = self.adapters.lora.lent_model = Model(network, prepared.tokenizer, self.task)
        self.general = general if self.training.base_kl else None
        if general and (weight := self.training.base_kl):
            self.divergence = general.divergence(self.model, network.base_head(), weight)
        if saved is None:
            self.adapters.open_task(self.task_data(), into)
            network.broadcast_state()
        self.adapters.lora.reopened = into

        self.pairs = prepared.train + prepared.rehearsed
        if extra_examples := hook_of(self.adapters.method, "extra_examples"):
            with self.adapters.seeded("extra_examples"):
                for prompt, answer in extra_examples():
                    self.pairs.append(Pair(array("i", prompt), array("i", answer)))
        self.steps_per_epoch = math.ceil(len(self.pairs) / self.training.batch_size)
        self.total_steps = self.training.epochs * self.steps_per_epoch

        with self.training_mode("check"):
            check_before_task(network, self.name, self.probe_batch(), self.task, self.summed_loss)

        self.weights = self.adapters.trainable()
        self.optimizer = OPTIMIZERS[self.training.optimizer](list(self.weights.values()))
        self.optimizer.decays = [self.training.weight_decay] * len(self.weights)
        if groups := hook_of(self.adapters.method, "parameter_groups"):
            self.optimizer.set_groups(groups(self.adapters.lora), self.training.lr)
        loss_scale = FIRST_LOSS_SCALE if network.precision == "fp16" else 1.0
        self.at = Position(checksum(self.optimizer.weights), loss_scale)
        self.best: dict[str, Tensor] = {}  # the weights with the best dev score
        self.in_flight: Sequence[Pair] = []  # the latest micro-batch
        self.order: list[int] = []  # the shuffled example indices of epoch `order_epoch`
        self.order_epoch = -1
        if saved is not None:
            self.load_state(saved)
        weights = list(self.weights.values())
        self.tuned = TunedPasses(network, self.task, weights, self.pairs, self.needs_all_tokens)
        if self.at.step < self.total_steps and not self.training.is_private:
            self.tuned.begin_step(self.total_steps - self.at.step)
            with self.training_mode("compile"):
                self.tuned.prepare_compiler(self.training.epochs)

    def state(self) -> TrainerState:
        """Return what is needed to resume, apart from the adapters' weights."""
        self.require_finite_weights()
        tensors = dict(self.best)
        for name, tensor in self.optimizer.state.items():
            tensors[f"optimizer.{name}"] = tensor.cpu()
        return asdict(self.at), tensors

    def load_state(self, saved: TrainerState) -> None:
        position, tensors = saved
        self.at = Position(**position)
        for name, tensor in self.optimizer.state.items():
            tensor.copy_(tensors[f"optimizer.{name}"])
        self.best = {name: tensor for name, tensor in tensors.items() if name.startswith("best.")}

    def steps(self) -> Iterator[dict[str, Any]]:
        """Take the remaining steps, and yield a log record for each."""
        first = self.at.step
        with progress(None, self.name[:30], total=self.total_steps, initial=first) as bar:
            while self.at.step < self.total_steps:
                record = self.take_step()
                epochs, is_mid_epoch = divmod(self.at.step, self.steps_per_epoch)
                is_due = epochs % self.training.dev_every == 0 or epochs == self.training.epochs
                if self.prepared.dev and is_due and not is_mid_epoch:
                    record["dev"] = self.keep_if_best()

                keys = [key for key in ("loss", "penalty", "skipped") if record.get(key)]
                bar.set_postfix({key: record[key] for key in keys}, refresh=False)
                bar.update()
                yield record

    def take_step(self) -> dict[str, Any]:
        started = time.perf_counter()
        at = self.at
        batch = self.next_batch()
        rate = rate_at(at.step, self.total_steps, self.training)
        loss, penalty, norm = self.compute_gradient(batch)

        is_loss_finite = math.isfinite((loss or 0) + penalty)
        if is_loss_finite and math.isfinite(norm):
            self.update(rate, norm)
        elif is_loss_finite and self.network.precision == "fp16":
            self.skip_step()  # scaled fp16 gradients are expected to overflow now and then
        else:
            tensor = first_bad_tensor(self.network, lambda: self.compute_gradient(batch))
            raise self.not_finite_error(tensor, at.step + 1)

        at.step += 1
        record = {
            "task": self.name,
            "step": at.step,
            "epoch": math.ceil(at.step / self.steps_per_epoch),
            "loss": loss,
            "penalty": penalty,
            "lr": rate,
        }
        if at.skipped:
            record["skipped"] = at.skipped
        record["seconds"] = round(time.perf_counter() - started, 4)
        return record

    def next_batch(self) -> list[Pair]:
        epoch, step_in_epoch = divmod(self.at.step, self.steps_per_epoch)
        if self.order_epoch != epoch:
            seed = self.network.settings.seed
            self.order = shuffled(len(self.pairs), seed, "order", self.task, epoch)
            self.order_epoch = epoch
        size = self.training.batch_size
        start = step_in_epoch * size
        return [self.pairs[index] for index in self.order[start : start + size]]

    def compute_gradient(self, batch: Sequence[Pair]) -> tuple[float | None, float, float]:
        """Fill `optimizer.gradient` on every process. Return the loss, penalty and gradient norm.

        The loss is None in private training, where it must not be revealed.
        """
        gradient = self.optimizer.gradient
        self.model.loss_scale = self.at.loss_scale
        loss = self.data_gradient(batch)
        penalty = gradient.new_zeros(())
        if hook_of(self.adapters.method, "penalty"):
            # Every process adds the same penalty, so this comes after the all-reduce.
            with self.training_mode(self.at.step), self.adapters.seeded("penalty", self.at.step):
                penalty = self.adapters.penalty()
                if penalty.requires_grad:
                    penalty.backward()
        if self.general:
            seed = self.network.settings.seed
            examples = self.general.batch(self.at.step, self.training.batch_size, seed, self.task)
            penalty = penalty.detach().to(gradient) + self.model.backward(examples, self.divergence)
        norm = self.optimizer.norm()

        if loss is None:
            penalty_value, norm_value = to_floats(penalty, norm)
            return None, penalty_value, norm_value
        loss_value, penalty_value, norm_value = to_floats(loss, penalty, norm)
        return loss_value, penalty_value, norm_value

    def data_gradient(self, batch: Sequence[Pair]) -> Tensor | None:
        """Compute the gradient of the loss on the batch, across all processes. Return the loss."""
        gradient = self.optimizer.gradient
        loss = self.retry_on_oom(lambda: self.local_gradient(batch))
        self.network.dist.all_reduce(gradient, loss, *self.adapters.observed.values())
        gradient.div_(self.at.loss_scale)
        return loss

    def local_gradient(self, batch: Sequence[Pair]) -> Tensor:
        """Accumulate gradients over this process's micro-batches. Return its share of the loss."""
        network = self.network
        total = self.optimizer.gradient.new_zeros(1)
        tokens = sum(len(pair.answer) for pair in batch)  # of the full batch, however it is split
        micro_batches = network.micro_batches(batch, self.task, self.needs_all_tokens)
        padded = network.padded_for_sync(micro_batches, ([], [STAND_IN]))
        tuned, loss_scale = self.tuned, self.at.loss_scale
        tuned.begin_step(self.total_steps - self.at.step)
        for index, ((_, pairs), is_real) in enumerate(padded):
            self.adapters.is_observing = is_real
            self.in_flight = pairs
            # On a GPU, a pass's masks must not depend on whether the one before was a graph.
            seed = derive_seed(self.dropout_seed(self.at.step), index)
            with nullcontext() if network.device.type == "cpu" else seeded(seed, network.device):
                if is_real and tuned.is_fixed(pairs):
                    loss = tuned.fixed_pass(pairs, loss_scale / tokens, self.optimizer.gradient)
                    total += loss / loss_scale
                else:
                    total += self.plain_pass(pairs, is_real / tokens)  # padding has weight 0
        return total

    def plain_pass(self, pairs: Sequence[Pair], weight: float) -> Tensor:
        """Return `weight` times the summed loss, and add its gradient to the step's."""
        backbone = self.network.backbone
        with self.adapters.lora.unchanging(), compiled_passes(backbone, self.tuned.compiles):
            loss = self.summed_loss(pairs) * weight
            (loss * self.at.loss_scale).backward()
        return loss.detach()

    def summed_loss(self, pairs: Sequence[Pair]) -> Tensor:
        """Return the cross-entropy summed over answer tokens, as the method's hooks change it."""
        network, lora, method = self.network, self.adapters.lora, self.adapters.method
        states = network.states(pairs, self.task, self.needs_all_tokens)  # [answer tokens, width]

        def states_with(weights: Mapping[Tensor, Tensor]) -> Tensor:
            with self.model.using(weights):
                return self.model.states(pairs)

        def from_hook(name: str) -> Tensor | None:
            hook = hook_of(method, name)
            loss = hook(lora, batch) if hook else None
            if loss is not None and loss.numel() != 1:
                raise MiniclError(f"{name} must return a sum, not the shape {list(loss.shape)}.")
            return loss

        batch = Batch(pairs, network.labels(pairs), states, network.backbone.head, states_with)
        self.model.is_in_pass = True
        try:
            own, extra = from_hook("replace_loss"), from_hook("batch_loss")
        finally:
            self.model.is_in_pass = False
        loss = batch.token_losses.sum() if own is None else own
        return loss if extra is None else loss + extra

    def update(self, rate: float, norm: float) -> None:
        """Clip the gradient, whose norm is `norm`, and take an optimiser step."""
        at = self.at
        gradient = self.optimizer.gradient
        method = self.adapters.method
        updates = at.step - at.skipped + 1
        with self.adapters.seeded("update", at.step), torch.no_grad():
            if hook_of(method, "before_step"):
                self.adapters.before_step()
                self.optimizer.adopt_gradients()
                new_norm = self.optimizer.norm()
                if self.network.precision == "fp16" and not bool(new_norm.isfinite()):
                    return self.skip_step()  # a gradient that the hook took has overflowed
                gradient.mul_((self.training.max_grad_norm / (new_norm + 1e-6)).clamp(max=1))
            else:
                gradient.mul_(min(1.0, self.training.max_grad_norm / (norm + 1e-6)))
            with method.constrain():
                self.optimizer.update(rate, updates)
        at.skipped_in_a_row = 0
        if self.network.precision == "fp16" and updates % STEPS_TO_DOUBLE_SCALE == 0:
            at.loss_scale *= 2

    def skip_step(self) -> None:
        at = self.at
        at.skipped += 1
        at.skipped_in_a_row += 1
        at.loss_scale /= 2
        if at.skipped_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise MiniclError(
                f"Task {self.name!r}, step {at.step + 1}: {at.skipped_in_a_row} steps in a row "
                "were skipped, because the gradient overflows fp16. Use --precision bf16 or fp32."
            )

    def keep_if_best(self) -> float:
        """Return the dev score, and copy the weights if it is the best so far."""
        network, prepared, tokenizer = self.network, self.prepared, self.prepared.tokenizer
        examples = [example for _, example in prepared.dev_examples]
        if all(example.choices for example in examples):
            answers = [text for text, _ in best_choices(network, tokenizer, examples, self.task)]
        elif examples[0].is_document:
            answers = document_answers(network, tokenizer, examples, self.task)
        else:
            answers = generate(network, prepared.dev, self.task, tokenizer=tokenizer)
        score = prepared.dev_score(answers)
        if self.at.best_score is None or score >= self.at.best_score:
            self.at.best_score = score
            self.best = {
                f"best.{name}": weight.detach().to("cpu", copy=True)
                for name, weight in self.weights.items()
            }
        return score

    def finish(self) -> dict[str, Any] | None:
        """Restore the best weights and end the task. Return the privacy budget spent, if any."""
        self.network.tuning.release()
        self.require_finite_weights()
        for name, weight in self.weights.items():
            weight.grad = None
            if self.best:
                weight.detach().copy_(self.best[f"best.{name}"])

        skips = (
            f"{self.at.skipped} of {self.total_steps} steps were skipped, "
            "because the gradient overflowed fp16"
        )
        if checksum(self.optimizer.weights) == self.at.first_checksum:
            if self.at.skipped:
                self.on_no_change(f"{skips}. Use a higher --precision")
            else:
                self.on_no_change("Check --lr and the data")
        self.require_no_divergence()
        if self.at.skipped:
            warn(f"Task {self.name!r}: {skips}.")

        self.model.loss_scale = 1.0  # as in a run that resumes after its last step
        self.adapters.close_task(self.task_data())
        self.network.broadcast_state()
        return None

    def retry_on_oom(self, compute: Callable[[], Tensor]) -> Tensor:
        """Run `compute` in training mode, halving the token budget until it fits in memory.

        Unsharded passes do not communicate, so one process can retry while the others wait.
        """
        network, is_first = self.network, True
        while True:
            self.optimizer.gradient.zero_()
            self.adapters.observed = {}
            try:
                with self.training_mode(self.at.step):
                    return compute()
            except torch.OutOfMemoryError:
                may_fit_now = network.tuning.make_room() and is_first
                # Sharded passes run in lockstep, and a single example cannot be split.
                if network.is_sharded or not (len(self.in_flight) > 1 or may_fit_now):
                    raise
            except Exception as error:
                if not self.tuned.compiles:
                    raise
                network.tuning.fast.give_up(COMPILE, error)  # any other cause will raise again
                continue
            is_first = False
            if may_fit_now:
                continue
            longest = max(len(pair.prompt) + len(pair.answer) for pair in self.in_flight)
            tokens = len(self.in_flight) * longest
            network.token_budget = max(1, min(network.token_budget, tokens) // 2)
            warn(f"Out of memory. Repeating the step with --token-budget {network.token_budget}.")

    @contextmanager
    def training_mode(self, step: int | str) -> Iterator[None]:
        """Enable gradients and dropout, seeded by `step`. The caller's random state is kept."""
        backbone = self.network.backbone
        settings = self.training
        if settings.dropout is None:
            backbone.dropout = self.network.own_dropout
        else:
            backbone.dropout = settings.dropout
        self.adapters.lora.dropout = settings.lora_dropout
        with (
            seeded(self.dropout_seed(step), self.network.device),
            torch.enable_grad(),
            in_mode(True, backbone, self.adapters.method),
        ):
            yield

    def dropout_seed(self, step: int | str) -> int:
        network = self.network
        return derive_seed(network.settings.seed, "dropout", self.task, step, network.dist.rank)

    @property
    def needs_all_tokens(self) -> bool:
        """Whether a prefix that examples share must still be computed once for each of them.

        It must if the method observes every token, or if each needs its own LoRA dropout mask.
        """
        observes = hook_of(self.adapters.method, "observe_layer")
        return bool(observes or self.training.lora_dropout)

    def task_data(self) -> TaskData:
        return task_data(self.network, self.prepared.train, self.task)

    def probe_batch(self) -> Sequence[Pair]:
        """Return two short examples, for the checks before and after training."""
        return sorted(self.pairs[:16], key=lambda pair: len(pair.prompt))[:2]

    def require_finite_weights(self) -> None:
        """Check the weights before they are saved or kept.

        This waits for the GPU, so it is not done at every step: the next loss shows the same fault.
        """
        if not math.isfinite(checksum(self.optimizer.weights)):
            tensor = f"{first_not_finite(self.weights)}, after the update"
            raise self.not_finite_error(tensor, self.at.step)

    def require_no_divergence(self) -> None:
        largest = max(float(weight.abs().max()) for weight in self.optimizer.weights)
        if largest <= MAX_WEIGHT:
            losses = self.network.nll(self.probe_batch(), self.task)
            if all(map(math.isfinite, losses)):
                return
        raise MiniclError(
            f"Task {self.name!r} has diverged: its weights reach {largest:.3g}. "
            "It was not learned. Lower --lr."
        )

    def not_finite_error(self, tensor: str, step: int) -> MiniclError:
        return MiniclError(
            f"Task {self.name!r}, step {step}: the first tensor that is not finite is {tensor}. "
            "Nothing of this step was saved. Lower --lr, or use a higher --precision."
        )

    def on_no_change(self, advice: str) -> None:
        raise MiniclError(f"Task {self.name!r} changed no weight. {advice}.")


def to_floats(*scalars: Tensor) -> list[float]:
    """Read one-element tensors with a single GPU sync, via the last one's dtype and device."""
    last = scalars[-1]
    return torch.stack([scalar.detach().to(last).reshape(()) for scalar in scalars]).tolist()
