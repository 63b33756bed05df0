"""The life cycle of a task: when each of a method's hooks is called, and with which seed."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..adapters.lora import LoRA, is_in_backward
from ..adapters.saving import StateStore
from ..adapters.snapshot import Snapshot, restore_attributes
from ..adapters.statistics import TaskData
from ..models.layers import Backbone
from ..utils.seeds import derive_seed, seeded
from .base import Method, hook_of


@contextmanager
def in_mode(training: bool, *models: nn.Module) -> Iterator[None]:
    """Put the models in training or eval mode, and afterwards restore each module's own mode."""
    modules: list[nn.Module] = []
    for model in models:
        # A backbone reads only its root's mode, and has a thousand modules to walk.
        modules += [model] if isinstance(model, Backbone) else model.modules()
    changed = [module for module in modules if module.training != training]
    for module in changed:
        module.training = training
    try:
        yield
    finally:
        for module in changed:
            module.training = not training


class TaskLifecycle:
    """The base class of `Adapters`, with the lower-level calls that `Trainer` makes.

    A task is `open_task`, then `before_step` at each optimiser step, then `close_task`.
    """

    def __init__(
        self, model: nn.Module, method: Method, lora: LoRA, feature_width: int | None
    ) -> None:
        self.model = model
        self.method = method
        self.lora = lora
        self.feature_width = feature_width
        self.observed: dict[str, Tensor] = {}  # sums of `observe_layer` since the last step
        self.is_observing = True
        self.is_open = False  # whether a task is being trained
        self._observed_in_eval: dict[str, Tensor] | None = None  # None: eval mode never trains
        self._store = StateStore(lora, method, model if method.trains_backbone else None)
        self._blank_method = copy.deepcopy(method)
        if hook_of(method, "adapt_layer") or hook_of(method, "observe_layer"):
            for name, layer in lora.projections.items():
                lora.hooks.append(layer.register_forward_hook(partial(self._after_layer, name)))

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    # Adding and removing tasks

    def open_task(self, data: TaskData, into: int | None = None) -> None:
        """Start a new task. With `into`, reopen that task's branch for more training instead."""
        if into is None:
            self.grow()
            self.run_data_hook("begin_task", lambda: self.method.begin_task(self.lora, data))
        else:
            # The label is odd, but another one would change the results of earlier releases.
            self.run_data_hook("<lambda>", lambda: self.method.extend_task(self.lora, data, into))
            self.lora.swap_with_newest(into)
            self.lora.reopened = into
        self.is_open = True

    def close_task(self, data: TaskData) -> None:
        """Finish the task that `open_task` started."""
        if self.lora.reopened is None:
            self.run_data_hook("end_task", lambda: self.method.end_task(self.lora, data))
        else:
            self.lora.swap_with_newest(self.lora.reopened)
            self.lora.reopened = None
        self.is_open = False

    def forget(self, task: int) -> None:
        """Remove the task with this index."""
        with self.seeded("forget"), torch.no_grad():
            self.method.forget(self.lora, task)
        self.lora.task_count -= 1

    def grow(self) -> None:
        """Add the parameters of one more task, without reading any data."""
        self.lora.task_count += 1
        self.follow_model()
        seed = self.lora.generator("method").initial_seed()
        # Loading repeats this without a handle on the model, so training must not offer one.
        lent, self.lora.lent_model = self.lora.lent_model, None
        with seeded(seed, self.device), self._store.method_state.replayable():
            self.method.grow(self.lora, self.feature_width)
        self.lora.lent_model = lent
        self.follow_model()
        self.method.train(self.model.training)

    def run_data_hook(self, seed_label: str, hook: Callable[[], None]) -> None:
        """Call a hook that reads the task's data, seeded and with gradients and dropout off."""
        with self.seeded(seed_label), torch.no_grad(), in_mode(False, self.model, self.method):
            hook()

    def seeded(self, *purpose: int | str) -> AbstractContextManager[None]:
        """Seed a block from the task's number and the purpose, the same in every process."""
        return seeded(derive_seed(self.lora.seed, self.lora.task_count, *purpose), self.device)

    # Forward passes and optimiser steps

    def trainable(self) -> dict[str, nn.Parameter]:
        """Return the parameters that the current task trains, by name."""
        named = {}
        for name, branches in self.lora.items():
            named[f"lora.{name}.A"] = branches.A
            named[f"lora.{name}.B"] = branches.B
        named |= self._store.other_tensors()
        return {name: x for name, x in named.items() if x.requires_grad and x.numel()}

    def per_rank(self, gates: Tensor | None) -> Tensor | None:
        """Expand [examples, branches] to [examples, branches * rank], in the stacks' order."""
        if gates is None:
            return None
        if gates.stride(0) == 0 and len(gates) > 1:  # the backbone must still see one repeated row
            return self.per_rank(gates[:1]).expand(len(gates), -1)  # type: ignore[union-attr]
        index = self.lora.reopened
        if index is not None:
            columns = list(gates.unbind(1))
            columns[index], columns[-1] = columns[-1], columns[index]
            gates = torch.stack(columns, 1)
        return gates.repeat_interleave(self.lora.rank, 1)

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """Run the model without its adapters in this block."""
        was_on, self.lora.is_on = self.lora.is_on, False
        try:
            yield
        finally:
            self.lora.is_on = was_on

    def before_step(self) -> None:
        """Let the method change the gradients, given what it observed since the last step."""
        observed = self.observed
        self.observed = {}
        if self._observed_in_eval:
            # Beside a pass in training mode, one in eval mode is validation and does not count.
            observed = observed or self._observed_in_eval
            self._observed_in_eval = {}
        if hook := hook_of(self.method, "before_step"):
            with torch.no_grad():
                hook(self.lora, observed)

    # Saving and rolling back

    def memory_names(self) -> list[str]:
        """Return the names of the saved tensors that only further training needs."""
        return self._store.memory_names()

    def snapshot(self, backbone: bool = True) -> Callable[[], None]:
        """Return a function that rolls back to now. `backbone` includes a trained base model."""
        base_weights = self._store.base_weights() if backbone else {}
        snapshot = Snapshot(self.lora, self._store.method_state, base_weights.values())
        was_open = self.is_open

        def restore() -> None:
            snapshot.restore()
            self.is_open = was_open

        return restore

    def reset(self) -> None:
        """Go back to before the first task, so that an earlier state can be loaded."""
        restore_attributes(self.method, copy.deepcopy(self._blank_method))
        state = self._store.method_state
        state.replayed = state.summaries()
        self.lora.task_count = 0
        for branches in self.lora:
            branches.assign(branches.A[:0], branches.B[:, :0])

    def follow_model(self) -> None:
        """Move the adapters to the devices that the model's layers are now on."""
        for layer, branches in zip(self.lora.projections.values(), self.lora):
            branches.to(layer.weight.device)
        self.method.to(self.device)

    def _follow_mode(self) -> None:
        if self.method.training != self.model.training:
            self.method.train(self.model.training)

    def _after_layer(
        self, name: str, _: nn.Module, inputs: tuple[Any, ...], output: Tensor
    ) -> Tensor:
        """The forward hook that calls the method's `adapt_layer` and `observe_layer`."""
        if not (self.lora.is_on and self.lora.task_count):
            return output
        self._follow_mode()
        x = inputs[0].reshape(-1, inputs[0].shape[-1]).float()  # [tokens, in]
        y = output.reshape(-1, output.shape[-1])  # [tokens, out]
        if adapt := hook_of(self.method, "adapt_layer"):
            y = adapt(name, x, y).to(y.dtype)
        observe = hook_of(self.method, "observe_layer")
        sums = self.observed if self.model.training else self._observed_in_eval
        if observe and sums is not None and torch.is_grad_enabled() and not is_in_backward():
            with torch.no_grad():
                found = observe(name, x, y.float()) * self.is_observing
            sums[name] = sums.get(name, 0) + found
        return y.view_as(output)
