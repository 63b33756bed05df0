"""Plain losses and gradients, one example at a time, to compare the methods with."""

import pytest
import torch
import torch.nn.functional as F
from tiny import (
    make_task,
    trainer_of,
)


def logits_of(network, pair):
    return network.states([pair], None, all_tokens=True) @ network.backbone.head.T


def second_task_gradient(learner, edit=True):
    """A trainer on a second task, with its loss and gradient on all of that task.

    The weights are first moved away from where the last task ended, so that penalties are not 0.
    """
    trainer = trainer_of(learner, learner.prepare(make_task("farm")))
    for weight in trainer.weights.values() if edit else ():
        weight.detach().add_(
            0.04 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
        )
    loss, penalty, _ = trainer.compute_gradient(trainer.own_pairs)
    return trainer, loss + penalty, trainer.optimizer.gradient.clone()


def task_loss(network, pairs):
    losses = [
        F.cross_entropy(logits_of(network, x), torch.tensor(x.answer).long(), reduction="sum")
        for x in pairs
    ]
    return sum(losses) / sum(len(pair.answer) for pair in pairs)


def assert_gradient(loss, weights, found_loss, found):
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights)])
    assert found_loss == pytest.approx(loss.item(), rel=1e-4)
    assert (found - expected).norm() < 1e-4 * expected.norm()
