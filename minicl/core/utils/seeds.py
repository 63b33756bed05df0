"""Seeding. Each random choice has its own stream, so none depends on what ran before it.

A stream is named by its `purpose`, such as `(seed, "order", task, epoch)`.
"""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_generators_in_use = threading.RLock()  # the global generators are shared by all threads


def derive_seed(*purpose: int | str) -> int:
    """Hash the arguments into a 63-bit seed."""
    return int.from_bytes(hashlib.sha256(repr(purpose).encode()).digest()[:8], "big") >> 1


def shuffled(count: int, *purpose: int | str) -> list[int]:
    """Return a random permutation of `range(count)`."""
    # Python guarantees the same results across versions for random(), but not for shuffle().
    stream = random.Random(derive_seed(*purpose))
    return sorted(range(count), key=lambda _: stream.random())


def sample(count: int, limit: int | None, *purpose: int | str) -> list[int]:
    """Return at most `limit` random indices below `count`, in ascending order."""
    if limit is None or count <= limit:
        return list(range(count))
    return sorted(shuffled(count, *purpose)[:limit])


def gpus_of(device: torch.device) -> list[int]:
    return [device.index] if device.type == "cuda" else []


@contextmanager
def forked(device: torch.device) -> Iterator[None]:
    """Keep other threads from torch's global generators, and restore them on exit."""
    with _generators_in_use, torch.random.fork_rng(gpus_of(device)):
        mode = torch.get_deterministic_debug_mode()  # an error in attention can leave it on
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode(mode)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of torch, numpy and Python, and restore them on exit."""
    with forked(device):
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        torch.default_generator.manual_seed(seed)
        for index in gpus_of(device):
            torch.cuda.default_generators[index].manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
