"""A method attached to a model: ours, or any `nn.Module` with `nn.Linear` layers, in its owner's own loop."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .adapters.lora import LoRA, is_backbone
from .adapters.state import NOTES, MethodState, place_of
from .adapters.statistics import Moment, Recorder, TaskData, needs_learner
from .adapters.subspace import Memory
from .messages import MiniclError
from .methods.base import Method, hook_of
from .methods.registry import make_method, with_options_of
from .methods.settings import AdapterSettings
from .models.packing import Sequences
from .utils.options import as_list
from .utils.seeds import derive_seed, seeded


@contextmanager
def in_mode(training: bool, *models: nn.Module) -> Iterator[None]:
    # In our backbones only the root's mode is read, and there are a thousand modules to walk.
    modules = [
        part for model in models for part in ([model] if is_backbone(model) else model.modules())
    ]
    changed = [module for module in modules if module.training != training]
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

    def __init__(
        self,
        model: nn.Module,
        method: str | Method,
        *,
        feature_width: int | None = None,
        **options: Any,
    ):
        settings = AdapterSettings.of(with_options_of(method, options))
        self.model, self.method, self.feature_width = (
            model,
            make_method(method, settings),
            feature_width,
        )
        if self.method.is_attached:
            raise MiniclError("This method object holds another model's state. Make a new one.")
        if self.method.has_gates and feature_width is None:
            raise MiniclError(
                "This method has gates: give feature_width, the number of features that they read."
            )
        if not settings.targets and not self.method.trains_backbone:
            raise MiniclError(
                'Name the linear layers to adapt, such as targets=["q_proj", "v_proj"].'
            )
        targets = [] if self.method.trains_backbone else as_list(settings.targets)
        self.lora = LoRA(model, targets, settings.lora_rank, settings.lora_alpha, settings.seed)
        self.lora.needs_gates, self.method.is_attached = self.method.has_gates, True
        self.lora.dropout = settings.lora_dropout
        model.requires_grad_(self.method.trains_backbone)
        self.observed: dict[str, Tensor] = {}  # by `observe_layer`, since the last step
        self.is_observing = True
        self._state, self._blank = MethodState(self.method), copy.deepcopy(self.method)
        self._pass: tuple[Any, ...] | None = None
        if hook_of(self.method, "adapt_layer") or hook_of(self.method, "observe_layer"):
            for name, layer in self.lora.projections.items():
                self.lora.hooks.append(
                    layer.register_forward_hook(partial(self._after_layer, name))
                )

    # The life of a task. A `Learner` goes through the same calls, with its own view of the data.

    def open_task(self, data: TaskData, into: int | None = None) -> None:
        """With `into`, that task's branch trains further, and none is added."""
        if into is None:
            self.grow()
            self.consult(self.method.begin_task, data)
        else:
            self.consult(lambda lora, data: self.method.extend_task(lora, data, into), data)
            self.lora.swap_with_newest(into)
            self.lora.reopened = into

    def close_task(self, data: TaskData) -> None:
        if self.lora.reopened is None:
            self.consult(self.method.end_task, data)
        else:
            self.lora.swap_with_newest(self.lora.reopened)
            self.lora.reopened = None

    def forget(self, task: int) -> None:
        with self.seeded("forget"), torch.no_grad():
            self.method.forget(self.lora, task)
        self.lora.task_count -= 1

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """In this block the model computes as it did without adapters."""
        self.lora.is_on = False
        try:
            yield
        finally:
            self.lora.is_on = True

    def grow(self) -> None:
        self.lora.task_count += 1
        self.follow_model()
        with (
            seeded(self.lora.generator("method").initial_seed(), self.device),
            self._state.replayable(),
        ):
            self.method.grow(self.lora, self.feature_width)
        self.follow_model()
        self.method.train(self.model.training)

    def consult(self, hook: Callable[[LoRA, TaskData], None], data: TaskData) -> None:
        """Calls a hook that reads the task's data: seeded, and with gradients and dropout off."""
        with (
            self.seeded(getattr(hook, "__name__", "")),
            torch.no_grad(),
            in_mode(False, self.model, self.method),
        ):
            hook(self.lora, data)

    def seeded(self, *purpose: int | str) -> AbstractContextManager[None]:
        """The same random numbers in every process."""
        return seeded(derive_seed(self.lora.seed, self.lora.task_count, *purpose), self.device)

    # In your own loop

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
            raise MiniclError(
                "The batches are read several times: give a list or a DataLoader, not an iterator."
            )
        if self.method.has_gates and features is None:
            raise MiniclError("This method has gates: give begin_task the function `features`.")
        if hook_of(self.method, "extra_examples") or hook_of(self.method, "batch_loss"):
            needs_learner()
        with self.undone_on_error():
            self.open_task(self._data(batches, forward or self.model, features, mask))
        self._pass = batches, forward or self.model, features, mask
        return list(self.trainable().values())

    def end_task(self) -> None:
        if self._pass is None:
            raise MiniclError("No task is open: call begin_task first.")
        self.close_task(self._data(*self._pass))
        self._pass = None

    def gates(
        self, features: Tensor, task: int | None = None, prompts: Sequences | None = None
    ) -> Tensor | None:
        """[examples, branches], or None for a method without gates."""
        if not (self.lora.is_on and self.lora.branch_count):
            return None
        self._follow_mode()
        with torch.autocast(self.device.type, enabled=False):
            features = features.detach().to(self.device, torch.float32)
            hook = (
                hook_of(self.method, "gates_from_tokens")
                if task is None and prompts is not None
                else None
            )
            return hook(prompts, features) if hook else self.method.gates(features, task)

    def per_rank(self, gates: Tensor | None) -> Tensor | None:
        if gates is None:
            return None
        if (index := self.lora.reopened) is not None:
            gates = gates.clone()
            gates[:, [index, -1]] = gates[:, [-1, index]]
        return gates.repeat_interleave(self.lora.rank, 1)

    @contextmanager
    def gated(self, features: Tensor, task: int | None = None) -> Iterator[None]:
        """Forward passes in this block use these examples' gates. With gradients on, the task is the open one."""
        if task is None and self._pass is not None and torch.is_grad_enabled():
            task = self.lora.task_count - 1
        outer, self.lora.scoped_gates = (
            self.lora.scoped_gates,
            self.per_rank(self.gates(features, task)),
        )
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
        self.before_step()
        return self.method.constrain()

    def before_step(self) -> None:
        observed, self.observed = self.observed, {}
        if hook := hook_of(self.method, "before_step"):
            with torch.no_grad():
                hook(self.lora, observed)

    # State

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of all that was learned, on the CPU, ready for `safetensors`."""
        state = {"task_count": torch.tensor(self.lora.task_count)}
        for name, branches in self.lora.items():
            state[f"lora.{name}.A"], state[f"lora.{name}.B"] = branches.stacked()
        state |= self._loose_tensors() | self._state.notes()
        return {name: x.detach().to("cpu", copy=True).contiguous() for name, x in state.items()}

    def load_state_dict(self, state: Mapping[str, Tensor], with_memory: bool = True) -> None:
        """If the state is refused, nothing changes."""

        def check(name: str, like: Tensor | None) -> None:
            if name not in state or (like is not None and like.shape != state[name].shape):
                raise MiniclError(
                    f"The saved tensor {name} is missing or has another shape: the settings differ."
                )

        check("task_count", None)
        count = int(state["task_count"])
        if count < self.lora.task_count:
            raise MiniclError(
                f"The state has {count} tasks, fewer than these adapters. Load it into new ones."
            )
        with self.undone_on_error(backbone=False):
            while self.lora.task_count < count:
                self.grow()
            self._state.load_notes(state, self.device)
            absent = [] if with_memory else self.memory_names()
            own = {
                name: tensor for name, tensor in self._loose_tensors().items() if name not in absent
            }
            for name, tensor in own.items():
                check(
                    name, tensor if isinstance(tensor, nn.Parameter) else None
                )  # a buffer may have grown
            known = {"task_count", *own}
            for name, branches in self.lora.items():
                for part, tensor in zip("AB", branches.stacked()):
                    check(f"lora.{name}.{part}", tensor)
                    known.add(f"lora.{name}.{part}")
            if unused := [
                name for name in state if name not in known and name.partition(".")[0] != NOTES
            ]:
                raise MiniclError(
                    f"The saved tensor {min(unused)} has no place here: the method or targets differ."
                )
        for name, branches in self.lora.items():
            branches.assign(state[f"lora.{name}.A"], state[f"lora.{name}.B"])
        for name, tensor in own.items():
            if isinstance(tensor, nn.Parameter):
                tensor.detach().copy_(state[name])
            else:
                grown = state[name].to(tensor.device, copy=True).contiguous()
                setattr(*place_of(self.method, name.removeprefix("method.")), grown)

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

    def trainable(self) -> dict[str, nn.Parameter]:
        named = {
            f"lora.{name}.{part}": getattr(owner, part)
            for name, owner in self.lora.items()
            for part in "AB"
        }
        named |= self._loose_tensors()
        return {
            name: weight
            for name, weight in named.items()
            if weight.requires_grad and weight.numel()
        }

    def memory_names(self) -> list[str]:
        """The tensors that only further learning needs."""
        return [
            f"{name}.basis"
            for name, part in self.method.named_modules(prefix="method")
            if type(part) is Memory
        ]

    def snapshot(self, backbone: bool = True) -> Callable[[], None]:
        """A function that puts everything back as it is now. Parameters stay the same objects."""
        weights = [*self.method.parameters(), *self.lora.parameters()]
        values = [weight.detach().clone() for weight in weights]
        if backbone:
            weights += self._backbone_weights().values()
            values += [
                weight.detach().to("cpu", copy=True) for weight in self._backbone_weights().values()
            ]
        were_trained = [weight.requires_grad for weight in weights]
        method = copy.deepcopy(self.method, {id(weight): weight for weight in weights})
        stacks = [(part.old_A.clone(), part.old_B.clone(), part.A, part.B) for part in self.lora]
        count, reopened, replayed = self.lora.task_count, self.lora.reopened, self._state.replayed

        def undo() -> None:
            self.method.__dict__, self._state.replayed = method.__dict__, replayed
            self.lora.task_count, self.lora.reopened = count, reopened
            for part, stack in zip(self.lora, stacks):
                part.old_A, part.old_B, part.A, part.B = stack
            for weight, value, was_trained in zip(weights, values, were_trained):
                weight.requires_grad_(was_trained).detach().copy_(value)
                weight.grad = None

        return undo

    @contextmanager
    def undone_on_error(self, backbone: bool = True) -> Iterator[None]:
        undo = self.snapshot(backbone)
        try:
            yield
        except BaseException:
            undo()
            raise

    def reset(self) -> None:
        """As before the first task, so that an earlier state can be loaded."""
        self.method.__dict__, self.lora.task_count = copy.deepcopy(self._blank).__dict__, 0
        self._state.replayed = self._state.summaries()
        for branches in self.lora:
            branches.assign(branches.A[:0], branches.B[:, :0])

    def _follow_mode(self) -> None:
        if self.method.training != self.model.training:
            self.method.train(self.model.training)

    def _after_layer(
        self, name: str, _: nn.Module, inputs: tuple[Any, ...], output: Tensor
    ) -> Tensor:
        if not (self.lora.is_on and self.lora.task_count):
            return output
        self._follow_mode()
        x, y = (
            inputs[0].reshape(-1, inputs[0].shape[-1]).float(),
            output.reshape(-1, output.shape[-1]),
        )
        if adapt := hook_of(self.method, "adapt_layer"):
            y = adapt(name, x, y).to(y.dtype)
        is_recomputing = torch._C._current_graph_task_id() != -1  # under activation checkpointing
        observe = hook_of(self.method, "observe_layer")
        if observe and torch.is_grad_enabled() and self.model.training and not is_recomputing:
            with torch.no_grad():
                found = observe(name, x, y.float()) * self.is_observing
            self.observed[name] = self.observed.get(name, 0) + found
        return y.view_as(output)

    def _backbone_weights(self) -> dict[str, Any]:
        return dict(self.model.named_parameters("model")) if self.method.trains_backbone else {}

    def _loose_tensors(self) -> dict[str, Any]:
        return self.method.state_dict(prefix="method.", keep_vars=True) | self._backbone_weights()

    def _data(self, batches: Iterable[Any], forward: Any, features: Any, mask: Any) -> TaskData:
        def all_features() -> Tensor:
            rows = (
                [features(batch).to(self.device, torch.float32) for batch in batches]
                if features
                else []
            )
            if not rows or rows[0].shape[1:] != (self.feature_width,):
                raise MiniclError(
                    f"The method needs batches whose `features` are [examples, {self.feature_width}]."
                )
            return torch.cat(rows)

        def moments(chunks: Mapping[str, int]) -> list[Moment]:
            recorder = Recorder(self.lora, chunks)
            with recorder.recording():
                for batch in batches:
                    recorder.mask = mask(batch).bool() if mask else None
                    with (
                        self.gated(features(batch), self.lora.task_count - 1)
                        if features
                        else nullcontext()
                    ):
                        forward(batch)
            return recorder.moments()

        return TaskData(all_features, moments)
