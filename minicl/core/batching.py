"""Divide work into batches that fit in memory, and among the processes."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import TypeVar

import torch

from .messages import progress, warn
from .models.tokens import Pair
from .network import Network

T = TypeVar("T")
STAND_IN = Pair([0], [0])  # what a sharded process computes when it has no example of its own


def micro_batches(
    network: Network,
    pairs: Sequence[Pair],
    task: int | None,
    all_tokens: bool = False,
    most_rows: int | None = None,
) -> list[list[int]]:
    """Split this process's share of the pairs into lists of indices, within the token budget."""
    lengths = [len(pair.prompt) + len(pair.answer) for pair in pairs]
    mine = network.dist.share(sorted(range(len(pairs)), key=lengths.__getitem__))
    shared = 0  # leading tokens that are computed once for all rows
    if mine and not all_tokens and not network.backbone.is_encoder_decoder:
        stride = 1 + len(mine) // 256  # a sample is enough for an estimate
        prompts = [pairs[index].prompt for index in mine[::stride]]
        shared = network.backbone.shareable(prompts, network.gates(prompts, task))
        shared = min(shared, lengths[mine[0]] - 1)
    shared -= shared // 8  # each row still keeps its own copy of the prefix's keys and values
    budget = max(network.token_budget - shared, network.token_budget // 2)
    groups = grouped(network, [lengths[index] - shared for index in mine], budget, most_rows)
    return [[mine[place] for place in group] for group in groups]


def in_lockstep(network: Network, batches: Sequence[T], stand_in: T) -> Iterator[tuple[T, bool]]:
    """Yield each batch and whether it is real. Sharded processes need equally many passes."""
    rounds = network.dist.all_max(len(batches)) if network.is_sharded else len(batches)
    for batch in batches:
        yield batch, True
    for _ in range(len(batches), max(rounds, 1)):
        yield stand_in, False


def own_passes(
    network: Network,
    pairs: Sequence[Pair],
    task: int | None,
    all_tokens: bool = False,
    most_rows: int | None = None,
    stand_in: Pair = STAND_IN,
) -> list[tuple[list[Pair], bool]]:
    """Return the pairs of each of this process's forward passes, and whether they count."""
    batches = micro_batches(network, pairs, task, all_tokens, most_rows)
    return list(in_lockstep(network, [[pairs[i] for i in batch] for batch in batches], [stand_in]))


def map_pairs(
    network: Network,
    work: Callable[[list[Pair]], Sequence[T]],
    pairs: Sequence[Pair],
    task: int | None,
) -> list[T]:
    """Return `work`'s result for each pair, on all processes."""
    return mapped(
        network,
        lambda indices: work([pairs[index] for index in indices] or [STAND_IN]),
        lambda: micro_batches(network, pairs, task),
        "reading",
    )


def map_batches(
    network: Network,
    work: Callable[[list[int]], Sequence[T]],
    lengths: Sequence[int],
    budget: int,
    description: str,
    most_rows: int | None = None,
) -> list[T]:
    """Return `work`'s result for each item. It gets a batch of indices, longest first.

    It may get none, and must then run the model on `STAND_IN`.
    """
    mine = network.dist.share(sorted(range(len(lengths)), key=lengths.__getitem__))

    def batches() -> list[list[int]]:
        groups = grouped(network, [lengths[index] for index in mine], budget, most_rows)
        return [[mine[place] for place in group] for group in groups]

    return mapped(network, work, batches, description)


def mapped(
    network: Network,
    work: Callable[[list[int]], Sequence[T]],
    make_batches: Callable[[], list[list[int]]],
    description: str,
) -> list[T]:
    def compute() -> list[tuple[int, T]]:
        batches, found = make_batches(), list[tuple[int, T]]()
        with progress(None, description, total=sum(map(len, batches)), delay=2) as bar:
            for indices, _ in in_lockstep(network, batches, []):
                found += zip(indices, work(indices))
                bar.update(len(indices))
        return found

    with network.adapters.lora.unchanging():
        found = network.dist.all_gather(retrying(network, compute))
    return [value for _, value in sorted(chain.from_iterable(found))]


def grouped(
    network: Network, lengths: Sequence[int], budget: int, most_rows: int | None = None
) -> list[list[int]]:
    """Group indices by length, longest first, so that rows * longest fits the budget."""
    budget = int(min(budget, network.token_limit))  # which `retrying` may have set
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    groups = []
    start = 0
    while start < len(order):
        left, longest = len(order) - start, lengths[order[start]]
        rows = max(1, min(budget // longest, most_rows or left))
        group_count = math.ceil(left / rows)
        rows = math.ceil(left / group_count)  # even sizes: a tiny last group would run slowly
        groups.append(order[start : start + rows])
        start += rows
        if rows > 1:
            network.largest_batch = max(network.largest_batch, rows * longest)
    return groups


def retrying(network: Network, compute: Callable[[], T], lowers_budget: bool = False) -> T:
    """Repeat a pass with batches of half the size, until it fits in memory.

    With `lowers_budget`, later passes keep the smaller size. The pass must not communicate, so
    that one process can repeat it while the others wait.
    """
    limit, largest = network.token_limit, network.largest_batch
    is_first = True
    try:
        while True:
            network.largest_batch = 0
            try:
                return compute()
            except torch.OutOfMemoryError:
                may_fit_now = network.tuning.make_room() and is_first
                # Sharded passes run in lockstep, and a single example cannot be split.
                if network.is_sharded or not (network.largest_batch or may_fit_now):
                    raise
            is_first, half = False, network.largest_batch // 2
            if may_fit_now:
                continue
            if lowers_budget:
                network.token_budget = half
                warn(f"Out of memory. Repeating the step with --token-budget {half}.")
            else:
                network.token_limit = half
                warn("Out of memory. Repeating a pass with smaller batches.")
    finally:
        network.token_limit, network.largest_batch = limit, largest
