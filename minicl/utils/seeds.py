"""Every random choice has its own stream, named by its purpose, so none depends on what ran before it."""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_generators_in_use = threading.RLock()  # the global generators are shared by all threads


def derive_seed(*purpose: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(purpose).encode()).digest()[:8], "big") >> 1


def shuffled(count: int, *purpose: int | str) -> list[int]:
    # Of Python's generator, only random() is promised to stay the same between versions.
    stream = random.Random(derive_seed(*purpose))
    return sorted(range(count), key=lambda _: stream.random())


def sample(count: int, limit: int | None, *purpose: int | str) -> list[int]:
    """At most `limit` of the indices below `count`, in rising order."""
    if limit is None or count <= limit:
        return list(range(count))
    return sorted(shuffled(count, *purpose)[:limit])


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the global generators of torch, numpy and Python, and afterwards leaves them as they were."""
    gpus = [device.index] if device.type == "cuda" else []
    with _generators_in_use, torch.random.fork_rng(gpus):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        torch.default_generator.manual_seed(seed)
        for index in gpus:
            torch.cuda.default_generators[index].manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
