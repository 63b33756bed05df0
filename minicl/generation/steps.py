"""Run the decoding steps of a batch whose prompts are already in the cache."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..models.cache import Cache
from ..models.layers import Backbone
from ..models.packing import upload

# Capturing a graph costs several steps, which short answers such as labels would not earn back.
STEPS_BEFORE_CAPTURE = 4


class Steps:
    """Runs decoding steps eagerly, and removes finished rows from the batch."""

    def __init__(self, backbone: Backbone, gates: Tensor | None, cache: Cache) -> None:
        self.backbone = backbone
        self.gates = gates
        self.cache = cache

    def take(self, tokens: Tensor) -> Tensor:
        """Decodes one token per row: [rows] -> [rows, width]."""
        hidden = self.backbone.step(tokens, self.gates, self.cache)
        self.cache.steps += 1
        return hidden

    def select(self, rows: list[int]) -> None:
        if rows != list(range(len(self.cache.lengths))):
            indices = self.cache.select(rows)
            self.gates = None if self.gates is None else self.gates[indices]


class GraphedSteps(Steps):
    """Replays the decoding step as a CUDA graph.

    Shapes and addresses must not change, so finished rows keep running and are ignored.
    """

    def __init__(self, backbone: Backbone, gates: Tensor | None, cache: Cache) -> None:
        super().__init__(backbone, gates, cache)
        self.tokens = torch.zeros_like(cache.lengths)
        self.alive = torch.arange(len(self.tokens), device=self.tokens.device)
        self.step: Callable[[], Tensor] = partial(backbone.step, self.tokens, gates, cache)
        self.taken = 0  # as `cache.steps`, which is on the device

    def take(self, tokens: Tensor) -> Tensor:
        self.tokens[self.alive] = tokens
        if self.taken == STEPS_BEFORE_CAPTURE:
            self.step = capture_graph(self.step, tokens.device)
        hidden = self.step()[self.alive]
        self.cache.steps += 1
        self.taken += 1
        return hidden

    def select(self, rows: list[int]) -> None:
        self.alive = self.alive[upload(rows, self.alive.device)]


def capture_graph(work: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Returns a function that replays `work` as a CUDA graph, or `work` on other devices."""
    if device.type != "cuda":
        return work
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # Warm up, so that one-time allocations happen before the capture. The first replay
            # overwrites what this writes to the cache.
            work()
        torch.cuda.current_stream().wait_stream(stream)
        # The caller's other threads may use the GPU meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            output = work()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
