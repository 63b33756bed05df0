"""Give projections that share one product a single pair of products for their branches too."""

from collections import defaultdict
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.tokens import Routing
from .lora import LoRA, add_low_rank

# Fusing multiplies by blocks of zeros too, which costs too much beyond this total rank.
MOST_FUSED_RANK = 128


def fuse(lora: LoRA) -> set[nn.Module]:
    """Make each fused group ready if it can be, and return the layers of those that are."""
    rank, alike = lora.branch_count * lora.rank, defaultdict(list)
    has_dropout = lora.dropout and lora.root[0].training  # each projection has its own mask
    for fused in lora.fused:
        own = [lora.branches_of.get(layer) for layer in fused.layers]
        fused.branches = list(filter(None, own))
        count = len(fused.branches)
        is_watched = fused.hook_count() != count
        is_apart = is_watched or (count and has_dropout) or count * rank > MOST_FUSED_RANK
        weights = None if is_apart else fused.joined()
        fused.ready = weights and (*weights, count, None)
        if weights and count and rank:
            alike[weights[0].dtype, tuple(fused.sizes), tuple(map(bool, own))].append(fused)

    for (dtype, sizes, are_adapted), group in alike.items():
        downs, ups = [], []
        for place in (place for place, is_adapted in enumerate(are_adapted) if is_adapted):
            down, up = lora.factors_of([lora.branches_of[x.layers[place]] for x in group], dtype)
            downs.append(down)
            ups.append(F.pad(up, (sum(sizes[:place]), sum(sizes[place + 1 :]))))
        for fused, down, up in zip(group, torch.cat(downs, 2), torch.cat(ups, 1)):
            fused.ready = *fused.ready[:3], partial(add_fused, lora, (down, up, len(ups)))
    return {layer for fused in lora.fused if fused.ready for layer in fused.layers}


def add_fused(lora: LoRA, ready: tuple, x: Tensor, y: Tensor, routing: Routing) -> Tensor:
    return add_low_rank(x, y, routing, *ready) if lora.is_on else y
