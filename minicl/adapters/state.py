"""The part of a method's state that `nn.Module.state_dict` misses, or cannot load.

Loading makes the method anew and replays `grow`. Whatever else has changed is written down in notes: plain attributes
as JSON, with their tensors beside it, and the names of buffers and parameters that came later.
"""

import json
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..messages import MiniclError, warn
from ..models.packing import Pair

NOTES = "notes"
NOT_STATE = {*vars(nn.Module()), "is_attached", "_made_with"}


class Unsaveable(Exception):
    pass


def encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        tensors[name := f"{NOTES}.{len(tensors)}"] = value
        return {"tensor": name}
    if type(value) is Pair:
        return {"pair": [list(value.prompt), list(value.answer)]}
    if type(value) is list:
        return [encode(item, tensors) for item in value]
    if type(value) is tuple:
        return {"tuple": encode(list(value), tensors)}
    if type(value) is dict:
        return {"dict": encode([list(item) for item in value.items()], tensors)}
    raise Unsaveable(type(value).__name__)


def decode(value: Any, tensors: Mapping[str, Tensor], device: torch.device) -> Any:
    if isinstance(value, list):
        return [decode(item, tensors, device) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content].to(device, copy=True)
    if kind == "pair":
        return Pair(*content)
    items = decode(content, tensors, device)
    return tuple(items) if kind == "tuple" else dict(items)


def summary(value: Any) -> Any:
    """Equal for equal values. One that holds tensors equals nothing, so it is always saved."""
    tensors: dict[str, Tensor] = {}
    with suppress(Unsaveable):
        text = json.dumps(encode(value, tensors))
        return object() if tensors else text
    with suppress(Exception):
        return pickle.dumps(value)
    return type(value)


def place_of(method: nn.Module, name: str) -> tuple[nn.Module, str]:
    owner, _, attribute = name.rpartition(".")
    return method.get_submodule(owner), attribute


class MethodState:
    def __init__(self, method: nn.Module) -> None:
        self.method = method
        self.replayed = self.summaries()  # what making the method and replaying `grow` gives

    def attributes(self) -> dict[str, Any]:
        return {
            f"{prefix}.{name}".lstrip("."): value
            for prefix, module in self.method.named_modules()
            for name, value in vars(module).items()
            if name not in NOT_STATE and name not in getattr(module, "transient", ())
        }

    def summaries(self) -> dict[str, Any]:
        found = {name: summary(value) for name, value in self.attributes().items()}
        found |= {name: nn.Module for name, _ in self.method.named_modules()}
        return found | dict.fromkeys(self.method.state_dict(keep_vars=True), Tensor)

    @contextmanager
    def replayable(self) -> Iterator[None]:
        """Loading repeats this block, so what it changes needs no notes."""
        before = self.summaries()
        yield
        in_step = {name for name in before if before[name] == self.replayed.get(name)}
        now = self.summaries()
        self.replayed = self.replayed | {
            name: now[name] for name in now if name in in_step or name not in before
        }

    def notes(self) -> dict[str, Tensor]:
        """Nothing, if the method's `state_dict` says it all."""
        tensors: dict[str, Tensor] = {}
        notes: dict[str, Any] = {"attributes": {}, "late": {}}
        for name, value in self.attributes().items():
            if summary(value) != self.replayed.get(name):
                try:
                    notes["attributes"][name] = encode(value, tensors)
                except Unsaveable as error:
                    warn(
                        f"The method's attribute {name} holds a {error}, which cannot be saved, so a run that is "
                        "loaded or resumed lacks it. Use tensors, numbers, text, lists, tuples and dicts. "
                        "If it need not be saved, name it in the class's `transient`."
                    )
        for name, tensor in self.method.state_dict(keep_vars=True).items():
            if self.replayed.get(name) is not Tensor:
                if name.rpartition(".")[0] not in self.replayed:
                    raise MiniclError(
                        f"The method's {name} is in a module that loading cannot make. Make it in grow."
                    )
                notes["late"][name] = (
                    tensor.requires_grad if isinstance(tensor, nn.Parameter) else None
                )
        if any(notes.values()):
            tensors[NOTES] = torch.frombuffer(
                bytearray(json.dumps(notes).encode()), dtype=torch.uint8
            )
        return tensors

    def load_notes(self, state: Mapping[str, Tensor], device: torch.device) -> None:
        """Sets the attributes, and makes room for the late tensors."""
        if NOTES not in state:
            return
        notes = json.loads(state[NOTES].cpu().numpy().tobytes())
        for name, value in self.attributes().items():  # what has no note was as replaying leaves it
            if isinstance(replayed := self.replayed.get(name), str) and summary(value) != replayed:
                notes["attributes"].setdefault(name, json.loads(replayed))
        try:
            for name, value in notes["attributes"].items():
                setattr(*place_of(self.method, name), decode(value, state, device))
            for name, requires_grad in notes["late"].items():
                (owner, attribute), tensor = (
                    place_of(self.method, name),
                    state[f"method.{name}"].to(device, copy=True),
                )
                if getattr(getattr(owner, attribute, None), "shape", None) == tensor.shape:
                    continue  # an optimiser may hold it
                if requires_grad is None:
                    owner.register_buffer(attribute, tensor)
                else:
                    setattr(owner, attribute, nn.Parameter(tensor, requires_grad))
        except (AttributeError, KeyError) as error:
            raise MiniclError(
                f"The saved state of the method has no place here ({error}): they differ."
            ) from error
