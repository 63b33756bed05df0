"""Run the decoding steps of sequences whose prompts are already in a cache."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.cache import Cache
from ..models.fast_paths import DECODING_GRAPHS
from ..models.packing import bucket, upload
from ..network import Network
from ..tuning import tokens_of

ROOM = 64  # the steps after which a cache must grow
# Capturing a graph costs several steps, which one short answer would not earn back.
STEPS_BEFORE_CAPTURE = 4
# A GPU reads this many bytes in the time that moving to a smaller cache and its graph takes.
MOST_WASTED_BYTES = 3e11


class Steps:
    """Runs decoding steps eagerly, in a cache that has one row for each sequence.

    `places`, [2, sequences], has each one's next position, and the length of its encoder's input.
    """

    def __init__(
        self, network: Network, gates: Tensor | None, cache: Cache, places: np.ndarray
    ) -> None:
        self.network, self.gates, self.cache, self.places = network, gates, cache, places

    def __len__(self) -> int:
        return self.places.shape[1]

    def take(self, tokens: Tensor) -> Tensor:
        """Decodes one token per sequence: [sequences] -> [sequences, width]."""
        if self.places[0].max() >= self.cache.columns:
            self.join([])
        hidden = self.step(tokens)
        self.places = self.places + np.array([[1], [0]])
        return hidden

    def step(self, tokens: Tensor) -> Tensor:
        self.cache.end = int(self.places[0].max()) + 1
        places = upload(self.places, self.network.device)
        return self.network.backbone.step(tokens, places, self.gates, self.cache)

    def select(self, rows: list[int]) -> None:
        """Makes the sequence `rows[i]` the new sequence i."""
        if rows != list(range(len(self))):
            self.places = self.places[:, rows]
            if self.gates is not None:
                self.gates = self.gates[upload(rows, self.network.device)]
            self.select_in_cache(rows)

    def select_in_cache(self, rows: list[int]) -> None:
        self.cache.select(rows)

    def join(self, others: Sequence["Steps"]) -> None:
        """Takes over the sequences of `others`, and makes room for more steps."""
        parts = [self, *others]
        places = np.concatenate([part.places for part in parts], 1)
        position, source_length = places.max(1).tolist()
        cache, first = self.cache_for(places.shape[1], position, source_length), 0
        for part in parts:
            if len(part) and part.cache is not cache:
                is_kept = part.cache in self.network.tuning.caches
                cache.copy_from(part.cache, len(part), first, empties_it=not is_kept)
            first += len(part)
        gates = [part.gates for part in parts if part.gates is not None]
        self.cache, self.places, self.gates = cache, places, torch.cat(gates) if gates else None

    def cache_for(self, rows: int, position: int, source_length: int) -> Cache:
        return Cache(rows, position + ROOM, source_length, self.network.device)


class GraphedSteps(Steps):
    """Replays the decoding step as a CUDA graph, which later batches of a similar size reuse.

    The caches have a few fixed sizes. The rows past the last sequence run too, and are ignored.
    A size follows from the batch alone, so earlier batches cannot change its rounding.
    """

    def __init__(self, network: Network) -> None:
        super().__init__(network, None, Cache(0, 0, 0, network.device), np.zeros((2, 0), np.int64))
        self.is_fixed = False  # false also while a fixed size would exceed the cache's budget
        self.wasted_bytes = 0  # that steps have read, since a cache of half the size would do

    def cache_for(self, rows: int, position: int, source_length: int) -> Cache:
        own_rows, columns, source_columns = self.cache.size
        fits = rows <= own_rows and position < columns and source_length <= source_columns
        if self.is_fixed and fits and self.wasted_bytes <= MOST_WASTED_BYTES:
            return self.cache
        tuning, budget = self.network.tuning, self.network.cache_budget
        size = fixed_size(rows, position, source_length)
        self.is_fixed, self.wasted_bytes = tokens_of(size) <= budget, 0
        if self.is_fixed:
            return tuning.borrow_cache(self, size, budget)
        tuning.release_decoding()
        return super().cache_for(rows, position, source_length)

    def select_in_cache(self, rows: list[int]) -> None:
        if self.is_fixed:
            self.cache.move(rows)
        else:
            self.cache.select(rows)

    def take(self, tokens: Tensor) -> Tensor:
        held = tokens_of(self.cache.size)
        needed = tokens_of(fixed_size(len(self), *self.places.max(1).tolist()))
        if self.is_fixed and 2 * needed <= held:
            self.wasted_bytes += (held - needed) * self.network.backbone.cached_bytes
            if self.wasted_bytes > MOST_WASTED_BYTES:
                self.join([])
        return super().take(tokens)

    def step(self, tokens: Tensor) -> Tensor:
        if not self.is_fixed:
            return super().step(tokens)
        network, cache, lora = self.network, self.cache, self.network.adapters.lora
        idle = len(cache.rows) - len(self)
        tokens = F.pad(tokens, (0, idle))
        places = upload(np.hstack([self.places, np.tile([[0], [1]], idle)]), network.device)
        gates = None if self.gates is None else F.pad(self.gates, (0, 0, 0, idle))

        def work() -> list[Tensor]:
            with lora.unchanging():  # in the graph, so that it follows the weights as they train
                return [network.backbone.step(tokens, places, gates, cache)]

        inputs = [tokens, places] if gates is None else [tokens, places, gates]
        key = cache, len(inputs), lora.is_on
        warm_ups = 1 if network.settings.cuda_graphs else STEPS_BEFORE_CAPTURE
        return network.tuning.decoding.run(key, work, inputs, warm_ups)[0][: len(self)]


def fixed_size(rows: int, position: int, source_length: int) -> tuple[int, int, int]:
    return bucket(rows, 1, 2), bucket(position + ROOM, 64, 4), bucket(source_length, 64, 4)


def joined(network: Network, parts: Sequence[Steps]) -> Steps:
    """Joins sequences in the fastest kind of steps. `select` may then not repeat a row."""
    tuning = network.tuning
    if tuning.fast.is_on(DECODING_GRAPHS) and tuning.is_plain_model(tuning.footprint()):
        parts = [GraphedSteps(network), *parts]
    if len(parts) > 1:
        parts[0].join(parts[1:])
    return parts[0]
