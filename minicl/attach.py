"""A method attached to a model: ours, or any `nn.Module` with `nn.Linear` layers, in its owner's own loop."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .adapters.lora import LoRA
from .adapters.statistics import Moment, Recorder, TaskData
from .adapters.subspace import Memory
from .messages import MiniclError
from .methods import Method, make_method
from .settings import AdapterSettings
from .utils.options import as_list


@contextmanager
def in_mode(training: bool, *models: nn.Module) -> Iterator[None]:
    changed = [module for model in models for module in model.modules() if module.training != training]
    for module in changed:
        module.training = training
    try:
        yield
    finally:
        for module in changed:
            module.training = not training


class Adapters:
    """Freezes `model`, and adapts its linear layers whose names end in one of `targets`.

    Gated methods read `feature_width` numbers per example, which must not change during training.
    """

    def __init__(self, model: nn.Module, method: str | Method, *, feature_width: int | None = None, **options: Any):
        settings = AdapterSettings.of(options)
        self.model, self.method, self.feature_width = model, make_method(method, settings), feature_width
        if self.method.is_attached:
            raise MiniclError("This method object holds another model's state. Make a new one.")
        if self.method.has_gates and feature_width is None:
            raise MiniclError("This method has gates: give feature_width, the number of features that they read.")
        if not settings.targets and not self.method.trains_backbone:
            raise MiniclError('Name the linear layers to adapt, such as targets=["q_proj", "v_proj"].')
        targets = [] if self.method.trains_backbone else as_list(settings.targets)
        self.lora = LoRA(model, targets, settings.lora_rank, settings.lora_alpha, settings.seed)
        self.lora.needs_gates, self.method.is_attached = self.method.has_gates, True
        model.requires_grad_(self.method.trains_backbone)
        self._pass: tuple[Any, ...] | None = None

    def begin_task(
        self,
        batches: Iterable[Any] = (),
        forward: Callable[[Any], Any] | None = None,
        features: Callable[[Any], Tensor] | None = None,
        mask: Callable[[Any], Tensor] | None = None,
    ) -> list[nn.Parameter]:
        """Adds the task's weights, and returns those to train. `batches` is read here and again by `end_task`.

        Each function takes a batch. `forward` runs the model (default: `model(batch)`), `features` gives
        [examples, feature_width], and `mask` gives [examples, positions], false at padding.
        """
        if self._pass is not None:
            raise MiniclError("The last task is still open: call end_task first.")
        if isinstance(batches, Iterator):
            raise MiniclError("The batches are read several times: give a list or a DataLoader, not an iterator.")
        if self.method.has_gates and features is None:
            raise MiniclError("This method has gates: give begin_task the function `features`.")
        with self.undone_on_error():
            self.grow()
            self.consult(self.method.begin_task, self._data(batches, forward or self.model, features, mask))
        self._pass = batches, forward or self.model, features, mask
        return list(self.trainable().values())

    def end_task(self) -> None:
        if self._pass is None:
            raise MiniclError("No task is open: call begin_task first.")
        self.consult(self.method.end_task, self._data(*self._pass))
        self._pass = None

    def gates(self, features: Tensor, task: int | None = None) -> Tensor | None:
        """[examples, branches], or None for a method without gates."""
        if not self.lora.branch_count:
            return None
        with torch.autocast(self.device.type, enabled=False):
            return self.method.gates(features.detach().to(self.device, torch.float32), task)

    def per_rank(self, gates: Tensor | None) -> Tensor | None:
        return None if gates is None else gates.repeat_interleave(self.lora.rank, 1)

    @contextmanager
    def gated(self, features: Tensor, task: int | None = None) -> Iterator[None]:
        """Forward passes in this block use these examples' gates. With gradients on, the task is the open one."""
        if task is None and self._pass is not None and torch.is_grad_enabled():
            task = self.lora.task_count - 1
        outer, self.lora.scoped_gates = self.lora.scoped_gates, self.per_rank(self.gates(features, task))
        try:
            yield
        finally:
            self.lora.scoped_gates = outer

    def penalty(self) -> Tensor:
        """To be added to the loss once per optimiser step."""
        penalty = self.method.penalty(self.lora)
        return torch.zeros(()) if penalty is None else penalty

    def constrain(self) -> AbstractContextManager[None]:
        """Wraps `optimizer.step()`."""
        return self.method.constrain()

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of all that was learned, on the CPU, ready for `safetensors`."""
        state = {"task_count": torch.tensor(self.lora.task_count)}
        for name, branches in self.lora.items():
            state[f"lora.{name}.A"], state[f"lora.{name}.B"] = branches.stacked()
        state |= self._loose_tensors()
        return {name: x.detach().to("cpu", copy=True).contiguous() for name, x in state.items()}

    def load_state_dict(self, state: Mapping[str, Tensor], with_memory: bool = True) -> None:
        def take(name: str, like: Tensor | None) -> Tensor:
            if name not in state or (like is not None and like.shape != state[name].shape):
                raise MiniclError(f"The saved tensor {name} is missing or has another shape: the settings differ.")
            return state[name]

        count = int(take("task_count", None))
        if count < self.lora.task_count:
            raise MiniclError(f"The state has {count} tasks, fewer than these adapters. Load it into new ones.")
        while self.lora.task_count < count:
            self.grow()
        absent = [] if with_memory else self.memory_names()
        own = {name: tensor for name, tensor in self._loose_tensors().items() if name not in absent}
        with torch.no_grad():
            for name, branches in self.lora.items():
                A, B = branches.stacked()
                branches.assign(take(f"lora.{name}.A", A), take(f"lora.{name}.B", B))
            for name, tensor in own.items():
                if isinstance(tensor, nn.Parameter):
                    tensor.copy_(take(name, tensor))
                else:  # a buffer may have grown
                    owner, _, attribute = name.removeprefix("method").rpartition(".")
                    grown = take(name, None).to(tensor.device, copy=True).contiguous()
                    setattr(self.method.get_submodule(owner[1:]), attribute, grown)
        adapted = {f"lora.{name}.{part}" for name in self.lora.projections for part in "AB"}
        if unused := state.keys() - own.keys() - adapted - {"task_count"}:
            raise MiniclError(f"The saved tensor {min(unused)} has no place here: the method or the targets differ.")

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def follow_model(self) -> None:
        """Moves everything to where the model's layers now are."""
        for layer, branches in zip(self.lora.projections.values(), self.lora):
            branches.to(layer.weight.device)
        self.method.to(self.device)

    def remove(self) -> None:
        """The model computes as it did without adapters. It stays frozen."""
        for hook in self.lora.hooks:
            hook.remove()

    def grow(self) -> None:
        self.lora.task_count += 1
        self.follow_model()
        with torch.random.fork_rng([]):  # a user's method may draw from torch's own generator
            torch.default_generator.manual_seed(self.lora.generator("method").initial_seed())
            self.method.grow(self.lora, self.feature_width)
        self.follow_model()

    def consult(self, hook: Callable[[LoRA, TaskData], None], data: TaskData) -> None:
        with torch.no_grad(), in_mode(False, self.model, self.method):
            hook(self.lora, data)

    def trainable(self) -> dict[str, nn.Parameter]:
        named = {f"lora.{name}.{part}": getattr(owner, part) for name, owner in self.lora.items() for part in "AB"}
        named |= self._loose_tensors()
        return {name: weight for name, weight in named.items() if weight.requires_grad and weight.numel()}

    def memory_names(self) -> list[str]:
        """The tensors that only further learning needs."""
        return [f"{name}.basis" for name, part in self.method.named_modules(prefix="method") if type(part) is Memory]

    def snapshot(self) -> Callable[[], None]:
        """A function that puts everything back as it is now."""
        method, count = copy.deepcopy(self.method), self.lora.task_count
        stacks = [[part.detach().clone() for part in branches.stacked()] for branches in self.lora]
        weights = [(weight, weight.detach().to("cpu", copy=True)) for weight in self._backbone_weights().values()]

        def undo() -> None:
            self.method.__dict__, self.lora.task_count = method.__dict__, count
            for branches, stack in zip(self.lora, stacks):
                branches.assign(*stack)
            for weight, old in weights:
                weight.detach().copy_(old)

        return undo

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        undo = self.snapshot()
        try:
            yield
        except BaseException:
            undo()
            raise

    def _backbone_weights(self) -> dict[str, Any]:
        return dict(self.model.named_parameters("model")) if self.method.trains_backbone else {}

    def _loose_tensors(self) -> dict[str, Any]:
        return self.method.state_dict(prefix="method.", keep_vars=True) | self._backbone_weights()

    def _data(self, batches: Iterable[Any], forward: Any, features: Any, mask: Any) -> TaskData:
        def all_features() -> Tensor:
            rows = [features(batch).to(self.device, torch.float32) for batch in batches] if features else []
            if not rows or rows[0].shape[1:] != (self.feature_width,):
                raise MiniclError(f"The method needs batches whose `features` are [examples, {self.feature_width}].")
            return torch.cat(rows)

        def moments(chunks: Mapping[str, int]) -> list[Moment]:
            recorder = Recorder(self.lora, chunks)
            with recorder.recording():
                for batch in batches:
                    recorder.mask = mask(batch).bool() if mask else None
                    with self.gated(features(batch), self.lora.task_count - 1) if features else nullcontext():
                        forward(batch)
            return recorder.moments()

        return TaskData(all_features, moments)
