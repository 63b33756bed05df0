"""Support for `torch.compile`.

Attention is not compiled, so the only dynamic sizes are the numbers of tokens and of branches.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, TypeVar

import torch

from ..utils.contexts import temporarily
from .layers import Backbone
from .tokens import Routing

Part = TypeVar("Part", bound=Callable[..., Any])


@cache
def compiled(part: Callable[..., Any]) -> Callable[..., Any]:
    # Otherwise the compiler chooses among kernels that round differently by timing them.
    return torch.compile(part, dynamic=True, options={"deterministic": True})


def can_trace() -> bool:
    """Returns False if `torch.compile` would silently do nothing, as with TORCH_COMPILE_DISABLE."""
    probe = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    return bool(probe(torch.zeros(())))


@contextmanager
def compiled_passes(backbone: Backbone, is_on: bool) -> Iterator[None]:
    """Makes the backbone run the compiled version of its `compilable` methods, if `is_on`."""
    if not is_on:
        yield
        return
    from torch._dynamo import config as dynamo_config
    from torch.fx.experimental import _config as fx_config

    with (
        temporarily(backbone, "is_compiled", True),
        # Floats such as eps are constants. A process may train many models and methods.
        dynamo_config.patch(specialize_float=True, recompile_limit=64),
        # Sizes that happen to be equal in one batch may differ in the next.
        fx_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        yield


def compilable(part: Part) -> Part:
    """Marks a block's method that treats tokens independently. All blocks share its graph."""

    @wraps(part)
    def run(block: Any, routing: Routing, *arguments: Any) -> Any:
        if routing.is_compiled and torch.is_grad_enabled():
            return compiled(part)(block, routing, *arguments)
        return part(block, routing, *arguments)

    return run  # type: ignore[return-value]
