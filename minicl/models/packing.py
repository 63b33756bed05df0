"""Packed batches: sequences are concatenated without padding, and only attention pads them."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .tokens import Pair, Routing, Sequences  # noqa: F401 (users' methods import these from here)


def upload(values: Any, device: torch.device) -> Tensor:
    """Copies numbers or an array to `device`, without waiting for the GPU's queued work."""
    return torch.from_numpy(np.asarray(values)).to(device, non_blocking=True)


def bucket(count: int) -> int:
    """Rounds `count` up to one of a few fixed sizes.

    Each new shape would compile a kernel and fragment the heap.
    """
    step = max(8, 1 << max(0, count.bit_length() - 5))
    return count + -count % step


class Packed:
    """Concatenated sequences, with the indices that convert to and from a padded [rows, width].

    The `count` real tokens are followed by `fillers` copies of the first, whose outputs are unused.
    """

    def __init__(self, sequences: Sequences, device: torch.device, fillers: int = 0) -> None:
        lengths = np.array([len(sequence) for sequence in sequences])
        self.rows = len(lengths)
        self.width = int(lengths.max())
        self.count = int(lengths.sum())
        self.is_full = bool(lengths.min() == self.width) and not fillers
        real = np.arange(self.width) < lengths[:, None]  # [rows, width]
        ids = np.fromiter(chain.from_iterable(sequences), np.int64, self.count)
        owner, positions = real.nonzero()
        cells = real.ravel().nonzero()[0]
        tokens = np.stack([ids, owner, positions, cells])  # stacked, to need only one upload
        tokens = np.concatenate([tokens, tokens[:, :1].repeat(fillers, 1)], 1)
        self.ids, self.owner, self.positions, self.cell_of_token = upload(tokens, device)
        self.real = upload(real, device)
        # A padding cell repeats the last token of its row.
        self.token_of_cell = upload(real.cumsum() - 1, device)

    def pad(self, x: Tensor, size: int) -> Tensor:
        """[tokens, heads * size] -> [rows, heads, width, size]. The caller must mask padding."""
        if not self.is_full:
            x = x.index_select(0, self.token_of_cell)
        return x.view(self.rows, self.width, -1, size).transpose(1, 2)

    def pad_apart(self, x: Tensor, count: int, size: int) -> list[Tensor]:
        """Pads `count` tensors that lie side by side in x, as `pad` does."""
        if not self.is_full:
            x = x.index_select(0, self.token_of_cell)
        parts = x.view(self.rows, self.width, count, -1, size).unbind(2)
        return [part.transpose(1, 2) for part in parts]

    def unpad(self, x: Tensor) -> Tensor:
        """[rows, heads, width, size] -> [tokens, heads * size]"""
        x = x.transpose(1, 2).reshape(self.rows * self.width, -1)
        return x if self.is_full else x.index_select(0, self.cell_of_token)


class Tree:
    """A prefix tree of answers. Node 0 is the end of the prompt, and every other node is a token.

    An edge is a node together with a token that follows it in some answer.
    """

    def __init__(self, answers: Sequences, device: torch.device) -> None:
        nodes: dict[tuple[int, ...], int] = {(): 0}  # prefix -> index
        edges: dict[tuple[int, int], int] = {}  # (node, next token) -> index
        paths = []
        for answer in map(tuple, answers):
            path = []
            for position, token in enumerate(answer):
                node = nodes.setdefault(answer[:position], len(nodes))
                path.append(edges.setdefault((node, token), len(edges)))
            paths.append(path)
        self.tokens = [prefix[-1] for prefix in nodes if prefix]  # of all nodes but the first
        self.depth = max(map(len, answers))
        self.depths = upload([len(prefix) for prefix in nodes], device)
        self.edge_nodes, self.edge_tokens = upload(list(edges), device).T

        # A node attends to itself and its ancestors, and its parent comes before it.
        mask = np.eye(len(nodes), dtype=bool)
        for prefix, node in nodes.items():
            mask[node] |= mask[nodes[prefix[:-1]]]
        is_on_path = np.zeros((len(edges), len(paths)), np.float32)
        for index, path in enumerate(paths):
            is_on_path[path, index] = 1
        self.attention_mask = upload(mask, device)  # [nodes, nodes]
        self.paths = upload(is_on_path, device)  # [edges, answers]


def shared_prefix(sequences: Sequences) -> int:
    """Returns the length of the common prefix, leaving every sequence at least one more token."""
    first, last = min(sequences, key=list), max(sequences, key=list)  # they may be arrays too
    limit = min(map(len, sequences)) - 1
    for index in range(limit):
        if first[index] != last[index]:
            return index
    return limit


def group_by_length(
    lengths: Sequence[int], budget: int, most_rows: int | None = None
) -> list[list[int]]:
    """Groups indices by length, longest first, so that rows * longest fits the budget."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    groups = []
    start = 0
    while start < len(order):
        left = len(order) - start
        rows = max(1, min(budget // lengths[order[start]], most_rows or left))
        group_count = math.ceil(left / rows)
        rows = math.ceil(left / group_count)  # even sizes: a tiny last group would run slowly
        groups.append(order[start : start + rows])
        start += rows
    return groups
