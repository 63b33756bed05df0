"""Likelihoods of given answers, for classification and confidence scores."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..data.example import Example
from ..data.tokenizing import ExampleTokenizer
from ..engine.network import STAND_IN, Network
from ..messages import MiniclError, progress, warn
from ..models.kernels import token_losses
from ..models.packing import Pair, Sequences, Tree, group_by_length

MAX_NODES = 8192  # tokens of all choices together, counting shared prefixes once


@torch.no_grad()
def choice_scores(
    network: Network, prompts: Sequences, choices: Sequences, task: int | None
) -> Tensor:
    """Return the summed log-probability of each choice's tokens: [prompts, choices].

    The choices are merged into a prefix tree, so each prompt is computed only once.
    """
    nodes = len({tuple(choice[:end]) for choice in choices for end in range(len(choice))})
    if nodes > MAX_NODES:
        raise MiniclError(
            f"The choices have more than {MAX_NODES:,} tokens in all. Give fewer, or shorter ones."
        )
    tree = Tree(choices, network.device)
    backbone = network.backbone

    # Each process takes a share of the prompts, and batches those of similar length.
    by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    local = network.dist.share(by_length)
    lengths = [len(prompts[index]) + len(tree.depths) for index in local]
    groups = group_by_length(lengths, 2 * network.token_budget)

    results: list[tuple[int, list[float]]] = []
    padded_groups = network.padded_for_sync(groups, [])
    for group, is_real in progress(padded_groups, "classifying", total=len(groups), delay=2):
        indices = [local[position] for position in group]
        batch = [prompts[index] for index in indices] if is_real else [STAND_IN.prompt]
        gates = network.adapters.per_rank(network.gates(batch, task))
        states = backbone.tree_states(batch, tree, gates)  # [batch, nodes, width]
        labels = tree.edge_tokens.repeat(len(batch))
        losses = token_losses(states[:, tree.edge_nodes].flatten(0, 1), backbone.head, labels)
        batch_scores = -losses.view(len(batch), -1) @ tree.paths  # sums each choice's edges
        results += zip(indices, batch_scores.tolist())

    scores = torch.tensor(network.in_order(results)).view(len(prompts), len(choices))
    if not bool(scores.isfinite().all()):
        raise MiniclError(
            "The model's output is not finite. Check its weights, or use a higher precision."
        )
    return scores


def label_scores(
    network: Network,
    tokenizer: ExampleTokenizer,
    examples: Sequence[Example],
    labels: Sequence[str],
    task: int | None,
    where: str | None = "Input",
) -> Tensor:
    """Return `choice_scores` for texts: [examples, labels]."""
    pairs = tokenizer.encode(examples, where, answers=False)
    scores = torch.zeros(len(examples), len(labels))
    for is_chat in (False, True):  # in a chat, an answer is spelled and ended differently
        places = [i for i, x in enumerate(examples) if bool(tokenizer.turns_of(x)) == is_chat]
        if not places:
            continue
        prompts = [pairs[place].prompt for place in places]
        choices = [tokenizer.answer_ids(examples[places[0]], label) for label in labels]
        tokenizer.check_ids(choices)
        tokenizer.check_context(max(map(len, prompts)) + max(map(len, choices)))
        if len(set(map(tuple, choices))) < len(choices):
            twin = next(label for label, ids in zip(labels, choices) if choices.count(ids) > 1)
            warn(
                f"The model cannot tell the choice {twin!r} from another one: "
                "their tokens are the same."
            )
        scores[places] = choice_scores(network, prompts, choices, task)
    return scores


def answer_probabilities(network: Network, pairs: Sequence[Pair], task: int | None) -> list[float]:
    """Return each answer's probability: the product of its tokens' probabilities."""
    mean_losses = torch.tensor(network.nll(pairs, task), dtype=torch.float64)
    lengths = torch.tensor([len(pair.answer) for pair in pairs])
    return (-mean_losses * lengths).exp().tolist()
