"""Every custom backward pass in bf16 and fp16, measured against float64.

Its error may be at most 1.3 times that of plain torch in the same precision.
"""

import re

import pytest
import torch
import torch.nn.functional as F
from tiny import ROOT, trained

from minicl.core.models import divergence, kernels, matmul, nf4, padded_attention
from minicl.core.models.fast_paths import FastPaths
from minicl.core.training import passes

ALLOWED = 1.3
pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def gradients(function, inputs, dtype, rounded_to, scale=1.0):
    """The inputs and the incoming gradient are the same rounded numbers in every precision."""
    inputs = [x.to(rounded_to).to(dtype).requires_grad_() for x in inputs]
    torch.manual_seed(1)
    output = function(*inputs)
    incoming = (scale * randn(*output.shape, seed=2)).to(rounded_to).to(output.dtype)
    return [gradient.double() for gradient in torch.autograd.grad(output, inputs, incoming)]


def assert_as_accurate(ours, plain, inputs, dtype):
    exact = gradients(plain, inputs, torch.float64, dtype)
    found, allowed = gradients(ours, inputs, dtype, dtype), gradients(plain, inputs, dtype, dtype)
    for truth, our, their in zip(exact, found, allowed):
        assert (our - truth).norm() <= ALLOWED * (their - truth).norm()


@pytest.mark.parametrize(
    "low, high", [(0, 0.5), (0.5, 0.9), (0.9, 0.99), (0.99, 0.999), (0.999, 1)]
)
def test_the_loss_at_each_level_of_confidence(dtype, low, high):
    head = (randn(2500, 64) / 8).to(dtype)
    labels = torch.arange(600) * 4
    hidden = randn(600, 64, seed=1) + torch.linspace(0, 24, 600)[:, None] * head[labels].float()

    def plain(x):
        logits = x @ head.to(x.dtype).T
        wide = torch.promote_types(x.dtype, torch.float32)
        return F.cross_entropy(logits.to(wide), labels, reduction="none")

    chance = (-plain(hidden.to(dtype).double())).exp()
    chosen = (low < chance) & (chance <= high)
    assert chosen.sum() >= 20
    (exact,) = gradients(plain, [hidden], torch.float64, dtype, scale=1024)  # fp16's loss scale

    def median_error(function):
        (found,) = gradients(function, [hidden], dtype, dtype, scale=1024)
        return ((found - exact).norm(dim=1) / exact.norm(dim=1))[chosen].median()

    ours = median_error(lambda x: kernels.token_losses(x, head, labels))
    assert ours <= ALLOWED * median_error(plain)


def test_a_logit_that_overflows_is_not_hidden(dtype):
    hidden = torch.full((1, 4), torch.finfo(dtype).max / 2, dtype=dtype)
    head = torch.tensor([[1.0] * 4, [0.0] * 4], dtype=dtype)
    assert not kernels.token_losses(hidden, head, torch.tensor([0])).isfinite().any()


def test_linear(dtype, monkeypatch):
    monkeypatch.setattr(matmul, "LACKS_BF16", True)
    assert_as_accurate(matmul.linear, F.linear, [randn(40, 130), randn(150, 130, seed=1)], dtype)


@pytest.mark.parametrize("distance", [1, 0.1, 0.01])
def test_the_divergence_near_and_far_from_its_target(dtype, distance):
    head, target = randn(2500, 64) / 4, randn(200, 64, seed=1).to(dtype)

    def plain(x, own_head):
        wide = torch.promote_types(x.dtype, torch.float32)
        log_p = F.linear(target.to(x), own_head.detach()).to(wide).log_softmax(1)
        log_q = F.linear(x, own_head).to(wide).log_softmax(1)
        return F.kl_div(log_q, log_p, reduction="sum", log_target=True)

    inputs = [target + distance * randn(200, 64, seed=3), head]
    assert_as_accurate(lambda x, y: divergence.summed_kl(x, y, target, y), plain, inputs, dtype)


def test_rms_norm(dtype):
    weight = torch.linspace(0.5, 2, 96).to(dtype)
    assert_as_accurate(
        lambda x: kernels.rms_norm(x.float(), weight.float(), 1e-6).to(
            dtype
        ),  # as the layer calls it
        lambda x: F.rms_norm(x, [96], weight.to(x.dtype), 1e-6),
        [randn(50, 96)],
        dtype,
    )


def test_dropout(dtype):
    def plain(x, plus):
        keep, factor = kernels.draw_mask(x, 0.1)
        return plus + x * keep * factor

    inputs = [randn(50, 96), randn(50, 96, seed=1)]
    assert_as_accurate(lambda x, plus: kernels.dropout(x, 0.1, plus), plain, inputs, dtype)


def test_attention_with_dropout(dtype):
    def plain(q, k, v, bias):
        weights = (0.3 * q @ k.mT + bias).softmax(-1)
        keep, factor = kernels.draw_mask(weights, 0.1)
        return weights * keep * factor @ v

    shapes = [(3, 4, 20, 16), (3, 4, 30, 16), (3, 4, 30, 16), (1, 4, 20, 30)]
    inputs = [randn(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert_as_accurate(
        lambda *given: padded_attention.attend(*given, 0.3, rate=0.1), plain, inputs, dtype
    )


def test_nf4(dtype):
    packed, absmax = nf4.quantize(randn(150, 130, seed=1))
    weight = nf4.expand_plainly(packed, absmax, (150, 130), torch.float64)
    assert_as_accurate(
        lambda x: nf4.NF4Product.apply(x, packed, absmax, (150, 130), FastPaths()),
        lambda x: F.linear(x, weight.to(x.dtype)),
        [randn(40, 130)],
        dtype,
    )


def test_the_tap_passes_the_gradient_on_unchanged(dtype):
    seen = []

    def tapped(y):
        return passes._Tap.apply(y, y.detach(), lambda x, gradient: seen.append(gradient))

    (found,) = gradients(tapped, [randn(5, 7)], dtype, dtype)
    assert found.equal(randn(5, 7, seed=2).to(dtype).double())
    assert found.equal(seen[0].double())


def test_ellas_penalty_stays_in_fp32_under_autocast(dtype, llama):
    adapters = trained(llama, "ella").adapters
    expected = adapters.penalty()
    with torch.autocast("cpu", dtype):
        assert adapters.penalty() == expected > 0


def test_this_file_covers_every_custom_backward_pass(dtype):
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "minicl").rglob("*.py"))
    assert set(re.findall(r"class (\w+)\(torch\.autograd\.Function\)", sources)) == {
        "_FrozenHeadLoss",
        "_Linear",
        "_FrozenRMSNorm",
        "_Dropout",
        "_DroppedAttention",
        "NF4Product",
        "_Tap",
        "_Overlap",
        "_SummedKL",
        "PackedAttention",  # these two need a device, and are in tests/devices/kernels.py
        "_Deterministic",
    }
