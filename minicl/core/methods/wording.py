"""A task's fixed wording: the pairs of neighbouring tokens that nearly all its prompts share."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

SHARED_BY = 0.9
FEWEST_PROMPTS = 10  # with fewer, the shared pairs may be data and not wording
FEWEST_PAIRS = 3  # a full stop before the end token is no wording
SLACK = 0.15  # added to the share of pairs that held-out prompts lack
MOST_PROMPTS = 2000
# The pairs, each as one number, and the share of them that a prompt may lack.
Wording = tuple[list[int], float]


def pairs_of(prompt: Sequence[int]) -> set[int]:
    """Return the prompt's pairs of neighbouring tokens, each packed into one number."""
    return {first << 24 | second for first, second in pairwise(prompt)}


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


def has_wording(wordings: Sequence[Wording], prompt: set[int]) -> bool:
    """Return whether a prompt, given as its `pairs_of`, has any of the wordings."""
    return any(lacking(pairs, prompt) <= allowed for pairs, allowed in wordings)
