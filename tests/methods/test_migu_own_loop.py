"""Which forward passes MIGU observes in a user's own loop."""

import pytest
import torch
from tiny import assert_same_state
from torch import nn
from torch.utils.checkpoint import checkpoint

from minicl import Adapters, MiniclWarning


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.used = nn.Linear(8, 10)
        self.spare = nn.Linear(8, 10)

    def forward(self, x):
        return self.used(x)


def train(is_training=True, method="migu", targets="used", forward=None):
    """Return the state after two tasks. `forward` takes the model and a batch."""
    torch.manual_seed(0)
    model = TwoHeads()
    adapters = Adapters(model.eval(), method, targets=targets)
    for x in torch.randn(2, 6, 8):
        optimizer = torch.optim.SGD(adapters.begin_task(), 0.01)
        model.train(is_training)
        for _ in range(3):
            optimizer.zero_grad()
            output = forward(model, x) if forward else model(x)
            output.square().mean().backward()
            with adapters.constrain():
                optimizer.step()
        adapters.end_task()
        model.eval()(100 * x.flip(1))  # between tasks, with gradients on
    return adapters.state_dict()


def test_a_loop_in_eval_mode_trains_as_one_in_training_mode():
    state = train(is_training=False)
    assert_same_state(state, train(is_training=True))
    unmasked = train(is_training=False, method="seqlora")
    assert not torch.equal(state["lora.used.B"], unmasked["lora.used.B"])


@pytest.mark.parametrize(("is_training", "has_gradients"), [(True, True), (False, False)])
def test_a_validation_pass_is_not_observed(is_training, has_gradients):
    def validate_first(model, x):
        with torch.set_grad_enabled(has_gradients):
            model.eval()(100 * x.flip(1))
        return model.train(is_training)(x)

    assert_same_state(train(is_training, forward=validate_first), train())


@pytest.mark.filterwarnings("error::minicl.MiniclWarning")
def test_a_layer_that_never_runs_is_left_alone():
    state = train(targets=["used", "spare"])
    assert not state["lora.spare.B"].any()
    assert torch.equal(state["lora.used.B"], train()["lora.used.B"])


def test_a_layer_that_trains_unobserved_gets_a_warning():
    def reentrant(model, x):
        return checkpoint(model, x.clone().requires_grad_(), use_reentrant=True)

    with pytest.warns(MiniclWarning, match="no forward pass of used"):
        train(forward=reentrant)
