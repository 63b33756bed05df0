"""What the hooks of `Method` receive, and how a method's state is saved."""

import collections

import pytest
import torch
from naive import assert_gradient, task_loss
from own_methods import Mixture, Noisy
from tiny import (
    assert_same_state,
    make_task,
    tokenizer_of,
    trained,
)
from torch import nn

from minicl import (
    Learner,
    Method,
    MiniclWarning,
    SeqLoRA,
)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_step_observes_each_real_token_once(model, checkpointing):
    counts = []

    class Counting(SeqLoRA):
        def observe_layer(self, name, x, y):
            return torch.tensor(float(len(x)))

        def before_step(self, lora, observed):
            counts.append({int(count) for count in observed.values()})

    learner = trained(
        model,
        Counting(),
        ["pets"],
        {"batch_size": 13},
        token_budget=60,
        grad_checkpointing=checkpointing,
    )
    pairs = tokenizer_of(learner).encode(make_task().train, None)
    prompts, answers = (sum(len(pair[side]) for pair in pairs) for side in (0, 1))
    assert counts == [
        {prompts, answers}
        if learner.network.backbone.is_encoder_decoder
        else {prompts + answers - 13}
    ]


def test_gradients_of_a_methods_own_weights(t5):
    class Asking(Mixture):
        def end_task(self, lora, data):
            found.update(data.gradients(lambda gradient: gradient))

    found = {}
    learner = trained(t5, Asking(), ["pets"])
    pairs = tokenizer_of(learner).encode(make_task().train, None)
    loss = sum(task_loss(learner.network, [pair]) for pair in pairs) / len(pairs)
    assert_gradient(
        loss, list(found), loss.item(), torch.cat([x.flatten() for x in found.values()])
    )


def test_every_hook_is_seeded(t5):
    states = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        states.append(trained(t5, Noisy()).adapters.state_dict())
        assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(seed))
    assert_same_state(*states)


def test_a_gate_is_in_test_mode_at_test_time(t5):
    class Dropping(Method):
        def grow(self, lora, feature_width):
            lora.add_branch()
            self.drop = nn.Dropout(0.5)

        def gates(self, features, task):
            modes.append(self.drop.training)
            return 1 + self.drop(features)[:, :1]

    modes = []
    learner = trained(t5, Dropping(), ["pets"])
    assert True in modes
    modes.clear()
    learner.nll(["a dog"], ["a"])
    assert modes
    assert True not in modes


def test_state_made_at_any_time_is_saved(t5, tmp_path):
    class Keeping(SeqLoRA):
        def __init__(self):
            super().__init__()
            self.seen, self.same = [], collections.deque([1])

        def end_task(self, lora, data):
            self.register_buffer(f"mean{lora.task_count}", data.features().mean(0))
            self.seen.append({3: (data.features()[0], "text", None)})

    learner = trained(t5, Keeping())
    learner.save(tmp_path)
    saved, loaded = (
        learner.adapters.method,
        Learner.load(tmp_path, method=Keeping()).adapters.method,
    )
    assert loaded.mean2.equal(saved.mean2)
    assert loaded.seen[1][3][0].equal(saved.seen[1][3][0])
    assert loaded.seen[1][3][1:] == ("text", None)
    assert not hasattr(
        Learner.load(tmp_path, method=Keeping(), after="pets").adapters.method, "mean2"
    )
    saved.same.append(2)
    with pytest.warns(MiniclWarning, match="same holds a deque, which cannot be saved"):
        learner.save(tmp_path)
