"""A task's fixed wording: the pairs of neighbouring tokens that nearly all its prompts share."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

SHARED_BY = 0.9
FEWEST_PROMPTS = 10  # what fewer prompts share may be their data
FEWEST_PAIRS = 3  # a full stop before the end token is no wording
SLACK = 0.15
MOST_PROMPTS = 2000
Wording = tuple[
    list[int], float
]  # the pairs, each as one number, and the share of them that a prompt may lack


def pairs_of(prompt: Sequence[int]) -> set[int]:
    return {first << 24 | second for first, second in pairwise(prompt)}


def lacking(pairs: list[int], prompt: set[int]) -> float:
    return 1 - len(prompt.intersection(pairs)) / len(pairs)


def find_wording(prompts: Sequence[Sequence[int]]) -> Wording | None:
    distinct = list(dict.fromkeys(map(tuple, prompts)))
    if len(distinct) < FEWEST_PROMPTS:
        return None
    sets = [pairs_of(prompt) for prompt in distinct[:: 1 + len(distinct) // MOST_PROMPTS]]
    held_out = sets[::3]
    others = [pairs for place, pairs in enumerate(sets) if place % 3]
    counts = Counter(pair for pairs in others for pair in pairs)
    shared = sorted(pair for pair, count in counts.items() if count >= SHARED_BY * len(others))
    shared = [
        pair for pair in shared if 2 * sum(pair in pairs for pairs in held_out) > len(held_out)
    ]
    if len(shared) < FEWEST_PAIRS:
        return None
    allowed = float(np.quantile([lacking(shared, pairs) for pairs in held_out], 0.99)) + SLACK
    return (shared, allowed) if allowed < 1 else None


def has_wording(wordings: Sequence[Wording], prompt: set[int]) -> bool:
    return any(lacking(pairs, prompt) <= allowed for pairs, allowed in wordings)
