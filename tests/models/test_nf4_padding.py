"""NF4 on weights that do not fill their last block."""

import pytest
import torch

from minicl.core.models import nf4


@pytest.mark.parametrize(
    ("shape", "blocks"), [((1, 1), 1), ((7, 9), 1), ((5, 13), 2), ((9, 20), 3)]
)
def test_the_last_block_is_filled_with_zeros(shape, blocks):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    padded = torch.zeros(blocks * nf4.BLOCK)
    padded[: weight.numel()] = weight.flatten()
    packed, absmax = nf4.quantize(weight)
    expected_packed, expected_absmax = nf4.quantize(padded)
    assert torch.equal(packed, expected_packed)
    assert torch.equal(absmax, expected_absmax)

    error = nf4.expand_plainly(packed, absmax, shape, torch.float32) - weight
    assert error.abs().max() <= absmax.max() * nf4.LEVELS.diff().max() / 2
