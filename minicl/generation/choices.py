"""How likely given answers are."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..engine.network import STAND_IN, Network
from ..messages import MiniclError, progress
from ..models.kernels import token_losses
from ..models.packing import Pair, Sequences, Tree, group_by_length

MOST_NODES = 8192  # tokens of all choices together, counting shared starts once


@torch.no_grad()
def choice_scores(
    network: Network, prompts: Sequences, choices: Sequences, task: int | None
) -> Tensor:
    """[prompts, choices]: the summed log-probabilities of each choice's tokens. Each prompt is computed once."""
    if len({tuple(choice[:end]) for choice in choices for end in range(len(choice))}) > MOST_NODES:
        raise MiniclError(
            f"The choices have more than {MOST_NODES:,} tokens in all. Give fewer, or shorter ones."
        )
    tree, backbone = Tree(choices, network.device), network.backbone
    mine = network.dist.share(sorted(range(len(prompts)), key=lambda index: len(prompts[index])))
    groups = group_by_length(
        [len(prompts[index]) + len(tree.depths) for index in mine], 2 * network.token_budget
    )
    found: list[tuple[int, list[float]]] = []
    for group, is_real in progress(
        network.padded_for_sync(groups, []), "classifying", total=len(groups), delay=2
    ):
        indices = [mine[place] for place in group]
        batch = [prompts[index] for index in indices] if is_real else [STAND_IN.prompt]
        states = backbone.tree_states(
            batch, tree, network.adapters.per_rank(network.gates(batch, task))
        )
        losses = token_losses(
            states[:, tree.edge_nodes].flatten(0, 1),
            backbone.head,
            tree.edge_tokens.repeat(len(batch)),
        )
        found += zip(indices, (-losses.view(len(batch), -1) @ tree.paths).tolist())
    scores = torch.tensor(network.in_order(found)).view(len(prompts), len(choices))
    if not bool(scores.isfinite().all()):
        raise MiniclError(
            "The model's output is not finite. Check its weights, or use a higher precision."
        )
    return scores


def answer_probabilities(network: Network, pairs: Sequence[Pair], task: int | None) -> list[float]:
    """Of each whole answer: the product of its tokens' probabilities."""
    losses = torch.tensor(network.nll(pairs, task), dtype=torch.float64)
    return (-losses * torch.tensor([len(pair.answer) for pair in pairs])).exp().tolist()
