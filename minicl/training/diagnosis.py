"""Finding out why a task would not train, or why a number is not finite."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..engine.network import Network
from ..messages import MiniclError
from ..models.packing import Pair


def first_not_finite(tensors: Mapping[str, Tensor]) -> str | None:
    return next(
        (name for name, tensor in tensors.items() if not bool(tensor.isfinite().all())), None
    )


def first_bad_tensor(network: Network, compute: Callable[[], Any]) -> str:
    """Runs `compute`, a forward and backward pass, once more while watching every layer."""
    adapters = network.adapters
    if name := first_not_finite(adapters.state_dict()):
        return name
    found: list[str] = []

    def watch(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if not found and isinstance(output, Tensor) and not bool(output.isfinite().all()):
            weight = first_not_finite(dict(module.named_parameters(name, recurse=False)))
            found.append(weight or f"the output of {name or 'the backbone'}")

    modules = [*adapters.method.named_modules(prefix="method"), *network.backbone.named_modules()]
    hooks = [module.register_forward_hook(partial(watch, name)) for name, module in modules]
    try:
        compute()
    finally:
        for hook in hooks:
            hook.remove()
    if not bool(adapters.penalty().isfinite()):
        found.append("the method's penalty")
    if names := [name for names in network.dist.all_gather(found) for name in names]:
        return names[0]
    gradients = {
        name: weight.grad
        for name, weight in adapters.trainable().items()
        if weight.grad is not None
    }
    return f"the gradient of {name}" if (name := first_not_finite(gradients)) else "the loss"


def check_before_task(
    network: Network,
    name: str,
    pairs: Sequence[Pair],
    task: int,
    loss_of: Callable[[Sequence[Pair]], Tensor],
) -> None:
    """One forward and backward pass that changes nothing. Every process runs the same examples."""
    adapters = network.adapters
    weights = adapters.trainable()

    def fail(cause: str) -> MiniclError:
        return MiniclError(
            f"The check before task {name!r} failed: {cause}. The task was not trained."
        )

    def compute() -> Tensor:
        for weight in weights.values():
            weight.grad = None
        loss = loss_of(pairs) / sum(len(pair.answer) for pair in pairs) + adapters.penalty()
        if not loss.requires_grad:
            raise fail(
                "no gradient reaches the adapters, since the loss depends on no trainable weight"
            )
        loss.backward()
        return loss

    gates = network.gates([pair.prompt for pair in pairs], task)
    if gates is not None and not bool(gates[:, min(task, gates.shape[1] - 1)].any()):
        zeros = [
            name
            for name, weight in weights.items()
            if name.startswith("method.") and not bool(weight.any())
        ]
        raise fail(
            "the new branch's gate is 0"
            + (f", and the weights {', '.join(zeros)} are all 0" if zeros else "")
        )
    loss = compute()
    gradients = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
    if not bool(loss.isfinite()) or first_not_finite(gradients):
        raise fail(f"the first tensor that is not finite is {first_bad_tensor(network, compute)}")
    if unreached := [name for name in weights if name not in gradients]:
        raise fail(f"no gradient reaches {unreached[0]}")
    # Of a new branch only B has a gradient at first, and a penalty alone would give A one.
    moving = [
        gradient for name, gradient in gradients.items() if not name.endswith(".A")
    ] or gradients.values()
    if loss > 0 and not any(bool(gradient.any()) for gradient in moving):
        raise fail("the adapters' gradients are all 0")


def checksum(weights: Sequence[Tensor]) -> float:
    """Changes when a weight does, and is finite only if all are."""
    return float(torch.stack([weight.sum(dtype=torch.float64) for weight in weights]).sum())
