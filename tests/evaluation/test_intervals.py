"""The paired interval of --versus."""

import json

import numpy as np
import pytest

from minicl.evaluation.intervals import paired_interval, read_differences, t_quantile


def test_the_quantile_equals_scipys():
    stats = pytest.importorskip("scipy.stats")
    for degrees in (1, 2, 4, 30, 10_000):
        assert t_quantile(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=1e-4)


def test_with_new_examples_for_each_seed_it_is_the_paired_t_interval():
    seeds = [[{"a": {(seed, 0): [x], (seed, 1): [x + 2]}}] for seed, x in enumerate([0, 2, 4])]
    assert paired_interval(seeds) == pytest.approx((3, 4.3027 * 2 / 3**0.5), rel=1e-4)
    assert paired_interval(seeds[:1]) == (1, None)


def test_a_negative_covariance_does_not_narrow_the_interval():
    # The two seeds gain on opposite examples. Their means are 0 and 2.
    seeds = [[{"a": {0: [1], 1: [-1]}}], [{"a": {0: [1.5], 1: [2.5]}}]]
    assert paired_interval(seeds) == pytest.approx((1, 12.706), rel=1e-4)


def test_repeating_a_turn_of_a_conversation_does_not_narrow_the_interval(tmp_path):
    def interval(turns):
        for name, factor in ("a", 1), ("b", 0):
            (tmp_path / name).mkdir(exist_ok=True)
            rows = [
                {"task": "t", "prompt": f"{n} {turn}", "conversation": n, "score": factor * n}
                for n in range(9)
                for turn in range(turns)
            ]
            lines = (json.dumps(row | {"references": ["x"]}) for row in rows)
            (tmp_path / name / "predictions.jsonl").write_text("\n".join(lines))
        return paired_interval([[read_differences(tmp_path / "a", tmp_path / "b")]] * 2)

    assert [*interval(1), *interval(6)] == pytest.approx([4, 2.105] * 2, abs=1e-3)


@pytest.mark.parametrize(
    ("seeds", "orders", "of_seed", "of_example", "of_both"),
    [(3, 1, 5, 5, 20), (3, 1, 0, 30, 5), (3, 2, 2, 20, 20), (5, 1, 2, 20, 20), (3, 1, 0, 0, 20)],
)
def test_the_interval_covers_a_known_difference(seeds, orders, of_seed, of_example, of_both):
    """The last three are the standard deviations of the difference's parts."""
    rng, covered = np.random.default_rng(0), []
    for _ in range(500):
        differences = 4 + rng.normal(0, of_seed, (seeds, 1, 1, 1))
        differences = differences + rng.normal(0, of_example, (2, 40))
        differences = differences + rng.normal(0, of_both, (seeds, orders, 2, 40))
        runs = [
            [{task: dict(enumerate(row)) for task, row in enumerate(run)} for run in seed]
            for seed in differences[..., None].tolist()
        ]
        mean, half_width = paired_interval(runs)
        covered.append(abs(mean - 4) <= half_width)
    assert 0.925 <= np.mean(covered) <= 0.985
