"""`Adapters` on a user's own module, in the user's own training loop."""

import pytest
import torch
from tiny import PAPER_METHODS, assert_same_state
from torch import nn
from torch.testing import assert_close

from minicl import Adapters, MiniclError


def own_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Dropout(0.1), nn.Linear(24, 12))


def mean(x):
    return x.mean(1)


def small_adapters(method, **options):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
    return Adapters(model, method, targets=["0", "2"], feature_width=8, lora_rank=1, **options)


@pytest.mark.parametrize("method", [*PAPER_METHODS, "routed_lora"])
def test_a_method_trains_in_the_users_loop(method):
    options = {
        "targets": ["0", "3"],
        "feature_width": 16,
        "lora_rank": 2,
        "lora_alpha": 8,
        "memory_eps": 0.9,
    }
    model = own_model()
    adapters, original = Adapters(model, method, **options), own_model().state_dict()
    for task in range(2):
        x, target = (
            torch.randn(8, 5, 16) * 0.3 + torch.randn(16),
            torch.randn(12) / 2,
        )  # [examples, positions, width]
        optimizer, losses = (
            torch.optim.Adam(adapters.begin_task([x[:3], x[3:]], features=mean), 0.02),
            [],
        )
        for _ in range(25):
            with adapters.gated(mean(x)):
                losses.append((model(x) - target).square().mean())
            optimizer.zero_grad()
            (losses[-1] + adapters.penalty()).backward()
            with adapters.constrain():
                optimizer.step()
        adapters.end_task()
        assert losses[-1] < losses[0] / 2, task
    assert model.training
    assert_same_state(model.state_dict(), original)
    twin = Adapters(own_model().eval(), method, **options)
    twin.load_state_dict(adapters.state_dict())
    with adapters.gated(mean(x)), twin.gated(mean(x)):
        assert_close(model.eval()(x), twin.model(x), atol=0, rtol=0)


def test_padding_is_left_out_of_the_statistics():
    x, found = torch.randn(6, 4, 16, generator=torch.Generator().manual_seed(0)), []
    for batch, mask in ((x[:, :3], None), (x, lambda batch: (torch.arange(4) < 3).expand(6, 4))):
        adapters = Adapters(own_model(), "inflora", targets="3")
        adapters.begin_task([batch], mask=mask)
        found.append(adapters.state_dict()["lora.3.A"])
    assert_close(*found, atol=1e-4, rtol=0)


def test_misuse_of_gates_is_refused():
    from torch.utils.checkpoint import checkpoint

    model, x = own_model(), torch.randn(4, 5, 16)
    adapters = Adapters(model, "gainlora_olora", targets="0", feature_width=16)
    with pytest.raises(MiniclError, match="not an iterator"):
        adapters.begin_task(iter([x]), features=mean)
    with pytest.raises(MiniclError, match=r"\[examples, 16\]"):
        adapters.begin_task([x], features=lambda batch: batch)
    adapters.begin_task([x], features=mean)
    with pytest.raises(MiniclError, match=r"adapters\.gated"):
        model(x)
    with adapters.gated(mean(x)):
        with pytest.raises(MiniclError, match="gates for 4 examples"):
            model(x[:2])
        with pytest.raises(MiniclError, match="checkpointing"):
            checkpoint(model, x, use_reentrant=False).sum().backward()


def test_loading_a_state_keeps_the_weights_that_an_optimiser_holds():
    model, x = own_model(), torch.ones(1, 16)
    adapters = Adapters(model, "olora", targets="0")
    weights = adapters.begin_task()
    adapters.load_state_dict(adapters.state_dict())
    model(x).sum().backward()
    assert all(weight.grad is not None for weight in weights)
    with pytest.raises(MiniclError, match="still open"):
        adapters.begin_task()
    with pytest.raises(MiniclError, match="already has adapters"):
        Adapters(model, "olora", targets="0")
    adapters.remove()
    with pytest.raises(MiniclError, match="another model's state"):
        Adapters(model, adapters.method, targets="0")
    assert Adapters(model, "olora", targets="0").begin_task()


@pytest.mark.parametrize(
    ("method", "options"), [("routed_lora", {"warm_start": True}), ("lwf", {}), ("replay", {})]
)
def test_your_own_loop_refuses_what_it_cannot_do(method, options):
    with pytest.raises(MiniclError, match="Use a Learner"):
        small_adapters(method, **options).begin_task([torch.randn(4, 8)], features=lambda x: x)


def test_a_refused_state_changes_nothing():
    source, adapters = small_adapters("routed_lora"), small_adapters("inclora")
    for _ in range(2):
        source.begin_task([torch.randn(4, 8)], features=lambda x: x)
        source.end_task()
    weights, before = adapters.begin_task(), adapters.state_dict()
    with pytest.raises(MiniclError, match="no place here"):
        adapters.load_state_dict(source.state_dict())
    assert_same_state(before, adapters.state_dict())
    assert all(old is new for old, new in zip(weights, adapters.trainable().values()))
