"""`Adapters`: continual learning on any `nn.Module`, in your own training loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .adapters.lora import LoRA
from .adapters.snapshot import undone_on_error
from .adapters.statistics import Moment, Recorder, TaskData, needs_learner
from .messages import MiniclError
from .methods.base import Method, hook_of
from .methods.lifecycle import TaskLifecycle
from .methods.options import merge_options
from .methods.registry import make_method
from .models.tokens import Sequences
from .settings import AdapterSettings
from .utils.options import as_list


class Adapters(TaskLifecycle):
    """Freeze `model`, and add LoRA branches to the linear layers whose names end in `targets`.

    Example::

        adapters = Adapters(model, "olora", targets=["q_proj", "v_proj"])
        for batches in tasks:
            optimizer = torch.optim.AdamW(adapters.begin_task(batches))
            for batch in batches:
                optimizer.zero_grad()
                (loss_of(batch) + adapters.penalty()).backward()
                with adapters.constrain():
                    optimizer.step()
            adapters.end_task()

    A method with gates also needs `gated` around each forward pass. Its gates read
    `feature_width` numbers per example, which must not change during training.
    `options` are the fields of `AdapterSettings`.
    """

    def __init__(
        self,
        model: nn.Module,
        method: str | Method,
        *,
        feature_width: int | None = None,
        **options: Any,
    ):
        settings = AdapterSettings.of(merge_options(method, options))
        method = make_method(method, settings)
        if method.is_attached:
            raise MiniclError("This method object holds another model's state. Make a new one.")
        if method.has_gates and feature_width is None:
            raise MiniclError(
                "This method has gates: give feature_width, the number of features that they read."
            )
        if not settings.targets and not method.trains_backbone:
            raise MiniclError(
                'Name the linear layers to adapt, such as targets=["q_proj", "v_proj"].'
            )
        targets = [] if method.trains_backbone else as_list(settings.targets)
        lora = LoRA(model, targets, settings.lora_rank, settings.lora_alpha, settings.seed)
        lora.needs_gates = method.has_gates
        lora.dropout = settings.lora_dropout
        method.is_attached = True
        model.requires_grad_(method.trains_backbone)
        super().__init__(model, method, lora, feature_width)
        self._open_batches: tuple[Any, ...] | None = None  # the arguments of `begin_task`

    def begin_task(
        self,
        batches: Iterable[Any] = (),
        forward: Callable[[Any], Any] | None = None,
        features: Callable[[Any], Tensor] | None = None,
        mask: Callable[[Any], Tensor] | None = None,
    ) -> list[nn.Parameter]:
        """Add the weights of a new task, and return the parameters to train.

        Args:
            batches: The task's data. It is read here and again by `end_task`.
            forward: Runs the model on a batch. The default is `model(batch)`.
            features: Maps a batch to [examples, feature_width], for a method with gates.
            mask: Maps a batch to [examples, positions], which is false at padding.
        """
        if self._open_batches is not None:
            raise MiniclError("The last task is still open: call end_task first.")
        if isinstance(batches, Iterator):
            raise MiniclError(
                "The batches are read several times: give a list or a DataLoader, not an iterator."
            )
        if self.method.has_gates and features is None:
            raise MiniclError("This method has gates: give begin_task the function `features`.")
        if hook_of(self.method, "extra_examples") or hook_of(self.method, "batch_loss"):
            needs_learner()
        for name in ("replace_loss", "prompt_embeddings", "parameter_groups"):
            if hook_of(self.method, name):
                raise MiniclError(f"Adapters cannot apply {name} in your loop. Use a Learner.")
        arguments = (batches, forward or self.model, features, mask)
        with undone_on_error(self.snapshot()):
            self.open_task(self._task_data(*arguments))
        self._open_batches = arguments
        self._observed_in_eval = {}  # your loop may train in eval mode, to switch dropout off
        return list(self.trainable().values())

    def end_task(self) -> None:
        """Finish the open task, so that the method can record what later tasks must preserve."""
        if self._open_batches is None:
            raise MiniclError("No task is open: call begin_task first.")
        self.close_task(self._task_data(*self._open_batches))
        self._open_batches = None
        self._observed_in_eval = None

    @contextmanager
    def gated(self, features: Tensor, task: int | None = None) -> Iterator[None]:
        """Use these examples' gates for the forward passes in this block.

        `task` is the examples' task index. While gradients are on, it defaults to the open task.
        """
        if task is None and self._open_batches is not None and torch.is_grad_enabled():
            task = self.lora.task_count - 1
        outer = self.lora.scoped_gates
        self.lora.scoped_gates = self.per_rank(self.gates(features, task))
        try:
            yield
        finally:
            self.lora.scoped_gates = outer

    def gates(
        self, features: Tensor, task: int | None = None, prompts: Sequences | None = None
    ) -> Tensor | None:
        """Return each branch's weight, [examples, branches], or None for a method without gates."""
        if not (self.lora.is_on and self.lora.branch_count):
            return None
        self._follow_mode()
        with torch.autocast(self.device.type, enabled=False):
            features = features.detach().to(self.device, torch.float32)
            from_tokens = hook_of(self.method, "gates_from_tokens")
            if from_tokens and task is None and prompts is not None:
                return from_tokens(prompts, features)
            return self.method.gates(features, task)

    def penalty(self) -> Tensor:
        """Return the method's extra loss. Add it to your loss once per optimiser step."""
        penalty = self.method.penalty(self.lora)
        return torch.zeros((), device=self.device) if penalty is None else penalty

    def constrain(self) -> AbstractContextManager[None]:
        """Return the context in which to call `optimizer.step()`."""
        self.before_step()
        return self.method.constrain()

    def state_dict(self) -> dict[str, Tensor]:
        """Return CPU copies of everything that was learned, ready for `safetensors`."""
        return self._store.save()

    def load_state_dict(self, state: Mapping[str, Tensor], with_memory: bool = True) -> None:
        """Load the result of `state_dict`. If the state is refused, nothing changes.

        With `with_memory=False`, the state has no subspace memories, which only training needs.
        """
        task_count = self._store.task_count_of(state)
        with undone_on_error(self.snapshot(backbone=False)):
            while self.lora.task_count < task_count:
                self.grow()
            self._store.method_state.load_notes(state, self.device)
            self._store.check(state, with_memory)
        self._store.load(state, with_memory)

    def remove(self) -> None:
        """Take the adapters off the model. The model stays frozen."""
        for hook in self.lora.hooks:
            hook.remove()

    def _task_data(
        self, batches: Iterable[Any], forward: Any, features: Any, mask: Any
    ) -> TaskData:
        """Wrap the arguments of `begin_task` as the data that a method's hooks read."""

        def all_features() -> Tensor:
            rows = []
            if features:
                rows = [features(batch).to(self.device, torch.float32) for batch in batches]
            if not rows or rows[0].shape[1:] != (self.feature_width,):
                raise MiniclError(
                    "The method needs batches whose `features` are "
                    f"[examples, {self.feature_width}]."
                )
            return torch.cat(rows)

        def moments(chunks: Mapping[str, int]) -> list[Moment]:
            recorder = Recorder(self.lora, chunks)
            task = self.lora.task_count - 1
            with recorder.recording():
                for batch in batches:
                    recorder.mask = mask(batch).bool() if mask else None
                    with self.gated(features(batch), task) if features else nullcontext():
                        forward(batch)
            return recorder.moments()

        return TaskData(all_features, moments)
