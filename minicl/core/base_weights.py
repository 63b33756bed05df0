"""Notice, save and restore changes that a method's hooks make to the frozen base weights."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from .messages import MiniclError

SLICE = 1 << 22  # elements


def checksum(weight: Tensor) -> int:
    """Hash a tensor's bits where it lies. Version counters miss changes made through `.data`."""
    weight = weight.to_local() if hasattr(weight, "to_local") else weight  # under sharding
    bits = weight.detach().reshape(-1).view(torch.int16 if weight.itemsize > 1 else torch.uint8)
    # The factors differ by position, so that moved or opposite changes do not cancel.
    factors = torch.arange(1, min(len(bits), SLICE) + 1, device=bits.device)
    sums = [(part * factors[: len(part)]).sum() for part in bits.split(SLICE)]
    return hash(tuple(torch.stack(sums).tolist()))


class BaseWeights:
    """`load_original` reads the model's files again, to undo a change."""

    def __init__(
        self,
        backbone: nn.Module,
        load_original: Callable[[], nn.Module],
        is_watched: bool,
        is_sharded: bool,
    ) -> None:
        self.backbone, self.load_original, self.is_sharded = backbone, load_original, is_sharded
        weights = backbone.named_parameters() if is_watched else ()
        self.checksums = {name: (len(weight), checksum(weight)) for name, weight in weights}

    def changed(self) -> dict[str, Tensor]:
        """Return the weights that differ from the model's files, ignoring added vocabulary rows."""
        found = {}
        for name, (rows, expected) in self.checksums.items():
            weight = self.backbone.get_parameter(name).detach()
            if len(weight) > rows:
                weight = weight[:rows]
            if checksum(weight) != expected:
                found[name] = weight
        if found and self.is_sharded:
            raise MiniclError(
                f"The method changed the base weight {min(found)}, which cannot be saved under "
                "--shard. Drop --shard."
            )
        return found

    def state_dict(self) -> dict[str, Tensor]:
        return {name: weight.to("cpu", copy=True) for name, weight in self.changed().items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Set these weights, and give all others their original values."""
        values = dict(state)
        if stale := self.changed().keys() - state.keys():
            original = self.load_original()
            values |= {name: original.get_parameter(name) for name in stale}
        for name, value in values.items():
            self.backbone.get_parameter(name).detach()[: len(value)].copy_(value)
