"""Privacy accounting: Rényi DP of the Poisson-subsampled Gaussian mechanism."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache

import numpy as np

from ..core.messages import MiniclError

# The customary Rényi orders, so that results are comparable with other libraries.
ORDERS = np.concatenate([np.arange(11, 110) / 10, np.arange(12, 64)])
MIN_NOISE = 1e-2
MAX_NOISE = 1e6
# The integration grid, in standard deviations.
HALF_WIDTH = 15.0
SPACING = 0.05


def renyi_divergences(noise: float, sample_rate: float) -> np.ndarray:
    """Return one step's Rényi divergence at each order a: log E[ratio(z)^a] / (a - 1).

    z is standard normal, and ratio(z) = 1 - q + q exp(z / noise - 1 / (2 noise^2)) is the ratio
    of the output's densities with and without one example, at sample rate q.
    """
    if sample_rate == 1:
        return ORDERS / (2 * noise**2)

    # The integrand is at most 2^a times two Gaussians of unit width, centred at 0 and at a / noise.
    # Two windows therefore hold all of its mass, however small the noise. The integrand is smooth,
    # so an evenly spaced sum converges geometrically.
    orders = ORDERS[:, None]
    window = np.arange(round(2 * HALF_WIDTH / SPACING)) * SPACING
    first_start = np.zeros_like(orders) - HALF_WIDTH
    second_start = np.maximum(HALF_WIDTH, orders / noise - HALF_WIDTH)  # never overlaps the first
    z = np.hstack([first_start + window, second_start + window])  # [orders, points]

    log_sampled = math.log(sample_rate) + z / noise - 0.5 / noise**2
    log_ratio = np.logaddexp(math.log1p(-sample_rate), log_sampled)
    terms = orders * log_ratio - z**2 / 2
    peak = terms.max(axis=1)
    total = np.exp(terms - peak[:, None]).sum(axis=1)
    log_mean = peak + np.log(total * SPACING / math.sqrt(2 * math.pi))
    return np.maximum(log_mean, 0) / (ORDERS - 1)


def epsilon(history: Sequence[tuple[float, float, int]], delta: float) -> float:
    """Return the total epsilon of a list of `(noise_multiplier, sample_rate, steps)`."""
    if not 0 < delta < 1:
        raise MiniclError(f"The privacy delta must lie between 0 and 1, not {delta}.")
    steps_of: Counter[tuple[float, float]] = Counter()
    for noise, sample_rate, steps in history:
        if not (0 <= noise < math.inf and 0 <= sample_rate <= 1 and steps >= 0):
            raise MiniclError(
                f"Cannot account for noise {noise}, sample rate {sample_rate} and {steps} steps: "
                "each must be finite and not negative, and the rate at most 1."
            )
        if sample_rate and steps:
            steps_of[noise, sample_rate] += steps
    if not steps_of:
        return 0.0
    if any(noise == 0 for noise, _ in steps_of):
        return math.inf
    divergences = sum(
        steps * renyi_divergences(*mechanism) for mechanism, steps in steps_of.items()
    )
    # Each order gives a bound on epsilon (Balle et al., 2020). Take the tightest.
    bounds = divergences + np.log1p(-1 / ORDERS) - np.log(delta * ORDERS) / (ORDERS - 1)
    return max(0.0, float(bounds.min()))


@cache
def find_noise(budget: float, delta: float, sample_rate: float, steps: int) -> float:
    """Return the smallest noise multiplier, to 0.01%, that keeps training within the budget."""
    if not 0 < budget < math.inf:
        raise MiniclError(f"The privacy budget epsilon must be positive and finite, not {budget}.")
    smallest = epsilon([(MAX_NOISE, sample_rate, steps)], delta)
    if smallest > budget:
        raise MiniclError(
            f"No amount of noise reaches epsilon {budget:g} at delta {delta:g}: "
            f"the accountant cannot show less than {smallest:.4g}. Raise epsilon or delta."
        )
    low, high = MIN_NOISE, MAX_NOISE
    while high > 1.0001 * low:
        middle = math.sqrt(low * high)
        if epsilon([(middle, sample_rate, steps)], delta) <= budget:
            high = middle
        else:
            low = middle
    return high
