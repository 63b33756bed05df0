"""`--compile`. Attention stays outside, so the only sizes that change are the numbers of tokens and of branches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, TypeVar

import torch

from ..messages import warn
from .layers import Backbone
from .packing import Routing

Part = TypeVar("Part", bound=Callable[..., Any])


@cache
def compiled(part: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(part, dynamic=True)


def has_compiler(device: torch.device) -> bool:
    try:
        compiled(torch.sin)(torch.ones(2, device=device))
    except RuntimeError as error:
        warn(
            f"torch cannot compile here, so training goes on without --compile. {str(error).splitlines()[0]}"
        )
        return False
    return True


@contextmanager
def compiled_passes(backbone: Backbone, is_on: bool) -> Iterator[None]:
    if not is_on:
        yield
        return
    from torch._dynamo import config as tracing
    from torch.fx.experimental import _config as shapes

    backbone.is_compiled = True
    try:
        # Floats such as eps are constants, and sizes that happen to be equal in one batch may differ in the next.
        with tracing.patch(specialize_float=True), shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            yield
    finally:
        backbone.is_compiled = False


def compilable(part: Part) -> Part:
    """For the method of a block that treats each token alone. All blocks share its compiled code."""

    @wraps(part)
    def run(block: Any, routing: Routing, *arguments: Any) -> Any:
        return (compiled(part) if routing.is_compiled and torch.is_grad_enabled() else part)(
            block, routing, *arguments
        )

    return run  # type: ignore[return-value]
