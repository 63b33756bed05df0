"""MIGU against a naive version."""

import collections

import torch
from naive import second_task_gradient, task_loss
from tiny import (
    trained,
)


def test_migu_against_a_naive_version(model):
    learner = trained(model, "migu", ["pets"], dropout=0, token_budget=60, lora_rank=4)
    plain = trained(
        model, "seqlora", ["pets"], dropout=0, token_budget=60, lora_rank=4
    ).adapters.state_dict()
    assert all(
        x.allclose(plain[name], atol=1e-4) for name, x in learner.adapters.state_dict().items()
    )
    trainer, _, _ = second_task_gradient(learner)
    lora, seen = learner.adapters.lora, collections.defaultdict(list)
    whole = {weight: weight.grad.clone() for weight in lora.parameters()}
    learner.adapters.before_step()
    for layer in lora.projections.values():
        layer.register_forward_hook(lambda layer, inputs, y: seen[layer].append((inputs[0], y)))
    task_loss(learner.network, trainer.pairs)
    for layer, part in zip(lora.projections.values(), lora):
        x, y = map(torch.cat, zip(*seen[layer]))
        for weight, outputs in ((part.A, x @ part.A.T), (part.B, y)):
            sizes = outputs.abs().sum(0)
            kept = sizes >= sizes.quantile(0.7)
            assert weight.grad[kept].equal(whole[weight][kept])
            assert not weight.grad[~kept].any()
            assert not kept.all()
