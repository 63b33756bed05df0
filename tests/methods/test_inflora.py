"""InfLoRA keeps each new branch orthogonal to its memory."""

import pytest
import torch
from tiny import assert_same_state, make_task, trained
from torch.testing import assert_close

from minicl import MiniclError, Task


@pytest.mark.parametrize("chunks", [1, 4])
@pytest.mark.parametrize("low_rank", [False, True])
def test_the_new_a_of_inflora_is_orthogonal_to_the_memory(model, low_rank, chunks):
    rank = 8 // chunks
    learner = trained(model, "inflora", ["pets"], lora_rank=rank, chunks=chunks, memory_eps=0.8)
    before = learner.adapters.state_dict()
    learner.learn(Task("same", train=[("a", "")] * 3) if low_rank else make_task("farm"), epochs=1)
    for name, branches in learner.adapters.lora.items():
        reader = name.replace("v_proj", "q_proj").replace("SelfAttention.q", "SelfAttention.v")
        if "EncDecAttention.v" in name:  # all of them read the encoder's output
            reader = "decoder.block.0.layer.1.EncDecAttention.v"
        for index, part in enumerate(branches.A.double().chunk(chunks, 1)):
            memory = before[f"method.memories.{reader.replace('.', '/')}.{index}.basis"]
            assert memory.shape[1] > 0
            assert (part @ memory).abs().max() < 1e-6
            assert_close(part @ part.T * 3 * chunks, torch.eye(rank).double(), atol=1e-6, rtol=0)


def test_a_full_memory_has_a_message_and_loses_nothing(t5):
    learner = trained(t5, "inflora", ["pets"], lora_rank=30)
    before = learner.adapters.state_dict()
    with pytest.raises(MiniclError, match=r"memory of .* is full"):
        learner.learn(make_task("farm"))
    assert_same_state(before, learner.adapters.state_dict())
    assert learner.tasks == ["pets"]
