"""Score documents by their loss and their next-token accuracy."""

import json
from collections.abc import Sequence

import torch

from ..core.batching import map_pairs
from ..core.generation.generate import require_finite
from ..core.models.matmul import product
from ..core.models.tokens import Pair
from ..core.network import Network
from ..data.example import Example
from ..data.tokenizing import ExampleTokenizer

TOKENS_AT_A_TIME = 256


@torch.no_grad()
def document_answers(
    network: Network, tokenizer: ExampleTokenizer, examples: Sequence[Example], task: int | None
) -> list[str]:
    """Return, as JSON, each document's accuracy, mean loss and number of tokens."""
    pieces = [tokenizer.encode([example], None) for example in examples]
    pairs = [pair for own in pieces for pair in own]

    def read(batch: list[Pair]) -> list[list[float]]:
        rows = []  # for each token: whether it was the likeliest, its loss, and 1
        states, labels = network.states(batch, task), network.labels(batch)
        for part, wanted in zip(states.split(TOKENS_AT_A_TIME), labels.split(TOKENS_AT_A_TIME)):
            logits = product(part, network.backbone.head).float()
            losses = torch.nn.functional.cross_entropy(logits, wanted, reduction="none")
            ones = torch.ones_like(losses)
            rows.append(torch.stack([logits.argmax(1) == wanted, losses, ones], 1))
        by_pair = require_finite(torch.cat(rows).cpu()).split([len(x.answer) for x in batch])
        return [each.sum(0).tolist() for each in by_pair]

    answers = []
    for sums in torch.tensor(map_pairs(network, read, pairs, task)).split(list(map(len, pieces))):
        right, loss, tokens = sums.sum(0).tolist()
        figures = {"accuracy": 100 * right / tokens, "loss": loss / tokens, "tokens": int(tokens)}
        answers.append(json.dumps(figures))
    return answers


def loss_per_token(answers: Sequence[str]) -> float:
    figures = list(map(json.loads, answers))
    return sum(x["loss"] * x["tokens"] for x in figures) / sum(x["tokens"] for x in figures)
