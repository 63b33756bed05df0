"""Our own kernels against the stock ones."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from minicl.core.models import kernels, matmul, padded_attention
from minicl.core.models.matmul import linear


def assert_same_function(ours, stock, *shapes):
    torch.manual_seed(0)
    inputs, found = [torch.randn(shape, requires_grad=True) for shape in shapes], []
    for function in (ours, stock):
        torch.manual_seed(1)
        output = function(*inputs)
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
        found.append([output, *torch.autograd.grad((output * weights).sum(), inputs)])
    assert_close(*found, atol=1e-4, rtol=1e-4)


def test_linear():
    assert_same_function(linear, F.linear, (7, 130), (150, 130))


def test_rms_norm():
    weight = torch.linspace(0.5, 2, 9)
    assert_same_function(
        lambda x: kernels.rms_norm(x, weight, 1e-6),
        lambda x: F.rms_norm(x, [9], weight, 1e-6),
        (5, 9),
    )


def test_the_sliced_loss():
    head, labels = (
        torch.randn(2500, 20, generator=torch.Generator().manual_seed(0)),
        torch.arange(600) * 4,
    )
    assert_same_function(
        lambda x: kernels.token_losses(x, head, labels),
        lambda x: F.cross_entropy(x @ head.T, labels, reduction="none"),
        (600, 20),
    )


def test_attention_with_dropout():
    def stock(q, k, v, bias):
        weights = (0.5 * q @ k.repeat_interleave(2, 1).mT + bias).softmax(-1)
        keep, factor = kernels.draw_mask(weights, 0.3)
        return weights * keep * factor @ v.repeat_interleave(2, 1)

    shapes = (3, 4, 5, 6), (3, 2, 7, 6), (3, 2, 7, 6), (1, 4, 5, 7)
    assert_same_function(
        lambda *inputs: padded_attention.attend(*inputs, 0.5, rate=0.3), stock, *shapes
    )


def test_dropout_has_the_rate_the_mean_and_the_gradient():
    torch.manual_seed(0)
    x, residual = (
        torch.ones(400_001, requires_grad=True),
        torch.full((400_001,), 2.0, requires_grad=True),
    )
    y = kernels.dropout(x, 0.1, plus=residual) - 2
    y.sum().backward()
    assert (y == 0).float().mean() == pytest.approx(0.1, abs=0.002)
    assert y.mean().item() == pytest.approx(1, abs=0.002)
    assert_close(x.grad, y.detach())
    assert residual.grad.unique().tolist() == [1]
    assert not torch.equal(kernels.dropout(x, 0.1), kernels.dropout(x, 0.1))


def test_an_fp16_product_rounds_and_overflows_as_fp16():
    x, weight = torch.randn(5, 16).half().requires_grad_(), torch.randn(7, 16).half()
    ours, stock = linear(x, weight), F.linear(x, weight)
    assert_close(ours, stock)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, stock)))
    assert (
        linear(torch.full((1, 16), 300.0).half(), torch.full((1, 16), 300.0).half()).isinf().all()
    )


def test_a_cpu_without_bf16_multiplies_in_fp32_and_rounds(monkeypatch):
    x, weight = torch.randn(5, 16).bfloat16().requires_grad_(), torch.randn(7, 16).bfloat16()
    stock_linear, seen = F.linear, []
    monkeypatch.setattr(matmul, "LACKS_BF16", True)
    monkeypatch.setattr(
        F, "linear", lambda x, weight: seen.append(x.dtype) or stock_linear(x, weight)
    )
    ours, stock = linear(x, weight), stock_linear(x, weight)
    assert_close(ours, stock)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, stock)))
    assert seen == [torch.float32] * 2


def test_attention_runs_without_cudnn_and_restores_the_setting(monkeypatch):
    is_on, q = torch.backends.cuda.cudnn_sdp_enabled, torch.randn(1, 2, 3, 4, device="meta")
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *arguments, **options: is_on())
    assert padded_attention.attend(q, q, q, None, 1.0) is False
    assert is_on()


def test_an_aligned_bias_has_the_same_shape():
    bias = padded_attention.aligned(torch.empty(2, 3, 5, 21, device="meta"))
    assert bias.shape == (2, 3, 5, 21)
    assert bias.stride() == (480, 160, 32, 1)


@pytest.mark.parametrize("has_avx512", [False, True])
@pytest.mark.parametrize("rows", [1, 7, 200])
def test_a_decoding_product_on_each_kind_of_processor(has_avx512, rows, monkeypatch):
    monkeypatch.setattr(matmul, "HAS_AVX512", has_avx512)
    x, weight = torch.randn(rows, 130), torch.randn(150, 130)
    with torch.no_grad():
        assert_close(linear(x, weight), F.linear(x, weight), atol=1e-4, rtol=1e-4)
