"""The state dict of the adapters: which tensors it has, and how they are checked and loaded."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..messages import MiniclError
from .lora import LoRA
from .state import NOTES, MethodState, place_of
from .subspace import Memory

State = Mapping[str, Tensor]


class StateStore:
    """Saves and loads the branches and the method, and the base model if that is trained."""

    def __init__(self, lora: LoRA, method: nn.Module, trained_model: nn.Module | None) -> None:
        self.lora = lora
        self.method = method
        self.method_state = MethodState(method)
        self.trained_model = trained_model

    def base_weights(self) -> dict[str, Any]:
        """Return the base model's weights, or nothing if it is frozen."""
        if self.trained_model is None:
            return {}
        return dict(self.trained_model.named_parameters("model"))

    def other_tensors(self, with_memory: bool = True) -> dict[str, Any]:
        """Return the parameters and buffers that are not part of a branch."""
        tensors = self.method.state_dict(prefix="method.", keep_vars=True) | self.base_weights()
        left_out = [] if with_memory else self.memory_names()
        return {name: tensor for name, tensor in tensors.items() if name not in left_out}

    def memory_names(self) -> list[str]:
        modules = self.method.named_modules(prefix="method")
        return [f"{name}.basis" for name, module in modules if type(module) is Memory]

    def save(self) -> dict[str, Tensor]:
        state = {"task_count": torch.tensor(self.lora.task_count)}
        for name, branches in self.lora.items():
            state[f"lora.{name}.A"], state[f"lora.{name}.B"] = branches.stacked()
        state |= self.other_tensors()
        state |= self.method_state.notes()
        return {name: x.detach().to("cpu", copy=True).contiguous() for name, x in state.items()}

    def task_count_of(self, state: State) -> int:
        """Return the state's number of tasks, which may not be lower than the current one."""
        require(state, "task_count")
        count = int(state["task_count"])
        if count < self.lora.task_count:
            raise MiniclError(
                f"The state has {count} tasks, fewer than these adapters. Load it into new ones."
            )
        return count

    def check(self, state: State, with_memory: bool) -> None:
        """Raise an error if a tensor is missing, has the wrong shape or is left over."""
        shapes: dict[str, torch.Size | None] = {"task_count": None}
        for name, tensor in self.other_tensors(with_memory).items():
            # A buffer may change its shape between tasks.
            shapes[name] = tensor.shape if isinstance(tensor, nn.Parameter) else None
        for name, branches in self.lora.items():
            A, B = branches.stacked()
            shapes[f"lora.{name}.A"] = A.shape
            shapes[f"lora.{name}.B"] = B.shape
        for name, shape in shapes.items():
            require(state, name, shape)
        unused = [name for name in state if name not in shapes and name.split(".")[0] != NOTES]
        if unused:
            raise MiniclError(
                f"The saved tensor {min(unused)} has no place here: the method or targets differ."
            )

    def load(self, state: State, with_memory: bool) -> None:
        """Copy in the tensors of a state that has passed `check`."""
        for name, branches in self.lora.items():
            branches.assign(state[f"lora.{name}.A"], state[f"lora.{name}.B"])
        for name, tensor in self.other_tensors(with_memory).items():
            if isinstance(tensor, nn.Parameter):
                tensor.detach().copy_(state[name])
            else:
                owner, attribute = place_of(self.method, name.removeprefix("method."))
                setattr(owner, attribute, state[name].to(tensor.device, copy=True).contiguous())


def require(state: State, name: str, shape: torch.Size | None = None) -> None:
    if name not in state or (shape is not None and shape != state[name].shape):
        raise MiniclError(
            f"The saved tensor {name} is missing or has another shape: the settings differ."
        )
