"""Read checkpoints of the official GainLoRA code, which saves `N-TASK/saved_weights/` per task."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.messages import MiniclError

BRANCH_KEY = re.compile(r"(.*)\.lora_([qv])\.lora_([AB])")
GATE_FILE = "trans_input.pt"
KEYS_FILE = "prompts_keys_till_now.pt"


def official_tasks(folder: Path) -> list[tuple[str, Path]]:
    """Return each task's name and weights folder, in order. Any other kind of folder gives []."""
    numbered = []
    for path in folder.glob("*/saved_weights"):
        if match := re.fullmatch(r"(\d+)-(.+)", path.parent.name):
            numbered.append((int(match[1]), match[2], path))
    numbered.sort()
    if [number for number, _, _ in numbered] != list(range(1, len(numbered) + 1)):
        numbers = ", ".join(str(number) for number, _, _ in numbered)
        raise MiniclError(
            f"The tasks in {folder} are numbered {numbers}. Each from 1 on must be there, once."
        )
    return [(name, path) for _, name, path in numbered]


def read_pt(path: Path, kind: type = dict) -> Any:
    try:
        content = torch.load(path, "cpu", weights_only=True)
    except OSError as error:
        raise MiniclError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise MiniclError(
            f"{path} is damaged, or holds more than plain tensors. Copy it again."
        ) from error
    if not isinstance(content, kind) or not len(content):  # type: ignore[arg-type]
        raise MiniclError(
            f"{path} does not hold what the official code saves there. Copy it again."
        )
    return content


def read_official(
    folders: list[Path], is_t5: bool
) -> tuple[str, dict[str, Any], dict[str, Tensor]]:
    """Return the name of the equivalent minicl method, its settings and its `Adapters` state."""
    state = {"task_count": torch.tensor(len(folders))} | read_branches(folders, is_t5)
    ranks = [len(tensor) // len(folders) for name, tensor in state.items() if name.endswith(".A")]
    if not ranks:
        raise MiniclError(
            f"{folders[0] / 'lora_weights_A.pt'} holds no LoRA weights with the official names."
        )
    if not any((folder / name).exists() for folder in folders for name in (GATE_FILE, KEYS_FILE)):
        return "inclora", {"lora_rank": ranks[0]}, state

    if not is_t5:
        raise MiniclError(
            "The official code's LLaMA gate is another function than its T5 gate, "
            "and is not supported."
        )
    keys = read_pt(folders[-1] / KEYS_FILE, Tensor).flatten(1).flip(0)  # stored newest first
    for index, folder in enumerate(folders):
        gate = read_pt(folder / GATE_FILE)
        if len(keys) != len(folders) or not {"0.weight", "2.weight"} <= gate.keys():
            raise MiniclError(
                f"The gate in {folder} is incomplete, or {KEYS_FILE} has not one key per task."
            )
        parts = {"G1": gate["0.weight"], "G2": gate["2.weight"], "key": keys[index]}
        for name, tensor in parts.items():
            state[f"method.task_gates.{index}.{name}"] = tensor.detach().float()
    return "gainlora_olora", {"lora_rank": ranks[0], "gate_hidden": len(gate["0.weight"])}, state


def read_branches(folders: list[Path], is_t5: bool) -> dict[str, Tensor]:
    """Return each projection's A and B, with the tasks concatenated along the rank."""
    suffix = "" if is_t5 else "_proj"
    state = {}
    for part, rank_axis in (("A", 0), ("B", 1)):
        files = [read_pt(folder / f"lora_weights_{part}.pt") for folder in folders]
        for key in files[0]:
            match = BRANCH_KEY.fullmatch(key)
            if not match or "previous_lora_weights" in key:
                continue
            if any(key not in file or file[key].shape != files[0][key].shape for file in files):
                raise MiniclError(
                    f"The tasks in {folders[0].parents[1]} disagree about the tensor {key}."
                )
            name = f"lora.{match[1]}.{match[2]}{suffix}.{part}"
            state[name] = torch.cat([file[key].detach().float() for file in files], rank_axis)
    return state
