"""EWC against a naive version."""

import collections

import pytest
import torch
from naive import assert_gradient, second_task_gradient, task_loss
from tiny import (
    make_task,
    tokenizer_of,
    trained,
)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_ewc_against_a_naive_version(model, checkpointing):
    learner = trained(
        model,
        "ewc",
        [],
        dropout=0,
        ewc_lambda=30,
        token_budget=60,
        grad_checkpointing=checkpointing,
    )
    network, fisher = learner.network, collections.Counter()
    for name in ("pets", "yard"):
        learner.learn(make_task(name), epochs=1, lr=1e-2)
        weights = list(learner.adapters.lora.parameters())
        for pair in (pairs := tokenizer_of(learner).encode(make_task(name).train, None)):
            for index, gradient in enumerate(
                torch.autograd.grad(task_loss(network, [pair]), weights)
            ):
                fisher[index] += gradient.square() / len(pairs)
    anchors = [weight.detach().clone() for weight in weights]
    trainer, loss, gradient = second_task_gradient(learner)
    penalty = 15 * sum(
        (fisher[i] * (weights[i] - anchors[i]) ** 2).sum() for i in range(len(weights))
    )
    assert penalty > 0.01
    assert_gradient(task_loss(network, trainer.pairs) + penalty, weights, loss, gradient)
