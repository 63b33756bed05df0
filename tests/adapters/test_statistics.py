"""The statistics of a task's inputs."""

import torch
from tiny import encode, prompts_and_answers, trained
from torch.testing import assert_close

from minicl.core.training.passes import task_data


def test_statistics_cover_real_tokens_however_they_are_batched(model):
    learner = trained(model, "gainlora_inflora", dropout=0.5)
    network, rows = learner.network, {name: [] for name in learner.adapters.lora.projections}
    pairs = encode(learner, *prompts_and_answers("yard"))
    moments = task_data(network, pairs, network.adapters.lora.task_count - 1).moments(
        dict.fromkeys(rows, 1)
    )
    for name, layer in learner.adapters.lora.projections.items():
        layer.register_forward_pre_hook(
            lambda _, inputs, name=name: rows[name].append(inputs[0].detach().double())
        )
    for pair in pairs:
        network.states([pair], None, all_tokens=True)
    assert len(moments) < len(rows)
    for moment in moments:
        for x in (torch.cat(rows[name]) for name in moment.readers):
            assert_close(moment.mean[0], x.T @ x / len(x), atol=1e-4, rtol=1e-4)
