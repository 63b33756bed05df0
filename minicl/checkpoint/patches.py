"""A state as its difference from the one before, so that whatever is frozen is stored once.

A patch holds `NAME` for a whole tensor, `NAME|DIM|START` for a run of its rows or columns, and `NAME|gone`.
"""

import torch
from torch import Tensor

State = dict[str, Tensor]
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def make_patch(old: State, new: State) -> State:
    patch = {f"{name}|gone": torch.empty(0) for name in old.keys() - new.keys()}
    for name, tensor in new.items():
        patch |= smallest_change(name, old[name], tensor) if name in old else {name: tensor}
    return patch


def smallest_change(name: str, old: Tensor, new: Tensor) -> State:
    best = {name: new}
    if (old.dtype, old.dim()) != (new.dtype, new.dim()) or new.itemsize not in BITS:
        return best
    old_bits, new_bits = (
        old.view(BITS[old.itemsize]),
        new.view(BITS[new.itemsize]),
    )  # NaN equals itself, and -0 not 0
    if torch.equal(old_bits, new_bits):
        return {}
    size = new.numel()
    for dim in range(min(2, new.dim()) if old.numel() else 0):
        before, after = old_bits.movedim(dim, 0), new_bits.movedim(dim, 0)
        if before.shape[1:] != after.shape[1:] or len(after) < len(before):
            continue
        differs = (before != after[: len(before)]).reshape(len(before), -1).any(1)
        changed = [*differs.nonzero().flatten().tolist(), *range(len(before), len(after))]
        part = new.narrow(dim, changed[0], changed[-1] + 1 - changed[0])
        if part.numel() < size:
            best, size = (
                {f"{name}|{dim}|{changed[0]}": part.clone(memory_format=torch.contiguous_format)},
                part.numel(),
            )
    return best


def apply_patch(old: State, patch: State) -> State:
    new = dict(old)
    for key, part in patch.items():
        name, *place = key.split("|")
        if place == ["gone"]:
            del new[name]
        elif place:
            dim, start = map(int, place)
            before, _, after = old[name].tensor_split([start, start + part.shape[dim]], dim)
            new[name] = torch.cat([before, part, after], dim)
        else:
            new[name] = part
    return new
