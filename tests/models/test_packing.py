"""Grouping examples by length."""

from types import SimpleNamespace

import pytest
import torch

from minicl.core.batching import grouped
from minicl.core.models.packing import bucket


@pytest.mark.parametrize("seed", range(20))
def test_groups_hold_each_index_once_within_the_budget(seed):
    lengths = torch.randint(
        1, 60, (seed * 3,), generator=torch.Generator().manual_seed(seed)
    ).tolist()
    groups = grouped(SimpleNamespace(token_limit=50, largest_batch=0), lengths, 70)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    assert all(
        len(group) == 1 or len(group) * max(lengths[i] for i in group) <= 50 for group in groups
    )


def test_buckets_are_few_and_waste_little():
    counts = range(128, 4097)
    assert all(count <= bucket(count) <= count * 17 / 16 for count in counts)
    assert len(set(map(bucket, counts))) == 81
