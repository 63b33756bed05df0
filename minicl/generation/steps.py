"""The decoding steps of one batch, after its prompts are in the cache."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..models.cache import Cache
from ..models.layers import Backbone


class Steps:
    """Finished rows leave the batch."""

    def __init__(self, backbone: Backbone, gates: Tensor | None, cache: Cache) -> None:
        self.backbone, self.gates, self.cache = backbone, gates, cache

    def take(self, tokens: Tensor) -> Tensor:
        """[rows] -> [rows, width]"""
        hidden = self.backbone.step(tokens, self.gates, self.cache)
        self.cache.steps += 1
        return hidden

    def select(self, rows: Tensor) -> None:
        self.cache.select(rows)
        self.gates = None if self.gates is None else self.gates[rows]


class GraphedSteps(Steps):
    """No shape or address changes, so a CUDA graph can replay the step. Finished rows run on, unread."""

    def __init__(self, backbone: Backbone, gates: Tensor | None, cache: Cache) -> None:
        super().__init__(backbone, gates, cache)
        self.tokens = tokens = torch.zeros_like(cache.lengths)
        self.alive = torch.arange(len(tokens), device=tokens.device)
        self.replay = captured(lambda: backbone.step(tokens, gates, cache), tokens.device)

    def take(self, tokens: Tensor) -> Tensor:
        self.tokens[self.alive] = tokens
        hidden = self.replay()[self.alive]
        self.cache.steps += 1
        return hidden

    def select(self, rows: Tensor) -> None:
        self.alive = self.alive[rows]


def captured(work: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    if device.type != "cuda":
        return work
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()  # what is allocated once must exist before the capture; the first step overwrites what this wrote
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        output = work()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
