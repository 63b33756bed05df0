import itertools
import math

import pytest

from minicl.core.messages import MiniclError
from minicl.privacy.accountant import ORDERS, epsilon, find_noise, renyi_divergences


def assert_same_as_opacus(history, delta):
    accountant = pytest.importorskip("opacus.accountants").RDPAccountant()
    accountant.history = list(history)
    assert epsilon(history, delta) == pytest.approx(accountant.get_epsilon(delta), rel=1e-4), (
        history
    )


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_epsilon_equals_opacus():
    for noise, (rate, steps) in itertools.product(
        [0.3, 0.8, 5], [(1e-4, 100_000), (0.02, 500), (0.3, 1), (1, 20)]
    ):
        assert_same_as_opacus([(noise, rate, steps)], 1e-5)
    assert_same_as_opacus([(0.7, 0.01, 300), (1.5, 0.1, 50), (0.7, 0.01, 20), (9.0, 1.0, 3)], 1e-7)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Optimal order")
def test_epsilon_equals_opacus_on_a_wide_grid():
    noises, rates = [0.05, 0.1, 0.2, 0.5, 1, 2, 10, 100], [1e-5, 1e-3, 0.03, 0.2, 0.5, 0.99, 1]
    for noise, rate, (steps, delta) in itertools.product(
        noises, rates, [(1, 1e-3), (300, 1e-5), (100_000, 1e-9)]
    ):
        assert_same_as_opacus([(noise, rate, steps)], delta)


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.6, 2, 50])
@pytest.mark.parametrize("rate", [1e-4, 0.1, 0.9])
def test_whole_orders_equal_the_binomial_expansion(noise, rate):
    divergences = dict(zip(ORDERS, renyi_divergences(noise, rate)))
    for order in (2, 7, 30, 63):
        terms = [
            math.log(math.comb(order, k) * rate**k * (1 - rate) ** (order - k))
            + k * (k - 1) / (2 * noise**2)
            for k in range(order + 1)
        ]
        expected = (max(terms) + math.log(sum(math.exp(term - max(terms)) for term in terms))) / (
            order - 1
        )
        assert divergences[order] == pytest.approx(expected, rel=1e-8, abs=1e-13)


@pytest.mark.parametrize(
    ("budget", "rate", "steps"), [(8, 0.03, 300), (0.2, 1, 1000), (100, 1e-4, 1)]
)
def test_the_noise_found_is_just_enough(budget, rate, steps):
    noise = find_noise(budget, 1e-5, rate, steps)
    assert (
        epsilon([(noise, rate, steps)], 1e-5)
        <= budget
        < epsilon([(noise * 0.999, rate, steps)], 1e-5)
    )


def test_steps_compose():
    once = epsilon([(1, 0.05, 100)], 1e-5)
    assert once < epsilon([(1, 0.05, 100)] * 2, 1e-5) == epsilon([(1, 0.05, 200)], 1e-5) < 2 * once


def test_no_data_costs_nothing_and_no_noise_everything():
    assert epsilon([], 1e-5) == epsilon([(1, 0.1, 0), (1, 0, 10)], 1e-5) == 0
    assert epsilon([(0, 0.1, 1)], 1e-5) == math.inf


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0.01, 1e-5, 0.1, 10), "Raise epsilon"),
        ((0, 1e-5, 0.1, 10), "positive"),
        ((math.nan, 1e-5, 0.1, 10), "positive"),
        ((1, 1, 0.1, 10), "delta"),
        ((1, 1e-5, 1.5, 10), "rate 1.5"),
        ((1, 1e-5, 0.1, -1), "-1 steps"),
    ],
)
def test_impossible_requests_are_refused(arguments, message):
    with pytest.raises(MiniclError, match=message):
        find_noise(*arguments)
