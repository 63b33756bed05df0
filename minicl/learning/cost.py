"""Measure what a stage costs: its time and its peak memory."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from ..core.network import Network


class Stopwatch:
    def __init__(self, elapsed: float) -> None:
        self.started = time.perf_counter() - elapsed

    def seconds(self) -> float:
        return time.perf_counter() - self.started

    @contextmanager
    def paused(self) -> Iterator[None]:
        elapsed = self.seconds()
        yield
        self.started = time.perf_counter() - elapsed


def time_and_memory(network: Network, seconds: float) -> dict[str, float | None]:
    """Return the largest of any process."""
    own = round(seconds, 3), peak_memory(network.device) or 0
    seconds, peak = map(max, zip(*network.dist.all_gather(own)))
    return {"seconds": seconds, "peak_bytes": peak or None}


def peak_memory(device: torch.device) -> int | None:
    """Return the bytes of a GPU's tensors, or on a CPU those of the process, which needs Linux."""
    if device.type != "cpu":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError, IndexError):
        return 1024 * int(re.findall(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())[0])
    return None


def reset_peak_memory() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
