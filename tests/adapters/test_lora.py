"""The LoRA branches of a layer."""

import pytest
import torch
from tiny import (
    make_pairs,
    trained,
)
from torch import nn

from minicl import (
    Adapters,
)


@pytest.mark.parametrize("width", [8, 4096])  # the wide one goes through oneDNN
def test_a_second_derivative_is_right(width, monkeypatch):
    monkeypatch.setattr("minicl.core.models.matmul.IS_INTEL", False)
    monkeypatch.setattr("minicl.core.models.matmul.HAS_AVX512", True)
    layer, x = nn.Linear(width, width // 8, bias=False), torch.randn(4, width)
    A, B = Adapters(
        nn.Sequential(layer), "inclora", targets=["0"], lora_rank=4, lora_alpha=4
    ).begin_task()
    nn.init.normal_(B)
    found = []
    for y in (layer(x), x @ layer.weight.T + x @ A.T @ B.T):
        (gradient,) = torch.autograd.grad(y.square().mean(), A, create_graph=True)
        found.append(torch.autograd.grad(gradient.square().sum(), [A, B]))
    for ours, plain in zip(*found):
        assert (ours - plain).norm() < 1e-5 * plain.norm()


def test_lora_dropout_acts_in_training_alone(model):
    losses = {}
    for rate, checkpointing in ((0, False), (0.5, False), (0.5, True)):
        events, options = (
            [],
            {"dropout": 0, "lora_dropout": rate, "grad_checkpointing": checkpointing},
        )
        learner = trained(model, "olora", ["pets"], {"callback": events.append}, **options)
        losses[rate, checkpointing] = [event["loss"] for event in events[1:-1]]
    assert losses[0, False][0] == pytest.approx(
        losses[0.5, False][0], abs=1e-5
    )  # the branch starts at 0
    assert losses[0, False] != pytest.approx(losses[0.5, False], abs=1e-3)
    assert losses[0.5, True] == losses[0.5, False]
    prompts, answers = zip(*make_pairs("pets", 3))
    assert learner.nll(prompts, answers) == learner.nll(prompts, answers)
