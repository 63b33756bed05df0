"""What a method may ask of a task's training data, and the recording of the projections' inputs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..messages import MiniclError, warn
from ..models.matmul import product
from ..models.packing import Pair
from .lora import LoRA

MOST_EXAMPLES = 32_000


def needs_learner(*arguments: Any) -> NoReturn:
    raise MiniclError(
        "This method needs examples or logits, which Adapters cannot see in your loop. Use a Learner."
    )


@dataclass
class Moment:
    """The statistic of one tensor, shared by the projections that read it."""

    readers: list[str]
    total: Tensor  # [chunks, width / chunks, width / chunks], fp64: the sum of x x^T
    count: Tensor

    @property
    def mean(self) -> Tensor:
        return self.total / self.count


@dataclass
class TaskData:
    """What a method may ask of a task's training data. Each call is one pass over it, with dropout off."""

    features: Callable[[], Tensor]  # [examples, width]: what the gates read
    moments: Callable[[Mapping[str, int]], list[Moment]]  # takes each projection's number of chunks
    loss: Callable[[int], float] | None = (
        None  # on a small sample, as if it belonged to the task of that index
    )
    examples: Callable[[], list[Pair]] = needs_learner
    # Takes a function f. For each trained weight: the mean over examples of f(that example's gradient).
    gradients: Callable[[Callable[[Tensor], Tensor]], dict[Tensor, Tensor]] = needs_learner


class Recorder:
    def __init__(self, lora: LoRA, chunks: Mapping[str, int]) -> None:
        self.lora, self.chunks = lora, chunks
        self.mask: Tensor | None = None  # which positions of the inputs are real
        self.is_counting = True
        self.moment_of: dict[str, Moment] = {}
        self.first_reader = WeakIdKeyDictionary()

    @contextmanager
    def recording(self) -> Iterator[None]:
        layers = self.lora.projections.items()
        hooks = [
            layer.register_forward_pre_hook(partial(self._record, name)) for name, layer in layers
        ]
        try:
            with torch.no_grad():
                yield
        finally:
            for hook in hooks:
                hook.remove()

    def moments(self) -> list[Moment]:
        for name in self.lora.projections:
            if name not in self.moment_of:
                raise MiniclError(
                    f"{name} never ran on the task's data. Give some batches, or do not adapt it."
                )
        return [moment for name, moment in self.moment_of.items() if moment.readers[0] == name]

    def _record(self, name: str, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        x, chunks = inputs[0], self.chunks[name]
        if name not in self.moment_of:
            first, version = self.first_reader.get(x, (None, None))
            if version == x._version:  # the same tensor, not changed in place since
                self.moment_of[name] = self.moment_of[first]
            else:
                size = x.shape[-1] // chunks
                total = x.new_zeros(chunks, size, size, dtype=torch.float64)
                self.moment_of[name] = Moment([], total, total.new_zeros(()))
                self.first_reader[x] = name, x._version
            self.moment_of[name].readers.append(name)
        moment = self.moment_of[name]
        if moment.readers[0] != name or not self.is_counting:
            return
        rows = x.reshape(-1, x.shape[-1]).float()
        if self.mask is not None and len(rows) == self.mask.numel():
            rows = rows[self.mask.flatten().to(x.device)]
        elif self.mask is not None and len(rows) != len(self.mask):  # a pooled input has no padding
            warn(
                f"The mask does not fit the input of {name}, so its statistics include the padding."
            )
        with torch.autocast(x.device.type, enabled=False):
            for total, chunk in zip(
                moment.total, rows.T.contiguous().chunk(chunks)
            ):  # [size, tokens]
                total += product(chunk, chunk)
        moment.count += len(rows)
