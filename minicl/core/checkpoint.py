"""A plain checkpoint: one safetensors file with all that a network has learned."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from .base_weights import checksum
from .messages import MiniclError
from .methods import Method
from .network import Network, State
from .settings import NetworkSettings
from .training.trainer import Trainer, TrainerState
from .utils.files import write_file
from .utils.options import names_of

TRAINER = "trainer."


def save_checkpoint(
    path: str | os.PathLike, network: Network, trainer: Trainer | None = None
) -> None:
    """Replace the file in one step. In the middle of a task, give its `trainer` too."""
    if network.adapters.lora.is_open and trainer is None:
        raise MiniclError("A task is half learned. Give its trainer too, or call finish first.")
    position, tensors = trainer.state() if trainer and network.adapters.lora.is_open else (None, {})
    if trainer and position:
        position["examples"] = trainer.fingerprint
    state = network.state_dict() | {TRAINER + name: x for name, x in tensors.items()}
    notes = {"notes": json.dumps([identity_of(network), position])}
    network.dist.on_main(lambda: write_file(Path(path), save(state, notes)))


def load_checkpoint(path: str | os.PathLike, network: Network) -> TrainerState | None:
    """Load a file into a new network. If a task is unfinished, return `saved` for its `Trainer`."""
    state, identity, position = network.dist.on_main(lambda: read(Path(path)))
    for name, value in identity_of(network).items():
        if identity[name] != value:
            raise MiniclError(
                f"{path} was saved with another {name}: {identity[name]}, not {value}."
            )
    names = [name for name in state if name.startswith(TRAINER)]
    tensors = {name.removeprefix(TRAINER): state.pop(name) for name in names}
    network.load_state_dict(state)
    network.adapters.lora.is_open = position is not None
    return None if position is None else (position, tensors)


def read(path: Path) -> tuple[State, dict[str, Any], dict[str, Any] | None]:
    try:
        with safe_open(path, "pt") as file:
            state = {name: file.get_tensor(name) for name in list(file.keys())}
            identity, position = json.loads((file.metadata() or {})["notes"])
        return state, identity, position
    except (OSError, SafetensorError, KeyError) as error:
        raise MiniclError(f"{path} is not a file that save_checkpoint wrote: {error}.") from error


def identity_of(network: Network) -> dict[str, Any]:
    """Return what gives the saved weights their meaning."""
    files, parts = network.files, network.adapters.method.modules()
    # The start of each tensor tells base models apart, without reading them in full.
    starts = [checksum(files.mapped(name).flatten()[:1024]) for name in sorted(files.path_of)]
    method = [type(part).__name__ for part in parts if isinstance(part, Method)]
    fixed = {name: getattr(network.settings, name) for name in names_of(NetworkSettings, "fixed")}
    return {"base model": f"{hash(tuple(starts)):x}", "method": "+".join(method), **fixed}
