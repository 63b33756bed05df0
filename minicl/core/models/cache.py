"""The key/value cache of a batch that is being decoded."""

from collections.abc import Hashable

import torch
from torch import Tensor

from .packing import Packed, upload


class Cache:
    """Keys and values, stored for each layer as [rows, 2, heads, columns, head size].

    A token's column is its position. An encoder's tokens, the *source*, are stored apart. Unused
    columns hold zeros, since masking could not hide a NaN.
    """

    def __init__(self, rows: int, columns: int, source_columns: int, device: torch.device) -> None:
        self.rows = torch.arange(rows, device=device)
        self.columns = columns
        self.source_columns = source_columns
        self.end = columns  # a step reads the columns before this one
        self.layers: dict[tuple[Hashable, bool], Tensor] = {}

    @property
    def size(self) -> tuple[int, int, int]:
        return len(self.rows), self.columns, self.source_columns

    def storage(self, layer: Hashable, is_source: bool, like: Tensor) -> Tensor:
        """like: [any, heads, head size]"""
        if (layer, is_source) not in self.layers:
            columns = self.source_columns if is_source else self.columns
            shape = len(self.rows), 2, like.shape[1], columns, like.shape[2]
            self.layers[layer, is_source] = like.new_zeros(shape)
        return self.layers[layer, is_source]

    def fill(
        self,
        layer: Hashable,
        rows: slice,
        tokens: Packed,
        k: Tensor,
        v: Tensor,
        is_source: bool = False,
    ) -> None:
        """Stores the prompts of some rows. k, v: [tokens, heads, head size]"""
        prefix, own = slice(tokens.prefix_length), slice(tokens.prefix_length, tokens.count)
        for storage, x in zip(self.storage(layer, is_source, k)[rows].unbind(1), (k, v)):
            if tokens.prefix_length:
                storage[:, :, prefix] = x[prefix].transpose(0, 1)
            storage[tokens.owner[own], :, tokens.positions[own]] = x[own]

    def read(self, layer: Hashable, is_source: bool = False) -> tuple[Tensor, ...]:
        return self.layers[layer, is_source].unbind(1)

    def append(
        self, layer: Hashable, positions: Tensor, k: Tensor, v: Tensor
    ) -> tuple[Tensor, ...]:
        """Stores a step's k, v: [rows, heads, head size]. Returns all keys and values."""
        storage = self.storage(layer, False, k)
        storage[self.rows, :, :, positions] = torch.stack([k, v], 1)
        return storage[:, :, :, : self.end].unbind(1)

    def distances(self, positions: Tensor) -> Tensor:
        """Returns how far each column lies before each row's position: [rows, end]."""
        return positions[:, None] - torch.arange(self.end, device=positions.device)

    def copy_from(self, other: "Cache", count: int, first: int, empties_it: bool) -> None:
        """Overwrites `count` rows, from `first` on, with the first rows of another cache."""
        rows = slice(first, first + count)
        for name in self.layers.keys() - other.layers.keys():
            self.layers[name][rows].zero_()
        for name in list(other.layers):
            # Each layer is freed in turn, so that memory never holds two entire caches.
            old = other.layers.pop(name) if empties_it else other.layers[name]
            new = self.storage(*name, old[:, 0, :, 0])[rows]
            columns = min(old.shape[3], new.shape[3])
            new[:, :, :, :columns] = old[:count, :, :, :columns]
            new[:, :, :, columns:].zero_()

    def move(self, rows: list[int]) -> None:
        """Copies the row `rows[i]` to the row i."""
        if moves := [(new, old) for new, old in enumerate(rows) if new != old]:
            targets, sources = upload(moves, self.rows.device).T
            for storage in self.layers.values():
                storage.index_copy_(0, targets, storage.index_select(0, sources))

    def select(self, rows: list[int]) -> None:
        """Like `move`, but the cache then has exactly that many rows."""
        if len(rows) > len(self.rows):
            indices = upload(rows, self.rows.device)
            for name, storage in self.layers.items():
                self.layers[name] = storage.index_select(0, indices)
        else:
            self.move(rows)
            self.layers = {name: storage[: len(rows)] for name, storage in self.layers.items()}
        self.rows = torch.arange(len(rows), device=self.rows.device)
