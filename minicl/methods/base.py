"""A method is a few hooks. The training loop knows none by name."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from ..adapters.lora import LoRA
from ..adapters.statistics import TaskData
from ..messages import MiniclError


class Method(nn.Module):
    """Its parameters and buffers are saved with the run. Buffers may change shape between tasks."""

    reads_data = True  # outside the gradients, which rules out private training
    trains_backbone = False
    needs_task_id = False
    uses_one_branch = False  # per prompt, so a task cannot be learned further in a new branch
    learns_jointly = False
    is_attached = False

    @property
    def has_gates(self) -> bool:
        return type(self).gates is not Method.gates

    def grow(self, lora: LoRA, feature_width: int | None) -> None:
        """Adds and freezes parameters for a new task. Loading replays it, so it must not read data."""
        lora.add_branch()

    def begin_task(self, lora: LoRA, data: TaskData) -> None:
        """Initialises the new parameters from the task's data."""

    def end_task(self, lora: LoRA, data: TaskData) -> None:
        """Remembers what later tasks must respect."""

    def gates(self, features: Tensor, task: int | None) -> Tensor | None:
        """[examples, width] -> [examples, branches], or None for all ones. `task` is its index, where known."""
        return None

    def penalty(self, lora: LoRA) -> Tensor | None:
        """An extra loss, added once per optimiser step."""
        return None

    @contextmanager
    def constrain(self) -> Iterator[None]:
        """Wraps the optimiser step."""
        yield

    def forget(self, lora: LoRA, task: int) -> None:
        raise MiniclError(
            "This method cannot forget a task, because later tasks were trained on top of it. "
            "Only routed_lora and separate can."
        )
