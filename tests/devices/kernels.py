"""The Triton kernels in the interpreter, on the simulated device, against plain float64."""

import logging

import pytest
import torch
from simulated import DEVICE, device  # noqa: F401

from minicl.core.models import nf4, padded_attention
from minicl.core.models.attention import SequenceAttention
from minicl.core.models.fast_paths import ATTENTION, NF4, FastPaths
from minicl.core.models.packing import Packed

attention_kernel = pytest.importorskip("minicl.core.models.attention_kernel")
LENGTHS = [70, 1, 33]


class Case:
    """Random inputs, and dense attention over them that knows nothing of `Packed`."""

    def __init__(self, queries=LENGTHS, keys=None, size=16, key_heads=2, prefix=0, **options):
        self.window, self.is_causal = options.get("window"), options.get("is_causal", False)
        self.fast, self.size, self.prefix = FastPaths([ATTENTION]), size, prefix
        self.lengths = queries, keys or queries
        packed = [
            Packed([[0] * (prefix + n) for n in x], DEVICE, options.get("sizes", "exact"), prefix)
            for x in self.lengths
        ]
        self.counts = [x.count for x in packed]
        torch.manual_seed(0)
        dtype = options.get("dtype", torch.float32)
        shapes = [(len(packed[0].ids), 2, size), *[(len(packed[1].ids), key_heads, size)] * 2]
        self.inputs = [torch.randn(shape).to(dtype) for shape in shapes]
        self.bias = torch.randn(2, *[packed[0].width] * 2) if options.get("has_bias") else None
        bias = None if self.bias is None else self.bias.to(DEVICE, dtype)
        rate = options.get("dropout", 0)
        self.attention = SequenceAttention(*packed, self.fast, 0.3, rate, bias, self.is_causal)

    def places(self, lengths):
        """Each token's row, which is -1 in the prefix, and its position."""
        places = [(-1, position) for position in range(self.prefix)]
        for row, length in enumerate(lengths):
            places += [(row, self.prefix + position) for position in range(length)]
        return torch.tensor(places).T

    def dense(self, q, k, v, keep=1):
        (q_rows, q_at), (k_rows, k_at) = map(self.places, self.lengths)
        seen = (q_rows[:, None] == k_rows) | (k_rows == -1)
        if self.is_causal:
            distances = q_at[:, None] - k_at
            seen &= (distances >= 0) & (distances < (self.window or 999))
        q, k, v = (x.expand(-1, 2, -1).transpose(0, 1) for x in (q, k, v))
        scores = 0.3 * q[:, : len(q_at)] @ k[:, : len(k_at)].mT
        if self.bias is not None:
            scores = scores + self.bias[:, q_at[:, None], k_at]
        weights = scores.masked_fill(~seen, -torch.inf).softmax(-1) * keep
        return (weights @ v[:, : len(k_at)]).transpose(0, 1).flatten(1)

    def ours(self, *inputs):
        torch.manual_seed(1)
        return self.attention(None, *(x.to(DEVICE) for x in inputs), self.window).cpu()

    def error(self, keep=1):
        """The largest relative error of the output and the gradients."""
        leaves = [x.clone().requires_grad_() for x in self.inputs]
        exact = [x.double().requires_grad_() for x in self.inputs]
        found, expected = self.ours(*leaves), self.dense(*exact, keep)
        assert found.isfinite().all()
        found = found[: len(expected)]
        grad = torch.randn_like(found)
        pairs = zip(
            [found, *torch.autograd.grad(found, leaves, grad)],
            [expected, *torch.autograd.grad(expected, exact, grad.double())],
        )
        return torch.stack([(x - y).norm() / y.norm() for x, y in pairs]).max().item()


CASES = {
    "a bias and fillers": {"has_bias": True, "sizes": "fixed"},
    "a bias of an odd width": {"has_bias": True, "queries": [9, 3], "size": 6},
    "cross-attention": {"queries": [3, 66, 4], "keys": LENGTHS, "sizes": "bucketed"},
    "a prefix and shared heads": {"is_causal": True, "prefix": 67, "key_heads": 1},
    "no prefix": {"is_causal": True, "queries": [65, 7], "size": 24},
    "a sliding window": {"is_causal": True, "prefix": 20, "window": 25, "sizes": "fixed"},
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("allowed", [{ATTENTION}, set()], ids=["kernel", "plain"])
def test_attention_and_its_gradients(name, allowed):
    case = Case(**CASES[name])
    case.fast.allowed = allowed
    assert case.error() < 1e-5
    assert case.fast.used == allowed


@pytest.mark.parametrize("tiles", ["MEDIUM_TILES", "SMALL_TILES"])
def test_the_tiles_of_smaller_cards(tiles, monkeypatch):
    monkeypatch.setattr(attention_kernel, "tiles_for", lambda *x: getattr(attention_kernel, tiles))
    case = Case([35, 2], is_causal=True, prefix=18, key_heads=1)
    assert case.error() < 1e-5
    assert case.fast.used == {ATTENTION}


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 2e-3), (torch.bfloat16, 1e-2)])
def test_half_precision(dtype, limit):
    case = Case([20, 3], is_causal=True, prefix=5, dtype=dtype)
    assert case.error() < limit
    assert case.fast.used == {ATTENTION}


def test_dropout_keeps_its_share_and_the_same_weights_in_both_passes():
    case = Case([40, 24], size=64, dropout=0.25)
    q, k, _ = case.inputs
    # With equal scores and one-hot values, the output shows the mask.
    weights = case.ours(0 * q, k, torch.eye(64)[:, None].repeat(1, 2, 1))
    keep = (weights.view(64, 2, 64).transpose(0, 1) > 0) / 0.75
    assert keep[:, :40, :40].mean().item() == pytest.approx(1, abs=0.03)
    assert not keep[0].equal(keep[1])
    assert case.error(keep) < 1e-5
    assert case.fast.used == {ATTENTION}


def swap(place):
    """A fault in the kernel's launch: this tensor among its arguments comes out negated."""

    def fault(launch, kernel, grid, *arguments, **options):
        launch(kernel, grid, *arguments, **options)
        name, index = place
        if kernel.__name__ == name:
            arguments[index].neg_()

    return fault


def other_mask(launch, kernel, grid, *arguments, **options):
    if kernel.__name__ == "key_gradient_kernel":
        arguments = [x + 1 if i == 11 else x for i, x in enumerate(arguments)]  # the seed
    launch(kernel, grid, *arguments, **options)


def no_room(*arguments, **options):
    raise RuntimeError("out of resource: shared memory,\nRequired: 66560")


FAULTS = {
    "output": swap(("forward_kernel", 3)),
    "dq": swap(("query_gradient_kernel", 6)),
    "dk": swap(("key_gradient_kernel", 5)),
    "error": no_room,
    "mask": other_mask,
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_kernel_is_not_used(name, monkeypatch, caplog):
    launch, case = attention_kernel.launch, Case([9, 4], dropout=0.5 * (name == "mask"))
    monkeypatch.setattr(attention_kernel, "launch", lambda *x, **y: FAULTS[name](launch, *x, **y))
    with caplog.at_level(logging.INFO):
        errors = [case.error(), case.error()]
    (line,) = caplog.messages
    assert ("shared memory, Required" if name == "error" else "gives other values") in line
    assert not case.fast.used
    assert name == "mask" or max(errors) < 1e-5


def test_inputs_that_are_not_finite_decide_nothing():
    case = Case([5, 2])
    q, k, v = case.inputs
    assert not case.ours(q, k, v * torch.inf).isfinite().all()
    assert case.error() < 1e-5
    assert case.fast.used == {ATTENTION}


def test_plain_attention_is_deterministic_in_its_own_backward_pass_only(monkeypatch):
    modes, real = [], torch.nn.functional.scaled_dot_product_attention

    def watched(x):
        x.register_hook(lambda grad: modes.append(torch.are_deterministic_algorithms_enabled()))
        return x

    monkeypatch.setattr(
        padded_attention.F, "scaled_dot_product_attention", lambda *x, **y: watched(real(*x, **y))
    )
    x = torch.ones(1, 1, 2, 8, device=DEVICE, requires_grad=True)
    watched(padded_attention.attend(watched(2 * x), x, x, None, 1.0)).sum().backward()
    assert modes == [False, True, False]


@pytest.mark.parametrize("shape", [(48, 100), (3, 7)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_nf4(shape, dtype):
    packed, absmax = nf4.quantize(torch.randn(shape))
    fast = FastPaths([NF4])
    found = nf4.dequantize(packed.to(DEVICE), absmax.to(DEVICE), shape, dtype, fast)
    assert found.cpu().equal(nf4.expand_plainly(packed, absmax, shape, dtype))
    assert fast.used == {NF4}


def test_a_faulty_nf4_kernel_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr("minicl.core.models.nf4_kernel.expand", lambda *x: torch.zeros(2, 64))
    packed, absmax = nf4.quantize(torch.ones(2, 64))
    assert nf4.dequantize(packed, absmax, (2, 64), torch.float32, FastPaths([NF4])).eq(1).all()
    assert "NF4 gives other values" in caplog.text
