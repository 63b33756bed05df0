"""The keys and values of a generation batch. Training has none."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor


class Cache:
    """Each layer keeps [rows, 2, heads, columns, size]: padded prompts, then one column per generated token.

    With `is_fixed`, every step reads all columns, and `steps` is a tensor: so all steps are the same operations.
    """

    def __init__(
        self, lengths: Sequence[int], most_steps: int, device: torch.device, is_fixed: bool = False
    ) -> None:
        self.lengths = torch.tensor(lengths, device=device)
        self.width = max(1, *lengths)
        self.most_steps, self.is_fixed = most_steps, is_fixed
        self.steps: Any = self.lengths.new_zeros(1) if is_fixed else 0
        self.layers: dict[Hashable, Tensor] = {}

    def _storage(self, layer: Hashable, like: Tensor, columns: int) -> Tensor:
        if layer not in self.layers:
            make = like.new_zeros if self.is_fixed else like.new_empty
            self.layers[layer] = make(len(self.lengths), 2, like.shape[1], columns, like.shape[3])
        return self.layers[layer]

    def fill(self, layer: Hashable, rows: slice, k: Tensor, v: Tensor, will_grow: bool) -> None:
        """Stores the prompts of some rows. k, v: [rows, heads, keys, size]"""
        storage = self._storage(layer, k, self.width + will_grow * self.most_steps)[rows]
        keys = k.shape[2]
        storage[:, 0, :, :keys], storage[:, 1, :, :keys] = k, v
        storage[:, :, :, keys : self.width] = 0  # a mask hides only finite numbers

    def read(self, layer: Hashable) -> tuple[Tensor, ...]:
        return self.layers[layer].unbind(1)

    def append(self, layer: Hashable, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        """Adds this step's k, v: [rows, heads, 1, size]. Returns all so far."""
        storage = self._storage(layer, k, self.most_steps)
        end = storage.shape[3] - self.most_steps + self.steps + 1
        if self.is_fixed:
            return storage.index_copy_(3, end - 1, torch.stack([k, v], 1)).unbind(1)
        storage[:, 0, :, end - 1 : end], storage[:, 1, :, end - 1 : end] = k, v
        return storage[:, :, :, :end].unbind(1)

    def real_columns(self) -> Tensor:
        """[rows, the prompts' columns]"""
        return torch.arange(self.width, device=self.lengths.device) < self.lengths[:, None]

    def answer_distances(self) -> Tensor:
        """How far each column that `append` will return, after the prompts', lies before this step's token."""
        columns = self.most_steps if self.is_fixed else self.steps + 1
        return self.steps - torch.arange(columns, device=self.lengths.device)

    def select(self, rows: Tensor) -> None:
        """Row i becomes the old `rows[i]`. Only rows that move are copied."""
        grows = len(rows) > len(self.lengths)
        self.lengths = self.lengths[rows]
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero().squeeze(1)
        for layer, storage in self.layers.items():
            if not grows and len(moved):
                storage.index_copy_(0, moved, storage.index_select(0, rows[moved]))
            self.layers[layer] = storage.index_select(0, rows) if grows else storage[: len(rows)]
