"""The subspace memory."""

import torch
from torch.testing import assert_close

from minicl.core.adapters.subspace import Coverage, Memory


def test_the_memory_grows_to_the_threshold():
    def size_after(task_number, eps, horizon=15):
        memory = Memory(4, "x")
        memory.extend(
            torch.diag(torch.tensor([0.6, 0.3, 0.08, 0.02]).double().sqrt()),
            Coverage(eps, horizon),
            task_number,
        )
        assert_close(memory.basis, torch.eye(4).double()[:, : memory.basis.shape[1]])
        return memory.basis.shape[1]

    assert [size_after(2, eps) for eps in (0.5, 0.85, 0.95, 0.99)] == [1, 2, 3, 4]
    # The first task keeps one direction fewer, but at least one.
    assert [size_after(1, eps) for eps in (0.5, 0.85, 0.95, 0.99)] == [1, 1, 2, 3]
    assert [size_after(number, 0.5, horizon=10) for number in (2, 4, 10, 99)] == [1, 2, 3, 3]


def test_new_directions_are_those_that_the_data_uses_most():
    C = torch.diag(torch.tensor([1.0, 9.0, 2.0, 5.0], dtype=torch.float64))
    assert (
        Memory(4, "")
        .new_directions(C, 2, torch.Generator())
        .allclose(torch.eye(4).double()[[1, 3]])
    )


def test_the_directions_and_shares_are_those_of_an_svd_down_to_the_noise_floor():
    generator = torch.Generator().manual_seed(0)
    axes = torch.linalg.qr(torch.randn(24, 24, generator=generator).double()).Q
    C = axes * torch.logspace(0, -7, 24).double() @ axes.T
    memory = Memory(24, "x")
    memory.basis = torch.linalg.qr(torch.randn(24, 3, generator=generator).double()).Q
    expected, values, _ = torch.linalg.svd(C - memory.basis @ memory.basis.T @ C)
    count = int((values > 1e-5 * C.norm()).sum())
    vectors, shares = memory._residual(C)
    assert 10 < count < 21
    assert_close(shares, (values[:count] / C.norm()).square(), rtol=1e-5, atol=0)
    assert_close(
        (vectors.T @ expected[:, :count]).abs(), torch.eye(count).double(), atol=1e-5, rtol=0
    )
