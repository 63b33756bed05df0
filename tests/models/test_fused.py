"""Projections that share one product give what they give one by one."""

import copy

import pytest
import torch
from naive import second_task_gradient
from tiny import make_pairs, trained
from torch.testing import assert_close

from minicl import IncLoRA
from minicl.core.models.fused import Fused
from minicl.core.models.layers import Linear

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
    forward = Linear.forward
    monkeypatch.setattr(Linear, "forward", lambda *x: calls.append(x[0]) or forward(*x))
    before = learner.nll(PROMPTS, ANSWERS)
    assert calls
    assert projection not in calls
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
    mlp = learner.network.backbone.model.layers[0].mlp
    mlp.up_proj = copy.deepcopy(projection)
    mlp.up_proj.weight.zero_()
    assert learner.nll(PROMPTS, ANSWERS) != pytest.approx(before)


class Merging(IncLoRA):
    def begin_task(self, lora, data):
        type(self).views = [layer.weight.data for layer in lora.projections.values()]

    def end_task(self, lora, data):
        for view, branches in zip(self.views, lora):
            view += branches.scale * branches.B @ branches.A
            branches.B.zero_()


def test_a_view_of_a_base_weight_stays_valid(llama):
    merged, plain = (trained(llama, method, ["pets"]) for method in (Merging(), "inclora"))
    assert merged.nll(PROMPTS, ANSWERS) == pytest.approx(plain.nll(PROMPTS, ANSWERS), abs=1e-4)


class Watching(IncLoRA):
    def __init__(self, watches_branches: bool):
        super().__init__()
        self.watches_branches = watches_branches

    def batch_loss(self, lora, batch):
        outputs, modules = [], lora if self.watches_branches else lora.projections.values()
        with next(iter(modules)).register_forward_hook(lambda *x: outputs.append(x[2])):
            lora.model.states(batch.examples)
        return outputs[0].square().sum()


@pytest.mark.parametrize("watches_branches", [False, True])
def test_a_hook_within_a_pass_fires_with_checkpointing_too(llama, watches_branches):
    one, other = (
        trained(llama, Watching(watches_branches), ["pets"], grad_checkpointing=is_on)
        for is_on in (False, True)
    )
    assert one.nll(PROMPTS, ANSWERS) == pytest.approx(other.nll(PROMPTS, ANSWERS), abs=1e-4)
