"""The record of which fast paths a model may take, and which have passed their checks."""

from collections.abc import Callable, Hashable, Iterable
from textwrap import shorten

import torch
from torch import Tensor

from ..messages import log

# The names in `results.json`.
ATTENTION = "triton_attention"
NF4 = "triton_nf4"
COMPILE = "compile"
TRAINING_GRAPHS = "training_graphs"
DECODING_GRAPHS = "decoding_graphs"

TITLES = {
    ATTENTION: "The Triton kernel for attention",
    NF4: "The Triton kernel for NF4",
    COMPILE: "The compiler",
    TRAINING_GRAPHS: "The CUDA graph for training",
    DECODING_GRAPHS: "The CUDA graph for decoding",
}
DIFFERS = "gives other values"
TOO_LARGE = "does not fit in memory"


class FastPaths:
    """Each fast path has a plain one that computes the same, and takes over if it cannot."""

    def __init__(self, allowed: Iterable[str] = ()) -> None:
        self.allowed = set(allowed)
        self.failed: set[str] = set()
        self.used: set[str] = set()
        self.verdicts: dict[Hashable, bool] = {}

    def is_on(self, name: str) -> bool:
        return name in self.allowed and name not in self.failed

    def give_up(self, name: str, cause: str | Exception) -> None:
        if isinstance(cause, torch.OutOfMemoryError):
            cause = TOO_LARGE
        elif isinstance(cause, Exception):
            paragraph = " ".join(str(cause).strip().partition("\n\n")[0].split())
            cause = f"fails ({type(cause).__name__}: {shorten(paragraph, 300)})"
        if name not in self.failed:
            log.warning(f"{TITLES[name]} {cause}, so plain PyTorch takes over.")
        self.failed.add(name)

    def uses_kernel(self, name: str, variant: Hashable, agrees: Callable[[], bool | None]) -> bool:
        """Returns whether to use a kernel. `agrees` checks it, or gives None if it cannot tell.

        Each variant is a program of its own, and keeps its verdict when another one fails:
        activation checkpointing must repeat a pass in the same way.
        """
        if name not in self.allowed:
            return False
        if (name, variant) not in self.verdicts:
            try:
                verdict = agrees()
            except torch.OutOfMemoryError:
                raise  # the caller tries a smaller batch
            except Exception as error:
                self.give_up(name, error)
                verdict = False
            if verdict is None:
                return False
            if not verdict:
                self.give_up(name, DIFFERS)
            self.verdicts[name, variant] = verdict
        if self.verdicts[name, variant]:
            self.used.add(name)
        return self.verdicts[name, variant]


def distance(found: Tensor, expected: Tensor) -> float:
    return float((found.detach().double() - expected.detach().double()).norm())


def is_near(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Compares the difference's norm with that of `expected`. A NaN is near nothing."""
    return distance(found, expected) <= tolerance * float(expected.detach().double().norm())


def are_finite(tensors: Iterable[Tensor]) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in tensors)
