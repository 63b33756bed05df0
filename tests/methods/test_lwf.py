"""Learning without forgetting against a naive version."""

import copy

import pytest
import torch
from naive import assert_gradient, logits_of, second_task_gradient, task_loss
from tiny import (
    trained,
)

from minicl import (
    SeqLoRA,
)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lwf_against_a_naive_version(model, checkpointing):
    learner = trained(
        model,
        "lwf",
        ["pets"],
        dropout=0,
        lwf_weight=3,
        token_budget=60,
        grad_checkpointing=checkpointing,
    )
    teacher = copy.deepcopy(learner).network
    trainer, loss, gradient = second_task_gradient(learner)
    p = torch.cat([logits_of(teacher, pair).detach() for pair in trainer.pairs]).div(2).softmax(-1)
    q = torch.cat([logits_of(learner.network, pair) for pair in trainer.pairs]).div(2).softmax(-1)
    distance = (p * (p / q).log()).sum(-1).mean()
    assert distance > 1e-3
    expected = task_loss(learner.network, trainer.pairs) + 3 * distance
    assert_gradient(expected, list(trainer.weights.values()), loss, gradient)


def test_the_teacher_has_no_dropout(t5):
    seen = []

    class Looking(SeqLoRA):
        def batch_loss(self, lora, batch):
            seen.append([batch.logits_with({}), batch.logits_with({}), batch.logits])

    trained(t5, Looking(), ["pets"], dropout=0.5)
    assert all(one.equal(two) and not one.equal(student) for one, two, student in seen)
    assert seen
