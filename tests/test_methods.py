"""What defines each method."""

import numpy as np
import pytest
import torch
from tiny import PAPER_METHODS, assert_same_state, make_pairs, make_task, trained
from torch.testing import assert_close

from minicl import Learner, MiniclError, Task
from minicl.adapters.gate import Gate
from minicl.adapters.subspace import Coverage, Memory
from minicl.methods import METHODS, SeqLoRA
from minicl.training.passes import task_data


def split(name, count=8, seed=2):
    return [list(column) for column in zip(*make_pairs(name, count, seed))]


@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("joint", "nlora")])
def test_every_method_learns_and_reloads(tmp_path, model, method):
    learner = trained(
        model, method, ["pets"], dropout=0, ella_lambda=1, ewc_lambda=100
    )  # for random weights
    learner.save(tmp_path)
    resumed, prompts, answers = Learner.load(tmp_path, device="cpu"), *split("farm", 13, seed=0)
    before = np.mean(Learner(model).nll(prompts, answers))
    for each in (learner, resumed):
        each.learn(make_task("farm"), epochs=5, lr=1e-2, batch_size=5)
    assert np.mean(learner.nll(prompts, answers, task="farm")) < 0.9 * before
    assert_same_state(learner.adapters.state_dict(), resumed.adapters.state_dict())
    assert learner.evaluate(make_task("pets")) == resumed.evaluate(make_task("pets"))
    branches = (
        0 if method == "finetune" else 1 if isinstance(learner.adapters.method, SeqLoRA) else 2
    )
    assert learner.gates(prompts, task="farm").shape == (13, branches)


@pytest.mark.parametrize("method", [*PAPER_METHODS[1:], "routed_lora", "separate"])
def test_old_weights_stay_bit_identical(model, method):
    learner = trained(model, method)
    before = learner.adapters.state_dict()
    learner.learn(make_task("yard"), epochs=1, lr=1e-2, batch_size=5)
    after = learner.adapters.state_dict()
    for name, old in before.items():
        if name.startswith("lora.") or "task_gates" in name or name.endswith("basis"):
            assert torch.equal(after[name][tuple(map(slice, old.shape))], old), name
    assert_same_state(
        learner.network.backbone.state_dict(),
        Learner(model, device="cpu").network.backbone.state_dict(),
    )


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
            assert memory.shape[1] > 0 and (part @ memory).abs().max() < 1e-6
            assert_close(part @ part.T * 3 * chunks, torch.eye(rank).double(), atol=1e-6, rtol=0)


def test_statistics_cover_real_tokens_however_they_are_batched(model):
    learner = trained(model, "gainlora_inflora", dropout=0.5)
    network, rows = learner.network, {name: [] for name in learner.adapters.lora.projections}
    pairs = learner._encode(*split("yard"))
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


def test_the_memory_grows_to_the_threshold():
    def size_after(task_number, eps, horizon=15):
        memory = Memory(4, "x")
        memory.extend(
            torch.diag(torch.tensor([0.6, 0.3, 0.08, 0.02]).double().sqrt()),
            Coverage(eps, horizon),
            task_number,
        )
        assert_close(memory.basis, torch.eye(4).double()[:, : memory.basis.shape[1]])
        return memory.basis.shape[1]

    assert [size_after(2, eps) for eps in (0.5, 0.85, 0.95, 0.99)] == [1, 2, 3, 4]
    assert [size_after(1, eps) for eps in (0.5, 0.85, 0.95, 0.99)] == [
        1,
        1,
        2,
        3,
    ]  # one short, and at least one
    assert [size_after(number, 0.5, horizon=10) for number in (2, 4, 10, 99)] == [1, 2, 3, 3]


def test_a_full_memory_has_a_message_and_loses_nothing(t5):
    learner = trained(t5, "inflora", ["pets"], lora_rank=30)
    before = learner.adapters.state_dict()
    with pytest.raises(MiniclError, match=r"memory of .* is full"):
        learner.learn(make_task("farm"))
    assert_same_state(before, learner.adapters.state_dict())
    assert learner.tasks == ["pets"]


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
@pytest.mark.parametrize("method", ["gainlora_olora", "gainlora_inflora"])
def test_a_new_gate_moves_only_outside_its_memories(model, method, optimizer):
    learner = trained(model, method)
    before = learner.adapters.state_dict()
    learner.learn(make_task("yard"), epochs=3, lr=1e-2, batch_size=5, optimizer=optimizer)
    old, new = learner.adapters.method.task_gates[-2:]
    for index, change in enumerate([new.G1 - old.G1, new.G2 - old.G2, new.key]):
        memory = before[f"method.memories.{index}.basis"]
        assert change.norm() > 0.1 and memory.shape[1] > 0
        assert (change.double() @ memory).norm() < 1e-5 * change.norm()


def test_a_gate_is_zero_with_finite_gradients_for_a_zero_vector():
    gate = Gate(torch.ones(3, 4), torch.ones(4, 3))
    value = gate(torch.zeros(2, 4))
    value.sum().backward()
    assert not value.any() and all(weight.grad.isfinite().all() for weight in gate.parameters())


def test_gates_read_the_prompt_alone(model):
    learner, (prompts, _) = trained(model, "gainlora_olora"), split("pets")
    assert_close(
        learner.gates([*prompts, "the dog " * 50])[:-1],
        torch.cat([learner.gates([p]) for p in prompts]),
    )


def test_the_penalty_of_olora_covers_every_old_branch(model):
    log = []
    learner = trained(
        model,
        "olora",
        ["pets", "farm", "yard"],
        {"callback": log.append},
        lambda1=[9, 1, 0.3],
        lambda2=0.1,
    )
    expected = 0
    for name in learner.adapters.lora.projections:
        As, B = (
            learner.adapters.state_dict()[f"lora.{name}.A"].split(2),
            learner.adapters.state_dict()[f"lora.{name}.B"],
        )
        expected += 0.3 * sum((old @ As[2].T).abs().sum() for old in As[:2]) + 0.1 * (
            As[2].norm() + B[:, 4:].norm()
        )
    assert_close(learner.adapters.penalty(), expected)
    assert all(line["penalty"] > 0 for line in log if line["event"] == "step")
    with pytest.raises(MiniclError, match="lambda1 has 3 values"):
        learner.learn(make_task())


def test_loss_and_penalty_are_logged_apart(t5):
    logs = {0.5: [], 50.0: []}
    for weight, log in logs.items():
        trained(t5, "olora", learn={"callback": log.append}, lambda1=weight)
    small, large = ([line for line in log if line["event"] == "step"] for log in logs.values())
    assert [line["penalty"] for line in small[:3]] == [0, 0, 0]
    assert large[3]["loss"] == small[3]["loss"] and large[3]["penalty"] == pytest.approx(
        100 * small[3]["penalty"]
    )


def test_separate_needs_the_task_and_joint_takes_all(t5):
    with pytest.raises(MiniclError, match="must be told the task"):
        trained(t5, "separate").generate(["a"])
    learner, events = Learner(t5, "joint"), []
    learner.learn([make_task("pets"), make_task("farm")], events.append, epochs=1, batch_size=2)
    assert events[0] == {"event": "task_begin", "task": "joint", "steps": 13}
    with pytest.raises(MiniclError, match="learns once"):
        learner.learn(make_task("yard"))
