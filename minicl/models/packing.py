"""Packed tokens: sequences end to end, with no padding. Only attention regroups them into rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Sequences = Sequence[Sequence[int]]


class Pair(NamedTuple):
    """An example as token ids."""

    prompt: Sequence[int]
    answer: Sequence[int]  # ends in EOS; empty where only generation is wanted


@dataclass
class Routing:
    """The second argument of every projection. The backbone only passes it on; adapters read it."""

    owner: Tensor  # [tokens], the example that each token belongs to
    gates: Tensor | None  # [tokens, any width]
    is_compiled: bool = False

    @classmethod
    def of(
        cls, owner: Tensor, example_gates: Tensor | None, is_compiled: bool = False
    ) -> "Routing":
        return cls(
            owner,
            None if example_gates is None else example_gates.index_select(0, owner),
            is_compiled,
        )


def upload(values: Any, device: torch.device) -> Tensor:
    """From numbers or an array, without waiting for the work that a GPU has queued."""
    return torch.from_numpy(np.asarray(values)).to(device, non_blocking=True)


def bucket(count: int) -> int:
    """The next of a few fixed sizes. Each new shape costs a kernel, and leaves holes in the heap."""
    step = max(8, 1 << max(0, count.bit_length() - 5))
    return count + -count % step


class Packed:
    """After the `count` real tokens come `fillers` copies of the first, which nothing reads."""

    def __init__(self, sequences: Sequences, device: torch.device, fillers: int = 0) -> None:
        lengths = np.array([len(sequence) for sequence in sequences])
        self.rows, self.width, self.count = len(lengths), int(lengths.max()), int(lengths.sum())
        self.is_full = bool(lengths.min() == self.width) and not fillers
        real = np.arange(self.width) < lengths[:, None]  # [rows, width]
        ids = np.fromiter(chain.from_iterable(sequences), np.int64, self.count)
        tokens = np.stack([ids, *real.nonzero(), real.ravel().nonzero()[0]])
        tokens = np.concatenate([tokens, tokens[:, :1].repeat(fillers, 1)], 1)
        self.ids, self.owner, self.positions, self.cell_of_token = upload(tokens, device)
        self.real = upload(real, device)
        self.token_of_cell = upload(
            real.cumsum() - 1, device
        )  # padding repeats its row's last token

    def pad(self, x: Tensor, size: int) -> Tensor:
        """[tokens, heads * size] -> [rows, heads, width, size]. Attention must mask or drop the padding."""
        if not self.is_full:
            x = x.index_select(0, self.token_of_cell)
        return x.view(self.rows, self.width, -1, size).transpose(1, 2)

    def unpad(self, x: Tensor) -> Tensor:
        """[rows, heads, width, size] -> [tokens, heads * size]"""
        x = x.transpose(1, 2).reshape(self.rows * self.width, -1)
        return x if self.is_full else x.index_select(0, self.cell_of_token)


class Tree:
    """Answers with their common starts merged. Node 0 is the prompt's end, and each other node is a token."""

    def __init__(self, answers: Sequences, device: torch.device) -> None:
        nodes: dict[tuple[int, ...], int] = {(): 0}
        edges: dict[tuple[int, int], int] = {}  # (node, the token after it) -> its number
        paths = []
        for answer in map(tuple, answers):
            starts = [nodes.setdefault(answer[:place], len(nodes)) for place in range(len(answer))]
            paths.append([edges.setdefault(edge, len(edges)) for edge in zip(starts, answer)])
        self.tokens = [start[-1] for start in nodes if start]  # of the nodes after the first
        self.depths = torch.tensor([len(start) for start in nodes], device=device)
        self.edge_nodes, self.edge_tokens = torch.tensor(list(edges), device=device).T
        self.sees = torch.zeros(
            len(nodes), len(nodes), dtype=torch.bool
        )  # itself and its ancestors
        for start, node in nodes.items():
            self.sees[node, [nodes[start[:place]] for place in range(len(start) + 1)]] = True
        self.paths = torch.zeros(len(edges), len(paths))  # [edges, answers]
        for number, path in enumerate(paths):
            self.paths[path, number] = 1
        self.sees, self.paths = self.sees.to(device), self.paths.to(device)


def shared_prefix(sequences: Sequences) -> int:
    """How many leading tokens all have in common, leaving each at least one of its own."""
    first, last = min(sequences), max(sequences)  # type: ignore[type-var]
    limit = min(map(len, sequences)) - 1
    return next((index for index in range(limit) if first[index] != last[index]), limit)


def group_by_length(
    lengths: Sequence[int], budget: int, most_rows: int | None = None
) -> list[list[int]]:
    """Indices in groups of similar length, longest first, each with rows * longest within the budget."""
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
