"""Packed batches: sequences are concatenated without padding."""

import os
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .tokens import Sequences

# How many filler tokens a batch gets: none, a few, or enough that many batches share their shapes.
Sizes = Literal["exact", "bucketed", "fixed"]
FIXED_ROWS = 8  # with fixed sizes, the number of rows is a multiple of this


def upload(values: Any, device: torch.device) -> Tensor:
    """Copies numbers or an array to `device`, without waiting for the GPU's queued work."""
    return torch.from_numpy(np.asarray(values)).to(device, non_blocking=True)


def bucket(count: int, least_step: int = 8, per_doubling: int = 16) -> int:
    """Rounds `count` up to one of a few sizes: `per_doubling` of them between two powers of 2."""
    step = max(least_step, (1 << count.bit_length()) // (2 * per_doubling))
    return count + -count % step


def filled(count: int, sizes: Sizes, device: torch.device, are_answers: bool = False) -> int:
    """Returns a number of tokens together with their fillers."""
    if sizes == "exact":
        return count
    if sizes == "fixed":  # each new shape would need a CUDA graph
        return bucket(count, 256 if are_answers else 128, 8)
    # Each new shape would fragment the heap, and on a CPU it would compile a kernel too.
    return bucket(count) if device.type == "cpu" else min(bucket(count), count + -count % 64)


class Packed:
    """A prefix that all sequences share, the rest of each sequence, and then fillers.

    Fillers are copies of a real token that belong to no sequence, and whose outputs are unused.
    """

    def __init__(
        self,
        sequences: Sequences,
        device: torch.device,
        sizes: Sizes = "exact",
        prefix_length: int = 0,
        are_answers: bool = False,
        longest: int = 0,
    ) -> None:
        """With fixed sizes, `longest` is the length of a sequence that other batches may have."""
        parts = [sequences[0][:prefix_length], *(x[prefix_length:] for x in sequences)]
        lengths = np.array([len(part) for part in parts])
        starts = np.append(0, lengths.cumsum())
        self.prefix_length = prefix_length
        self.lengths = lengths[1:]  # of each row, without the prefix
        self.count = int(starts[-1])
        self.bound = bucket(max(longest, *map(len, sequences)), 128, 2)  # on a sequence's length
        self.width = self.bound if sizes == "fixed" else int(self.lengths.max())  # of a bias

        ids = np.fromiter(chain.from_iterable(parts), np.int64, self.count)
        part = np.arange(len(parts)).repeat(lengths)
        positions = np.arange(self.count) - starts[part] + prefix_length * (part > 0)
        tokens = np.stack([ids, np.maximum(part - 1, 0), positions])  # to need only one upload
        fillers = filled(self.count, sizes, device, are_answers) - self.count
        self.may_have_fillers = fillers > 0 or sizes == "fixed"
        tokens = np.concatenate([tokens, tokens[:, prefix_length, None].repeat(fillers, 1)], 1)
        self.tokens = upload(tokens, device)
        self.ids, self.owner, self.positions = self.tokens
        if sizes == "fixed":  # the further rows are empty
            starts = np.pad(starts, (0, -len(sequences) % FIXED_ROWS), "edge")
        self.starts = upload(starts.astype(np.int32), device)  # of the prefix and rows, and the end


@dataclass
class Inputs:
    """A batch as a backbone takes it.

    With fixed sizes, a pass that uses the attention kernel depends only on `tensors` and `shapes`.
    """

    tokens: Packed
    source: Packed | None = None  # an encoder's tokens
    wanted: Tensor | None = None  # the indices of the tokens whose states are returned
    all_tokens: bool = False  # whether even the last block must compute the others

    @property
    def outputs(self) -> int:
        """The number of states that a pass returns, of which the last may be fillers."""
        return len(self.tokens.ids if self.wanted is None else self.wanted)

    def tensors(self) -> list[Tensor]:
        found = [] if self.wanted is None else [self.wanted]
        for packed in filter(None, (self.tokens, self.source)):
            found += [packed.tokens, packed.starts]
        return found

    def shapes(self) -> tuple[Any, ...]:
        bounds = [packed.bound for packed in (self.tokens, self.source) if packed]
        return *bounds, *(tensor.shape for tensor in self.tensors())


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
    common = os.path.commonprefix([list(sequence) for sequence in sequences])  # type: ignore[type-var]
    return min(len(common), min(map(len, sequences)) - 1)
