"""Measure what a stage costs: its time, its peak memory and its trained parameters."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from .core.network import Network
from .core.training.trainer import Trainer
from .memory import peak_memory


class Stopwatch:
    def __init__(self) -> None:
        self.start()

    def start(self, elapsed: float = 0.0) -> None:
        self.started = time.perf_counter() - elapsed

    def seconds(self) -> float:
        return time.perf_counter() - self.started

    @contextmanager
    def paused(self) -> Iterator[None]:
        elapsed = self.seconds()
        yield
        self.start(elapsed)


def stage_cost(
    network: Network, trainer: Trainer | None, seconds: float
) -> dict[str, float | None]:
    """Return the cost of a stage. Its time and memory are the largest of any process."""
    weights = trainer.weights.values() if trainer else ()
    own = round(seconds, 3), peak_memory(network.device) or 0
    seconds, peak = map(max, zip(*network.dist.all_gather(own)))
    cost = {"trained_parameters": sum(weight.numel() for weight in weights)}
    if trainer and trainer.training.is_private:  # the others depend on the examples' lengths
        return dict(cost)
    return cost | {"seconds": seconds, "peak_bytes": peak or None}
