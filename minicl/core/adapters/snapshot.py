"""An in-memory copy of the adapters, for rolling back after an error."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from .lora import LoRA
from .state import MethodState


@contextmanager
def undone_on_error(restore: Callable[[], None]) -> Iterator[None]:
    """Call `restore`, which a `snapshot` method has returned, if the block raises an exception."""
    try:
        yield
    except BaseException:
        restore()
        raise


class Snapshot:
    """The branches, the method and the given base model weights, as they are now.

    Parameters are restored in place, so an optimiser that holds them stays valid.
    """

    def __init__(self, lora: LoRA, state: MethodState, base_weights: Iterable[Tensor]) -> None:
        self.lora = lora
        self.task_count = lora.task_count
        self.reopened = lora.reopened
        self.stacks = [(each.old_A.clone(), each.old_B.clone(), each.A, each.B) for each in lora]

        self.weights: list[Tensor] = [*state.method.parameters(), *lora.parameters()]
        self.values = [weight.detach().clone() for weight in self.weights]
        for weight in base_weights:  # too large for a second copy on the GPU
            self.weights.append(weight)
            self.values.append(weight.detach().to("cpu", copy=True))
        self.requires_grad = [weight.requires_grad for weight in self.weights]

        self.state = state
        self.replayed = state.replayed
        not_copied = {id(weight): weight for weight in self.weights}
        self.method_copy = copy.deepcopy(state.method, not_copied)

    def restore(self) -> None:
        """Roll back to the snapshot. A snapshot can be restored once."""
        restore_attributes(self.state.method, self.method_copy)
        self.state.replayed = self.replayed

        self.lora.task_count = self.task_count
        self.lora.reopened = self.reopened
        for branches, (old_A, old_B, A, B) in zip(self.lora, self.stacks):
            branches.A, branches.B = A, B
            # `Module.to` may have moved the parameters in place since.
            branches.old_A, branches.old_B = old_A.to(A.device), old_B.to(B.device)

        for weight, value, requires_grad in zip(self.weights, self.values, self.requires_grad):
            weight.detach().copy_(value)
            weight.requires_grad_(requires_grad)
            weight.grad = None


def restore_attributes(module: nn.Module, saved: nn.Module) -> None:
    """Give `module` the attributes of `saved`, an earlier copy of it, and remove all others."""
    for name in list(vars(module)):
        object.__delattr__(module, name)
    # `nn.Module.__setattr__` is bypassed, because its own tables are among the attributes.
    for name, value in vars(saved).items():
        object.__setattr__(module, name, value)
