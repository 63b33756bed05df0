"""Every random choice has its own stream, named by its purpose, so none depends on what ran before it."""

import hashlib
import random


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
