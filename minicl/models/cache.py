"""The key/value cache of one generation batch."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .packing import upload


class Cache:
    """Keys and values, stored for each layer as [rows, 2, heads, columns, head size].

    The columns hold the padded prompts, followed by one column per generated token. With
    `is_fixed`, every step reads all columns and `steps` is a tensor, so all steps run the same
    operations and a CUDA graph can replay them.
    """

    def __init__(
        self, lengths: Sequence[int], max_steps: int, device: torch.device, is_fixed: bool = False
    ) -> None:
        self.lengths = upload(list(lengths), device)
        self.width = max(1, *lengths)  # the number of prompt columns
        self.max_steps = max_steps
        self.is_fixed = is_fixed
        self.steps: Any = self.lengths.new_zeros(1) if is_fixed else 0
        self.layers: dict[Hashable, Tensor] = {}
        self.kinds: dict[Hashable, tuple[bool, bool]] = {}  # whether it has prompts, and answers

    def _storage(self, layer: Hashable, like: Tensor, columns: int) -> Tensor:
        if layer not in self.layers:
            shape = (len(self.lengths), 2, like.shape[1], columns, like.shape[3])
            if self.is_fixed:
                self.layers[layer] = like.new_zeros(shape)
            else:
                self.layers[layer] = like.new_empty(shape)
        return self.layers[layer]

    def fill(self, layer: Hashable, rows: slice, k: Tensor, v: Tensor, will_grow: bool) -> None:
        """Stores the prompts of some rows. k, v: [rows, heads, keys, head size]"""
        self.kinds[layer] = True, will_grow
        columns = self.width
        if will_grow:
            columns += self.max_steps
        storage = self._storage(layer, k, columns)[rows]
        keys = k.shape[2]
        storage[:, 0, :, :keys] = k
        storage[:, 1, :, :keys] = v
        # Masking cannot hide a NaN, which uninitialised padding might contain.
        storage[:, :, :, keys : self.width] = 0

    def read(self, layer: Hashable) -> tuple[Tensor, ...]:
        return self.layers[layer].unbind(1)

    def append(self, layer: Hashable, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        """Stores this step's k, v: [rows, heads, 1, head size]. Returns all keys and values."""
        self.kinds.setdefault(layer, (False, True))
        storage = self._storage(layer, k, self.max_steps)
        end = storage.shape[3] - self.max_steps + self.steps + 1
        if self.is_fixed:
            return storage.index_copy_(3, end - 1, torch.stack([k, v], 1)).unbind(1)
        storage[:, 0, :, end - 1 : end] = k
        storage[:, 1, :, end - 1 : end] = v
        return storage[:, :, :, :end].unbind(1)

    def prompt_mask(self) -> Tensor:
        """Returns [rows, prompt columns], which is False for padding."""
        return torch.arange(self.width, device=self.lengths.device) < self.lengths[:, None]

    def positions(self) -> Tensor:
        """Returns the position of each row's current token, for a decoder-only model."""
        return self.lengths + self.steps

    def answer_distances(self) -> Tensor:
        """Returns how far each generated column lies before the current token: [1, columns]."""
        columns = self.max_steps if self.is_fixed else self.steps + 1
        return self.steps - torch.arange(columns, device=self.lengths.device)[None]

    def select(self, rows: list[int]) -> Tensor:
        """Makes the old row `rows[i]` the new row i, and returns `rows` on the device."""
        device, grows = self.lengths.device, len(rows) > len(self.lengths)
        indices = upload(rows, device)
        self.lengths = self.lengths[indices]
        moves = [(new, old) for new, old in enumerate(rows) if new != old]  # only these are copied
        targets, sources = upload(moves or [(0, 0)], device).T
        for layer, storage in self.layers.items():
            if grows:
                self.layers[layer] = storage.index_select(0, indices)
                continue
            if moves:
                storage.index_copy_(0, targets, storage.index_select(0, sources))
            self.layers[layer] = storage[: len(rows)]
        return indices
