"""Our optimisers against the stock ones, and the learning rate schedules."""

import pytest
import torch
from tiny import make_task, trainer_of
from torch.testing import assert_close

from minicl import Learner
from minicl.core import Training
from minicl.core.training.optimizers import Adafactor, AdamW, Muon, rate_at


@pytest.mark.parametrize("name", ["adamw", "adafactor"])
def test_optimisers(name):
    torch.manual_seed(0)
    theirs = [torch.nn.Parameter(torch.randn(shape)) for shape in ((3, 5), (4,), (6, 1))]
    ours = [torch.nn.Parameter(weight.detach().clone()) for weight in theirs]
    if name == "adamw":
        stock, optimizer = torch.optim.AdamW(theirs, 0.01, weight_decay=0), AdamW(ours)
    else:
        kind = pytest.importorskip("transformers.optimization").Adafactor
        stock, optimizer = (
            kind(theirs, 0.01, scale_parameter=False, relative_step=False),
            Adafactor(ours),
        )
    for count in range(1, 8):
        for their, our in zip(theirs, ours):
            their.grad = torch.randn_like(their) * (count - 1)  # a new A has no gradient at first
            our.grad.copy_(their.grad)
        stock.step()
        optimizer.update(0.01, count)
    assert_close(ours, theirs)


def test_parameter_groups_follow_torchs():
    torch.manual_seed(0)
    theirs = [torch.nn.Parameter(torch.randn(3, 5)) for _ in range(3)]
    ours = [torch.nn.Parameter(weight.detach().clone()) for weight in theirs]

    def groups(weights):
        own = [{"lr": 0.1, "weight_decay": 0.3}, {"weight_decay": 2}, {}]
        return [{"params": [weight], **each} for weight, each in zip(weights, own)]

    stock, optimizer = torch.optim.AdamW(groups(theirs), 0.01, weight_decay=0), AdamW(ours)
    optimizer.set_groups(groups(ours)[:2], 0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(stock, lambda step: 1 / (step + 1))
    for count in range(1, 5):
        for their, our in zip(theirs, ours):
            their.grad = our.grad.copy_(torch.randn_like(their)).clone()
        stock.step()
        schedule.step()
        optimizer.update(0.01 / count, count)
    assert_close(ours, theirs)


def test_muon_follows_torchs():
    generator = torch.Generator().manual_seed(0)
    ours, theirs = (
        [torch.nn.Parameter(torch.zeros(shape)) for shape in ((4, 30), (30, 4))] for _ in range(2)
    )
    optimizer, oracle = Muon(ours), torch.optim.Muon(theirs, lr=0.1, weight_decay=0)
    for count in range(1, 5):
        for one, other in zip(ours, theirs):
            other.grad = one.grad.copy_(torch.randn(one.shape, generator=generator)).clone()
        optimizer.update(0.1, count)
        oracle.step()
    assert all(
        (one - other).norm() < 0.03 * other.norm() for one, other in zip(ours, theirs)
    )  # torch's is in bf16


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.85355, 0.5, 0.14645]),
    ],
)
def test_schedules(schedule, rates):
    training = Training(lr=1.0, warmup_steps=3, schedule=schedule)
    assert [rate_at(step, 7, training) for step in range(7)] == pytest.approx(
        [0.25, 0.5, 0.75, *rates], abs=1e-5
    )


def test_weight_decay_is_that_of_torchs_adamw(llama):
    learner = Learner(llama, "seqlora", max_target_length=4)
    trainer = trainer_of(learner, learner.prepare(make_task(), lr=0.01, weight_decay=5))
    copies = [weight.detach().clone() for weight in trainer.weights.values()]
    oracle = torch.optim.AdamW(copies, lr=0.01, weight_decay=5)
    for _ in range(2):
        trainer.optimizer.gradient.normal_(std=1e-3)
        for copy, weight in zip(copies, trainer.weights.values()):
            copy.grad = weight.grad.clone()
        oracle.step()
        trainer.update(0.01, 0)
        trainer.at.step += 1
    torch.testing.assert_close(trainer.optimizer.weights, copies)
