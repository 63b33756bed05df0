"""What private training costs: Rényi accounting of the Poisson-subsampled Gaussian mechanism."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..messages import MiniclError

# The customary orders, so that our figures can be set beside other libraries'.
ORDERS = np.concatenate([np.arange(11, 110) / 10, np.arange(12, 64)])
LEAST_NOISE, MOST_NOISE = 1e-2, 1e6
REACH, SPACING = 15.0, 0.05  # of the integration grid, in standard deviations


def renyi_divergences(noise: float, sample_rate: float) -> np.ndarray:
    """One step's divergence at each order a: log E[ratio(z)^a] / (a - 1), for z standard normal.

    ratio(z) = 1 - q + q exp(z / noise - 1 / (2 noise^2)) compares the output's density with and without an example.
    """
    if sample_rate == 1:
        return ORDERS / (2 * noise**2)
    # The integrand is at most 2^a times two bells of unit width, at 0 and at a / noise. So two windows hold all of
    # its mass, however small the noise, and on so smooth a function an evenly spaced sum converges geometrically.
    orders = ORDERS[:, None]
    window = np.arange(round(2 * REACH / SPACING)) * SPACING
    z = np.hstack(
        [np.zeros_like(orders) - REACH + window, np.maximum(REACH, orders / noise - REACH) + window]
    )
    log_ratio = np.logaddexp(
        math.log1p(-sample_rate), math.log(sample_rate) + z / noise - 0.5 / noise**2
    )
    terms = orders * log_ratio - z**2 / 2
    peak = terms.max(axis=1)
    log_mean = peak + np.log(
        np.exp(terms - peak[:, None]).sum(axis=1) * SPACING / math.sqrt(2 * math.pi)
    )
    return np.maximum(log_mean, 0) / (ORDERS - 1)


def epsilon(history: Sequence[tuple[float, float, int]], delta: float) -> float:
    """The cost of all the `(noise_multiplier, sample_rate, steps)` in `history` together."""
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
    # Each order bounds epsilon (the conversion of Balle et al., 2020), so the least bound holds.
    bounds = divergences + np.log1p(-1 / ORDERS) - np.log(delta * ORDERS) / (ORDERS - 1)
    return max(0.0, float(bounds.min()))


cost_of = epsilon  # `find_noise` has a parameter of that name


def find_noise(epsilon: float, delta: float, sample_rate: float, steps: int) -> float:
    """The least noise multiplier, to 0.01%, that keeps `steps` steps within the budget."""
    if not 0 < epsilon < math.inf:
        raise MiniclError(f"The privacy budget epsilon must be positive and finite, not {epsilon}.")
    low, high = LEAST_NOISE, MOST_NOISE
    if (least := cost_of([(high, sample_rate, steps)], delta)) > epsilon:
        raise MiniclError(
            f"No amount of noise reaches epsilon {epsilon:g} at delta {delta:g}: the accountant cannot show less than "
            f"{least:.4g}. Raise epsilon or delta."
        )
    while high > 1.0001 * low:
        middle = math.sqrt(low * high)
        low, high = (
            (low, middle)
            if cost_of([(middle, sample_rate, steps)], delta) <= epsilon
            else (middle, high)
        )
    return high
