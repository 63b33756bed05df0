"""Likelihoods of given answers, for classification and confidence scores."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...data.example import Example
from ...data.tokenizing import ExampleTokenizer
from ..messages import MiniclError, warn
from ..models.kernels import token_losses
from ..models.packing import Tree, upload
from ..models.tokens import Pair, Sequences
from ..network import STAND_IN, Network
from .generate import DEFAULT_BATCH_SIZE, prefill, require_finite

TREE_NODES = 256
MAX_NODES = 8192  # tokens of all choices together, counting shared prefixes once


@torch.no_grad()
def choice_scores(
    network: Network, prompts: Sequences, choices: Sequences, task: int | None
) -> Tensor:
    """Return the summed log-probability of each choice's tokens: [prompts, choices].

    The choices are merged into a prefix tree, so a prompt is not computed for each choice.
    """
    nodes = len({tuple(choice[:end]) for choice in choices for end in range(len(choice))})
    if nodes > MAX_NODES:
        raise MiniclError(
            f"The choices have more than {MAX_NODES:,} tokens in all. Give fewer, or shorter ones."
        )
    # Attention within a tree is quadratic, so many choices are split. Each part repeats the prompt.
    size = max(TREE_NODES, 2 * max(map(len, prompts), default=0))
    order = sorted(range(len(choices)), key=lambda index: list(choices[index]))
    scores = torch.zeros(len(prompts), len(choices))
    for part in np.array_split(order, min(len(order), math.ceil(nodes / size))):
        tree = Tree([choices[index] for index in part], network.device)
        scores[:, part] = tree_scores(network, prompts, tree, task)
    return require_finite(scores)


def tree_scores(network: Network, prompts: Sequences, tree: Tree, task: int | None) -> Tensor:
    def score(indices: list[int]) -> list[list[float]]:
        batch = [prompts[index] for index in indices] or [STAND_IN.prompt]
        gates = network.adapters.per_rank(network.gates(batch, task))
        inputs = network.with_learned(batch, task)
        states = network.backbone.tree_states(inputs, tree, gates)  # [batch, nodes, width]
        states, labels = states[:, tree.edge_nodes], tree.edge_tokens.repeat(len(batch))
        losses = token_losses(states.flatten(0, 1), network.backbone.head, labels)
        return (-losses.view(len(batch), -1) @ tree.paths).tolist()  # sums each choice's edges

    lengths = [len(prompt) + len(tree.depths) for prompt in prompts]
    scores = network.map_batches(score, lengths, 2 * network.token_budget, "classifying")
    return torch.tensor(scores).view(len(prompts), tree.paths.shape[1])


@torch.no_grad()
def own_choice_scores(
    network: Network, tokenizer: ExampleTokenizer, examples: Sequence[Example], task: int | None
) -> list[Tensor]:
    """Return the summed log-probability of each example's own choices, without an end token."""
    prompts = [pair.prompt for pair in tokenizer.encode(examples, None, answers=False)]
    choices = [[tokenizer.choice_ids(x, text) for text in x.choices or ()] for x in examples]
    longest = [len(prompt) + max(map(len, each)) for prompt, each in zip(prompts, choices)]
    tokenizer.check_ids([ids for each in choices for ids in each])
    tokenizer.check_context(max(longest, default=0))
    for example, each in zip(examples, choices):
        if len(set(map(tuple, each))) < len(set(example.choices or ())):
            warn("In some rows, different choices have the same tokens, so the first one wins.")

    def score(indices: list[int]) -> list[list[float]]:
        order = sorted(indices, key=lambda index: -len(prompts[index]))
        batch = [prompts[index] for index in order] or [STAND_IN.prompt]
        own = [choices[index] for index in order] or [[list(STAND_IN.answer)]]
        totals = continuation_scores(network, batch, own, task).cpu().split(list(map(len, own)))
        return [totals[order.index(index)].tolist() for index in indices]

    sizes = [length * len(each) for length, each in zip(longest, choices)]
    found = network.map_batches(score, sizes, network.cache_budget, "ranking", DEFAULT_BATCH_SIZE)
    return [require_finite(torch.tensor(each)) for each in found]


def best_choices(
    network: Network, tokenizer: ExampleTokenizer, examples: Sequence[Example], task: int | None
) -> list[tuple[str, float]]:
    """Return the likeliest of each example's own choices, and its probability among them."""
    if not all(example.choices for example in examples):
        raise MiniclError("Some of these examples have choices, so all of them need some.")
    found = []
    for example, scores in zip(examples, own_choice_scores(network, tokenizer, examples, task)):
        chance, index = scores.softmax(0).max(0)
        found.append(((example.choices or ())[int(index)], float(chance)))
    return found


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
