"""GainLoRA's gates, and the methods that it can wrap."""

import pytest
import torch
from tiny import make_task, prompts_and_answers, trained, trainer_of
from torch.testing import assert_close

from minicl import (
    GainLoRA,
    InfLoRA,
    Learner,
    MiniclError,
    RoutedLoRA,
    SeqLoRA,
)


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
@pytest.mark.parametrize("method", ["gainlora_olora", "gainlora_inflora"])
def test_a_new_gate_moves_only_outside_its_memories(model, method, optimizer):
    learner = trained(model, method)
    before = learner.adapters.state_dict()
    learner.learn(make_task("yard"), epochs=3, lr=1e-2, batch_size=5, optimizer=optimizer)
    old, new = learner.adapters.method.task_gates[-2:]
    for index, change in enumerate([new.G1 - old.G1, new.G2 - old.G2, new.key]):
        memory = before[f"method.memories.{index}.basis"]
        assert change.norm() > 0.1
        assert memory.shape[1] > 0
        assert (change.double() @ memory).norm() < 1e-5 * change.norm()


def test_gates_read_the_prompt_alone(model):
    learner, (prompts, _) = trained(model, "gainlora_olora"), prompts_and_answers("pets")
    assert_close(
        learner.gates([*prompts, "the dog " * 50])[:-1],
        torch.cat([learner.gates([p]) for p in prompts]),
    )


@pytest.mark.parametrize("inner", [SeqLoRA, RoutedLoRA])
def test_gainlora_refuses_what_it_cannot_wrap(inner):
    with pytest.raises(MiniclError, match=f"cannot wrap {inner.__name__}"):
        GainLoRA(inner())


def test_a_gates_key_starts_as_long_as_a_uniform_one(t5):
    learner = Learner(t5, GainLoRA(InfLoRA()))
    trainer_of(learner, learner.prepare(make_task()))
    assert learner.adapters.method.task_gates[0].key.norm().item() == pytest.approx((32 / 3) ** 0.5)
