"""Projections that share one product give what they give one by one."""

import pytest
import torch
from naive import second_task_gradient
from tiny import make_pairs, trained
from torch.testing import assert_close

from minicl.models.fused import Fused

PROMPTS, ANSWERS = zip(*make_pairs("pets", 5))


@pytest.mark.parametrize(
    "options",
    [{}, {"targets": "all-linear", "grad_checkpointing": True}, {"lora_dropout": 0.3}],
)
def test_the_gradient_is_that_of_separate_products(model, options, monkeypatch):
    def gradient():
        return second_task_gradient(trained(model, "gainlora_olora", ["pets"], **options))[1:]

    fused = gradient()
    monkeypatch.setattr(Fused, "joined", lambda self: None)
    assert_close(fused, gradient(), atol=1e-4, rtol=1e-3)


def test_projections_are_fused_unless_one_has_a_hook(llama, monkeypatch):
    learner = trained(llama, "olora")
    projection, calls = learner.network.backbone.model.layers[0].self_attn.k_proj, []
    forward = projection.forward
    monkeypatch.setattr(projection, "forward", lambda *x: calls.append(x) or forward(*x))
    before = learner.nll(PROMPTS, ANSWERS)
    assert not calls
    with projection.register_forward_hook(lambda layer, inputs, y: 0 * y):
        assert learner.nll(PROMPTS, ANSWERS) != pytest.approx(before)
    assert learner.nll(PROMPTS, ANSWERS) == before


def test_a_changed_or_replaced_weight_is_used(llama):
    learner = trained(llama, "olora")
    projection = learner.network.backbone.model.layers[0].mlp.up_proj
    before, original = learner.nll(PROMPTS, ANSWERS), projection.weight.clone()
    projection.weight.mul_(2)
    assert learner.nll(PROMPTS, ANSWERS) != pytest.approx(before)
    projection.weight = torch.nn.Parameter(original, requires_grad=False)
    assert learner.nll(PROMPTS, ANSWERS) == before
