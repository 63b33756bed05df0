"""How a task's prompts are written.

Their *wording* is the pairs of neighbouring tokens that nearly all of them share. Their *style* is
their usual length, tokens and pairs of common tokens.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import log
from statistics import fmean, pstdev

import numpy as np

SHARED_BY = 0.9
FEWEST_PROMPTS = 10  # with fewer, the shared pairs may be data and not wording
FEWEST_PAIRS = 3  # a full stop before the end token is no wording
SLACK = 0.15  # added to the share of pairs that held-out prompts lack
MOST_PROMPTS = 2000
# The pairs, each as one number, and the share of them that a prompt may lack.
Wording = tuple[list[int], float]
START, END, RARE = 2**24 - 1, 2**24 - 2, 2**24 - 3  # as tokens, which no vocabulary has

FEWEST_FOR_STYLE = 40  # prompts. With fewer, a limit would be mostly chance.
MOST_TOKENS = 500_000
FOLDS = 4
COUNTED_FROM = 3  # prompts, so that a style holds nothing that is particular to one row
COMMON_SHARE = 0.03  # of the prompts
SMOOTHING = 60
USUAL_SHARE = 0.95


def pairs_of(prompt: Sequence[int]) -> set[int]:
    """Return the prompt's pairs of neighbouring tokens, each packed into one number."""
    return {first << 24 | second for first, second in pairwise(prompt)}


def framed_pairs(prompt: Sequence[int]) -> set[int]:
    """Return `pairs_of` with the prompt's start and end, so that one word can be a wording."""
    return pairs_of([START, *prompt, END])


def lacking(pairs: list[int], prompt: set[int]) -> float:
    """Return the share of `pairs` that the prompt does not have."""
    return 1 - len(prompt.intersection(pairs)) / len(pairs)


def find_wording(prompts: Sequence[Sequence[int]]) -> Wording | None:
    """Find the shared pairs on two thirds of the prompts, and check them on the other third."""
    distinct = list(dict.fromkeys(map(tuple, prompts)))
    if len(distinct) < FEWEST_PROMPTS:
        return None
    stride = 1 + len(distinct) // MOST_PROMPTS
    sets = [pairs_of(prompt) for prompt in distinct[::stride]]
    held_out = sets[::3]
    others = [pairs for place, pairs in enumerate(sets) if place % 3]
    counts = Counter(pair for pairs in others for pair in pairs)
    common = sorted(pair for pair, count in counts.items() if count >= SHARED_BY * len(others))
    held_out_counts = Counter(pair for pairs in held_out for pair in pairs)
    shared = [pair for pair in common if 2 * held_out_counts[pair] > len(held_out)]
    if len(shared) < FEWEST_PAIRS:
        return None
    allowed = float(np.quantile([lacking(shared, pairs) for pairs in held_out], 0.99)) + SLACK
    return (shared, allowed) if allowed < 1 else None


def shared_pairs(prompts: Sequence[Sequence[int]]) -> set[int]:
    """Return the `framed_pairs` that nearly all prompts have."""
    prompts = prompts[:: 1 + len(prompts) // MOST_PROMPTS]
    counts = Counter(pair for prompt in prompts for pair in framed_pairs(prompt))
    return {pair for pair, count in counts.items() if count >= SHARED_BY * len(prompts)}


def has_wording(wordings: Sequence[Wording], prompt: set[int]) -> bool:
    """Return whether a prompt, given as its `framed_pairs`, has any of the wordings."""
    return any(lacking(pairs, prompt) <= allowed for pairs, allowed in wordings)


@dataclass
class Style:
    """The fields are plain values, so that a method can save them."""

    tokens: dict[int, float]  # the log of how much likelier each is here than in any text
    common: dict[int, int]  # how often each common token occurs. All others count as `RARE`.
    pairs: dict[int, int]  # the same for their pairs
    length: tuple[float, float]  # the mean and deviation of its log
    scales: Sequence[tuple[float, float]] = ()  # the same for each of held-out prompts' `measures`
    limit: float = 2  # of the `oddness`. It starts above 0 for prompts that hardly vary.

    @classmethod
    def count(cls, prompts: Sequence[Sequence[int]]) -> "Style":
        spread = Counter(token for prompt in prompts for token in set(prompt))
        counts = Counter(token for prompt in prompts for token in prompt)
        counted = {x: count for x, count in counts.items() if spread[x] >= COUNTED_FROM}
        total = counts.total()
        others = 1 + total - sum(counted.values())
        # Tokenizers number tokens roughly by frequency, so Zipf's law stands in for any text.
        ratios = {x: others + count * 8 * (x + 10) for x, count in counted.items()} | {RARE: others}
        tokens = {x: log(ratio / total) for x, ratio in ratios.items()}
        common = {x for x in counted if spread[x] >= COMMON_SHARE * len(prompts)}
        outlines = [outline(prompt, common) for prompt in prompts]
        seen = Counter(pair for each in outlines for pair in pairs_of(each))
        pairs = Counter(x << 24 | y for each in outlines for x, y in pairwise(each))
        return cls(
            tokens,
            dict(Counter(token for each in outlines for token in each)),
            {pair: count for pair, count in pairs.items() if seen[pair] >= COUNTED_FROM},
            scale_of([log(1 + len(prompt)) for prompt in prompts]),
        )

    def measures(self, prompt: Sequence[int]) -> list[float]:
        """Return how unusual the prompt's length, tokens, pairs, and first pairs are."""
        total, surprises = sum(self.common.values()), []
        for first, second in pairwise(outline(prompt, self.common)):
            share = self.common.get(second, 1) / total
            count = self.pairs.get(first << 24 | second, 0) + SMOOTHING * share
            surprises.append(log((self.common.get(first, 1) + SMOOTHING) * share / count))
        (mean, deviation), rare = self.length, self.tokens[RARE]
        return [
            ((log(1 + len(prompt)) - mean) / deviation) ** 2,
            -fmean([self.tokens.get(token, rare) for token in prompt]),
            fmean(surprises),
            sum(surprises[:2]),
        ]

    def oddness(self, measures: Sequence[float]) -> float:
        return sum((x - mean) / deviation for x, (mean, deviation) in zip(measures, self.scales))

    def widen(self, measures: Sequence[Sequence[float]]) -> None:
        """Raise the limit to fit nearly all prompts that are like these held-out ones."""
        oddness = list(map(self.oddness, measures))
        self.limit = max(self.limit, float(np.quantile(oddness, USUAL_SHARE, method="weibull")))


def outline(prompt: Sequence[int], common: Collection[int]) -> list[int]:
    return [START, *(token if token in common else RARE for token in prompt), END]


def scale_of(values: Sequence[float]) -> tuple[float, float]:
    return fmean(values), max(pstdev(values), 0.02)


def find_style(prompts: Sequence[Sequence[int]]) -> Style | None:
    """Count the prompts' style, and set its limit by holding out each part of them in turn."""
    distinct = list(dict.fromkeys(map(tuple, prompts)))
    stride = 1 + max(len(distinct) // MOST_PROMPTS, sum(map(len, distinct)) // MOST_TOKENS)
    distinct = distinct[::stride]
    if len(distinct) < FEWEST_FOR_STYLE:
        return None
    measures: list[list[float]] = []
    for fold in range(FOLDS):
        others = [prompt for place, prompt in enumerate(distinct) if place % FOLDS != fold]
        measures += map(Style.count(others).measures, distinct[fold::FOLDS])
    style = Style.count(distinct)
    style.scales = list(map(scale_of, zip(*measures)))
    style.widen(measures)
    return style
