"""A method is a few hooks. The training loop knows none by name, and calls only those that are overridden."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ..adapters.batch import Batch
from ..adapters.lora import LoRA
from ..adapters.statistics import TaskData
from ..messages import MiniclError
from ..models.packing import Pair, Sequences


class Method(nn.Module):
    """Its parameters, buffers and plain attributes are saved with the run. Buffers may change shape between tasks."""

    reads_data = True  # outside the gradients, which rules out private training
    trains_backbone = False
    needs_task_id = False
    uses_one_branch = False  # per prompt, so more data for a task goes into that task's branch
    learns_jointly = False
    is_attached = False
    transient: tuple[str, ...] = ()  # attributes that need no saving, such as caches
    _wraps = ""  # the attribute with another method, which gets the hooks that this one does not override

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        method = super().__new__(cls)
        vars(method)["_made_with"] = arguments, keywords  # a run records them
        return method

    @property
    def has_gates(self) -> bool:
        return type(self).gates is not Method.gates

    # Around a task

    def grow(self, lora: LoRA, feature_width: int | None) -> None:
        """Adds and freezes parameters for a new task. Loading replays it, so it must not read data."""
        lora.add_branch()

    def begin_task(self, lora: LoRA, data: TaskData) -> None:
        """Initialises the new parameters from the task's data."""

    def extra_examples(self) -> Sequence[Pair]:
        """Examples to shuffle in among the task's own."""
        return []

    def end_task(self, lora: LoRA, data: TaskData) -> None:
        """Remembers what later tasks must respect."""

    def extend_task(self, lora: LoRA, data: TaskData, task: int) -> None:
        """With `uses_one_branch`, this stands for the hooks above when an old task gets more data."""

    def forget(self, lora: LoRA, task: int) -> None:
        raise MiniclError(
            "This method cannot forget a task, because later tasks were trained on top of it. "
            "Only routed_lora and separate can."
        )

    # In a forward pass. Activation checkpointing runs these twice, so they must change nothing.

    def gates(self, features: Tensor, task: int | None) -> Tensor | None:
        """[examples, width] -> [examples, branches], or None for all ones. `task` is its index, where known."""
        return None

    def gates_from_tokens(self, prompts: Sequences, features: Tensor) -> Tensor | None:
        """Stands for `gates` at test time where no task is named, for a method that needs the prompts' token ids."""
        return None

    def adapt_layer(self, name: str, x: Tensor, y: Tensor) -> Tensor:
        """The new output of the projection `name`. x: [tokens, in]; y: [tokens, out], with any branches added."""
        return y

    def observe_layer(self, name: str, x: Tensor, y: Tensor) -> Tensor:
        """Sums something over these tokens. `before_step` gets the sum over the whole step."""
        return y.new_zeros(())

    # In a step

    def batch_loss(self, lora: LoRA, batch: Batch) -> Tensor | None:
        """An extra loss, summed over the batch's answer tokens. The trainer divides by their number in the step."""
        return None

    def penalty(self, lora: LoRA) -> Tensor | None:
        """An extra loss, added once per optimiser step."""
        return None

    def before_step(self, lora: LoRA, observed: Mapping[str, Tensor]) -> None:
        """May change each weight's `grad`. It is that of the whole step, and not yet clipped."""

    @contextmanager
    def constrain(self) -> Iterator[None]:
        """Wraps the optimiser step."""
        yield


def hook_of(method: Method, name: str) -> Any:
    """The bound hook, or None if the method leaves it as it is here."""
    if getattr(type(method), name) is not getattr(Method, name):
        return getattr(method, name)
    return hook_of(getattr(method, method._wraps), name) if method._wraps else None
