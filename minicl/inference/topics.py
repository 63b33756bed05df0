"""Route a conversation by what the user says, rather than by its entire prompt.

Each task has a `Topic`, which scores a turn near 1 if it is like the task's, and near 0 if it is
like general chat. That is ridge regression with the kernel (x . y)^2, stored as a quadratic form.
"""

import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.methods.routed import DEFAULT_MARGIN
from ..core.methods.wording import SHARED_BY, SLACK, find_wording, framed_pairs, lacking, pairs_of
from ..core.models.packing import upload
from ..core.network import Network
from ..data.tokenizing import PromptIds

Ids = Sequence[int]

RIDGE = 0.3
COMMON_WEIGHT = 30  # a token that a share s of general turns has gets the weight 1 / (1 + 30 s)
SHRINKAGE = 3  # a turn with only a few common tokens stays near the origin
LOOK_ALIKES, COMMON_COUNT = 500, 4
RANK = 256
MOST_TURNS = 2000
REJECTED_SHARE, HIGHEST_THRESHOLD = 0.03, 0.4
FOLLOW_UP_TOKENS = 5
SAME_SYSTEM, SAME_TURNS = 0.9, 0.6


class Reader(NamedTuple):
    """Reads turns with only the model's tokenizer and embeddings."""

    network: Network

    def ids(self, text: str) -> Ids:
        """Tokenize a text's words, without case or punctuation."""
        words = re.findall(r"\w+", text.casefold())
        return self.network.tokenizer.encode(" ".join(["", *words])) or [0]

    def embed(self, ids: Ids) -> Tensor:
        """Return [tokens, width]."""
        embedding = self.network.backbone.embedding
        rows = len(embedding.weight)  # a tokenizer may have more tokens
        return embedding(upload(list(ids), self.network.device) % rows).detach()


@dataclass
class Topic:
    """The fields are plain values, so that a method can save them."""

    centre: Tensor  # [width]
    weights: dict[int, float]  # of common tokens
    vectors: Tensor  # [width, rank]
    values: Tensor  # [rank]
    threshold: float
    wording: list[int]  # pairs of tokens that nearly all turns have, as an instruction gives
    system: list[int]  # the tokens and pairs that nearly all system turns have
    family: int  # the same for tasks whose turns cannot be told apart

    def features(self, turns: Sequence[Ids], reader: Reader) -> Tensor:
        tokens = [token for turn in turns for token in turn]
        places = {token: place for place, token in enumerate(dict.fromkeys(tokens))}
        rows = reader.embed(list(places))
        weights = rows.new_tensor([self.weights.get(token, 1.0) for token in places])
        rows = F.normalize(rows - self.centre.to(rows), dim=1) * weights[:, None]
        indices = torch.tensor([places[token] for token in tokens], device=rows.device)
        starts = torch.tensor([0, *accumulate(map(len, turns))][:-1], device=rows.device)
        sums = F.embedding_bag(indices, rows, starts, mode="sum")
        return sums / (sums.square().sum(1, keepdim=True) + SHRINKAGE).sqrt()

    def scores(self, turns: Sequence[Ids], reader: Reader) -> list[float]:
        features = self.features(turns, reader)
        scores = (features @ self.vectors.to(features)).square() @ self.values.to(features)
        has_wording = [
            self.wording and lacking(self.wording, framed_pairs(x)) <= SLACK for x in turns
        ]
        return [score + bool(has) for score, has in zip(scores.tolist(), has_wording)]

    def likeness(self, system: set[int]) -> float:
        """Return the share of the two system turns' tokens and pairs that both have."""
        return (len(system.intersection(self.system)) + 1) / (len(system.union(self.system)) + 1)


def unpacked(general: Sequence[Tensor]) -> list[Ids]:
    """Split the stored general chat, which is empty or has its tokens and its turns' lengths."""
    return [turn.tolist() for turn in general[0].split(general[1].tolist())] if general else []


def marks_of(text: str, reader: Reader) -> set[int]:
    ids = reader.ids(text) if text else []
    return {*ids, *pairs_of(ids)}


def own_turns(prompts: Sequence[PromptIds], reader: Reader) -> list[Ids]:
    """Return the distinct last turns of the user, without those that only follow up another."""
    prompts = prompts[:: 1 + len(prompts) // MOST_TURNS]
    said = [(tuple(reader.ids(prompt.turns[0])), len(prompt.turns)) for prompt in prompts]
    own = [ids for ids, count in said if count == 1 or len(ids) > FOLLOW_UP_TOKENS]
    return list(dict.fromkeys(own or [ids for ids, _ in said]))


def shared_system(prompts: Sequence[PromptIds], reader: Reader) -> list[int]:
    systems = Counter(prompt.system for prompt in prompts[:: 1 + len(prompts) // MOST_TURNS])
    marks = Counter[int]()
    for text, count in systems.items():
        marks.update(dict.fromkeys(marks_of(text, reader), count))
    return sorted(mark for mark in marks if marks[mark] >= SHARED_BY * systems.total())


def look_alikes(own: Sequence[Ids], general: Sequence[Ids], counts: Counter[int]) -> list[Ids]:
    """Make turns that are phrased like the task's, but whose rare tokens are from general chat."""
    rare = [token for turn in general for token in turn if counts[token] < COMMON_COUNT]
    rng = random.Random(0)
    turns = rng.choices(own, k=LOOK_ALIKES) if rare else []
    turns = [turn for turn in turns if any(counts[token] < COMMON_COUNT for token in turn)]
    return [[x if counts[x] >= COMMON_COUNT else rng.choice(rare) for x in turn] for turn in turns]


def fit_topic(
    own: Sequence[Ids], general: Sequence[Ids], reader: Reader, usual: Sequence[Ids]
) -> Topic:
    """Tell `own` turns from `general` ones. Tokens that are common in `usual` ones count less."""
    counts = Counter(token for turn in usual for token in set(turn))
    weights = {x: 1 / (1 + COMMON_WEIGHT * n / len(usual)) for x, n in counts.items() if n > 1}
    centre = reader.embed(sorted({token for turn in general or own for token in turn})).mean(0)
    wording = (find_wording(own) or ([], 0))[0]
    unfitted = torch.empty(0)  # `features` needs only the centre and the weights
    topic = Topic(centre, weights, unfitted, unfitted, 0.0, wording, [], -1)

    turns = [*own, *general, *look_alikes(own, general, counts)]
    x = topic.features(turns, reader).double()  # [turns, width]
    targets = (torch.arange(len(x), device=x.device) < len(own)).to(x)
    inverse = torch.linalg.inv((x @ x.T).square() + RIDGE * torch.eye(len(x)).to(x))
    coefficients = inverse @ targets
    left_out = targets - coefficients / inverse.diagonal()  # each turn's score without itself
    topic.threshold = min(HIGHEST_THRESHOLD, float(left_out[: len(own)].quantile(REJECTED_SHARE)))
    values, vectors = torch.linalg.eigh(x.T @ (coefficients[:, None] * x))
    largest = values.abs().argsort(descending=True)[:RANK]
    topic.values, topic.vectors = values[largest].float(), vectors[:, largest].float().contiguous()
    return topic


def family_of(own: Sequence[Ids], topics: Sequence[Topic], reader: Reader) -> int:
    """Return the nearest family if earlier topics accept most of these turns, or a new one."""
    accepts = [[score >= x.threshold for score in x.scores(own, reader)] for x in topics]
    if topics and sum(map(any, zip(*accepts))) >= SAME_TURNS * len(own):
        return topics[accepts.index(max(accepts, key=sum))].family
    return 1 + max((topic.family for topic in topics), default=-1)


def choose_topics(
    prompts: Sequence[PromptIds], topics: Sequence[Topic], reader: Reader, margin: float
) -> list[tuple[int, bool]]:
    """Return each conversation's likeliest topic, and whether that accepts it."""
    ids = {text: reader.ids(text) for prompt in prompts for text in prompt.turns}
    scores = dict(zip(ids, zip(*(topic.scores(list(ids.values()), reader) for topic in topics))))
    systems = {text: marks_of(text, reader) for text in {prompt.system for prompt in prompts}}
    limits = [1 - (1 - topic.threshold) * (margin / DEFAULT_MARGIN or 1) for topic in topics]
    # Within a family, only the system turn tells the tasks apart.
    first_system = {topic.family: topic.system for topic in reversed(topics)}
    is_variant = [topic.system != first_system[topic.family] for topic in topics]
    mixed = {topic.family for topic, varies in zip(topics, is_variant) if varies}

    def choose(prompt: PromptIds) -> tuple[int, bool]:
        for text in prompt.turns:  # newest first
            accepted = [i for i, score in enumerate(scores[text]) if score >= limits[i]]
            is_clear = accepted and max(scores[text]) >= HIGHEST_THRESHOLD
            if is_clear or len(ids[text]) > FOLLOW_UP_TOKENS:
                break
        likeness = [topic.likeness(systems[prompt.system]) for topic in topics]
        named = [i for i, x in enumerate(topics) if x.system and likeness[i] >= SAME_SYSTEM]
        families = {topics[index].family for index in named}
        if len(families) == 1 and families <= mixed:  # the system turn says what to do
            accepted = named
        elif set(named) & set(accepted):
            accepted = [i for i in accepted if i in named or topics[i].family < 0]
        elif named:
            accepted = [index for index in accepted if not is_variant[index]]
        best = max(accepted or range(len(topics)), key=scores[text].__getitem__)
        family = [i for i, x in enumerate(topics) if x.family == topics[best].family]
        return max(family, key=lambda i: (likeness[i], i == best)), bool(accepted)

    return list(map(choose, prompts))
