"""Likelihoods of given answers, for classification and confidence scores."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..batching import STAND_IN, map_batches, map_pairs
from ..messages import MiniclError
from ..models.kernels import token_losses
from ..models.packing import Tree, upload
from ..models.tokens import Pair, Sequences
from ..network import Network
from .generate import DEFAULT_BATCH_SIZE, prefill, require_finite

TREE_NODES = 256
MAX_NODES = 8192  # tokens of all choices together, counting shared prefixes once


@torch.no_grad()
def mean_losses(network: Network, pairs: Sequence[Pair], task: int | None = None) -> list[float]:
    """Return each answer's mean cross-entropy per token."""
    return map_pairs(network, lambda x: network.example_losses(x, task).tolist(), pairs, task)


@torch.no_grad()
def choice_scores(
    network: Network, prompts: Sequences, choices: Sequences, task: int | None
) -> Tensor:
    """Return the summed log-probability of each choice's tokens: [prompts, choices].

    The choices are merged into a prefix tree, so a prompt is not computed for each choice.
    """
    network.vocabulary.make_rows_for(choices)
    network.vocabulary.check_context(max(map(len, prompts), default=0) + max(map(len, choices)))
    nodes = node_count(choices)
    if nodes > MAX_NODES:
        raise MiniclError(
            f"The choices have more than {MAX_NODES:,} tokens in all. Give fewer, or shorter ones. "
            "To have a task write its answers, train it with --metric rouge_l, and give eval.py "
            "--choices none."
        )
    # Attention within a tree is quadratic, so many choices are split. Each part repeats the prompt.
    size = max(TREE_NODES, 2 * max(map(len, prompts), default=0))
    order = sorted(range(len(choices)), key=lambda index: list(choices[index]))
    scores = torch.zeros(len(prompts), len(choices))
    for part in np.array_split(order, min(len(order), math.ceil(nodes / size))):
        tree = Tree([choices[index] for index in part], network.device)
        scores[:, part] = tree_scores(network, prompts, tree, task)
    return require_finite(scores)


def node_count(choices: Sequences) -> int:
    return len({tuple(choice[:end]) for choice in choices for end in range(len(choice))})


def tree_scores(network: Network, prompts: Sequences, tree: Tree, task: int | None) -> Tensor:
    def score(indices: list[int]) -> list[list[float]]:
        batch = [prompts[index] for index in indices] or [STAND_IN.prompt]
        gates = network.rank_gates(batch, task)
        inputs = network.with_learned(batch, task)
        states = network.backbone.tree_states(inputs, tree, gates)  # [batch, nodes, width]
        states, labels = states[:, tree.edge_nodes], tree.edge_tokens.repeat(len(batch))
        losses = token_losses(states.flatten(0, 1), network.backbone.head, labels)
        return (-losses.view(len(batch), -1) @ tree.paths).tolist()  # sums each choice's edges

    lengths = [len(prompt) + len(tree.depths) for prompt in prompts]
    scores = map_batches(network, score, lengths, 2 * network.token_budget, "classifying")
    return torch.tensor(scores).view(len(prompts), tree.paths.shape[1])


@torch.no_grad()
def own_choice_scores(
    network: Network, prompts: Sequences, choices: Sequence[Sequences], task: int | None
) -> list[Tensor]:
    """Return the summed log-probability of each prompt's own choices."""
    longest = [len(prompt) + max(map(len, each)) for prompt, each in zip(prompts, choices)]
    network.vocabulary.make_rows_for([ids for each in choices for ids in each])
    network.vocabulary.check_context(max(longest, default=0))

    def score(indices: list[int]) -> list[list[float]]:
        order = sorted(indices, key=lambda index: -len(prompts[index]))
        batch = [prompts[index] for index in order] or [STAND_IN.prompt]
        own = [choices[index] for index in order] or [[list(STAND_IN.answer)]]
        totals = continuation_scores(network, batch, own, task).cpu().split(list(map(len, own)))
        return [totals[order.index(index)].tolist() for index in indices]

    sizes = [length * len(each) for length, each in zip(longest, choices)]
    found = map_batches(network, score, sizes, network.cache_budget, "ranking", DEFAULT_BATCH_SIZE)
    return [require_finite(torch.tensor(each)) for each in found]


def continuation_scores(
    network: Network, prompts: Sequences, choices: Sequence[Sequences], task: int | None
) -> Tensor:
    """Compute each prompt once, and then decode all of its choices from copies of its cache."""
    flat, device = [ids for each in choices for ids in each], network.device
    steps = max(map(len, flat))
    steps = network.dist.all_max(steps) if network.is_sharded else steps
    stepper, tokens = prefill(network, prompts, task, steps)
    owners = [row for row, each in enumerate(choices) for _ in each]
    hidden = stepper.take(tokens)[upload(owners, device)]
    stepper.select(owners)
    totals, alive = torch.zeros(len(flat), device=device), list(range(len(flat)))
    for step in range(steps):
        if step:
            # A sharded process keeps one row running until the others have finished too.
            rows = [row for row, index in enumerate(alive) if len(flat[index]) > step]
            kept = upload(rows or [0], device)
            stepper.select(rows or [0])
            hidden, alive = stepper.take(tokens[kept]), [alive[row] for row in rows]
        tokens = upload([flat[index][step] for index in alive] or [0], device)
        if alive:
            totals[upload(alive, device)] -= token_losses(hidden, network.backbone.head, tokens)
    return totals
