"""Rolling the adapters back."""

import torch
from tiny import assert_same_state
from torch import nn

from minicl import Adapters


def test_a_snapshot_undoes_a_task_and_keeps_the_parameters():
    model = nn.Sequential(nn.Linear(8, 8))
    adapters = Adapters(model, "gainlora_olora", targets="0", feature_width=8, memory_eps=0.5)
    x = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))
    weights = adapters.begin_task([x], features=lambda batch: batch)
    adapters.end_task()
    before = adapters.state_dict()

    restore = adapters.snapshot()
    for weight in weights:
        weight.detach().add_(1)
    adapters.grow()
    adapters.method.added_later = 1
    restore()

    assert_same_state(adapters.state_dict(), before)
    assert not hasattr(adapters.method, "added_later")
    assert list(map(id, adapters.trainable().values())) == list(map(id, weights))
