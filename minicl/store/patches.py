"""Store a state dict as its difference from the previous one, so frozen weights are saved once.

A patch has three kinds of key:

    NAME            the entire tensor
    NAME|DIM|START  consecutive rows (DIM 0) or columns (DIM 1), from index START
    NAME|gone       the tensor was removed
"""

import torch
from torch import Tensor

from ..core.network import State

BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def make_patch(old: State, new: State) -> State:
    patch = {f"{name}|gone": torch.empty(0) for name in old.keys() - new.keys()}
    for name, tensor in new.items():
        if name in old:
            patch |= smallest_change(name, old[name], tensor)
        else:
            patch[name] = tensor
    return patch


def smallest_change(name: str, old: Tensor, new: Tensor) -> State:
    """Return the smallest patch that turns `old` into `new`."""
    best = {name: new}
    if (old.dtype, old.dim()) != (new.dtype, new.dim()) or new.itemsize not in BITS:
        return best
    # Compare the bits, so that NaN equals itself and -0.0 differs from 0.0.
    old_bits = old.view(BITS[old.itemsize])
    new_bits = new.view(BITS[new.itemsize])
    if torch.equal(old_bits, new_bits):
        return {}
    if not old.numel():
        return best

    best_size = new.numel()
    for dim in range(min(2, new.dim())):
        before, after = old_bits.movedim(dim, 0), new_bits.movedim(dim, 0)
        if before.shape[1:] != after.shape[1:] or len(after) < len(before):
            continue
        differs = (before != after[: len(before)]).reshape(len(before), -1).any(1)
        changed = [*differs.nonzero().flatten().tolist(), *range(len(before), len(after))]
        start = changed[0]
        part = new.narrow(dim, start, changed[-1] + 1 - start)
        if part.numel() < best_size:
            best = {f"{name}|{dim}|{start}": part.clone(memory_format=torch.contiguous_format)}
            best_size = part.numel()
    return best


def apply_patch(old: State, patch: State) -> State:
    new = dict(old)
    for key, part in patch.items():
        name, *location = key.split("|")
        if location == ["gone"]:
            del new[name]
        elif location:
            dim, start = map(int, location)
            before, _, after = old[name].tensor_split([start, start + part.shape[dim]], dim)
            new[name] = torch.cat([before, part, after], dim)
        else:
            new[name] = part
    return new
