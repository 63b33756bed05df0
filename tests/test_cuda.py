"""The GPU against the CPU, on tiny models. This file sees the GPUs only when it is run alone."""

import json

import pytest
import torch
import torch.distributed as dist
from processes import ENVIRONMENT, torchrun
from readme import run_readme_on
from short_run import GRAPHS, KERNEL, PLAIN, WITHOUT_GRAPHS, Run, assert_as_plain
from tiny import (
    PAPER_METHODS,
    assert_same_state,
    losses,
    make_model,
    make_pairs,
    make_task,
    outcome,
    run_cli,
    train_flags,
    trained,
)

from minicl import Learner
from minicl.core.methods import METHODS
from minicl.core.models.placement import shard

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PROMPTS, ANSWERS = zip(*make_pairs("pets", 3), *make_pairs("farm", 3))


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    """The fused attention kernels need a head size that is a multiple of 8."""
    return make_model(tmp_path_factory.mktemp("t5"), "t5", d_kv=8)


@pytest.fixture(autouse=True)
def no_fast_path_fails(caplog):
    yield
    assert [x.message for x in caplog.get_records("call") if "takes over" in x.message] == []


def test_the_readme_runs_on_the_gpu(t5, tmp_path):
    assert run_readme_on(t5, tmp_path) == []
    results = json.loads((tmp_path / "ckpt/results.json").read_text())
    assert torch.cuda.get_device_name() in results["versions"]["device"]
    assert results["fast_paths"] == [["decoding_graphs", GRAPHS, KERNEL]] * 3


@pytest.mark.parametrize("method", [*PAPER_METHODS, "routed_lora", "finetune"])
def test_fp32_agrees_with_the_cpu(model, method, tmp_path):
    (learner, on_gpu), (_, on_cpu) = (
        losses(model, method, device=device, precision="fp32", dropout=0)
        for device in ("cuda", "cpu")
    )
    assert on_gpu == pytest.approx(on_cpu, abs=1e-3)
    learner.save(tmp_path)
    moved = Learner.load(tmp_path, device="cpu")
    assert moved.nll(PROMPTS, ANSWERS) == pytest.approx(learner.nll(PROMPTS, ANSWERS), abs=1e-4)
    for options in ({}, {"num_beams": 3, "repetition_penalty": 1.2}, {"top_p": 0.9}):
        assert moved.generate(PROMPTS, **options) == learner.generate(PROMPTS, **options)


@pytest.mark.parametrize("precision", ["auto", "bf16", "fp16"])
def test_low_precision_stays_near_fp32(model, precision):
    options = {
        "device": "cuda",
        "dropout": 0,
        "grad_checkpointing": True,
        "learn": {"optimizer": "adafactor"},
    }
    (learner, low), (_, full) = (
        losses(model, precision=name, **options) for name in (precision, "fp32")
    )
    assert low == pytest.approx(full, rel=0.05)
    assert len(learner.generate(PROMPTS)) == 6


def test_checkpointing_replays_dropout(model):
    options = {"device": "cuda", "dropout": 0.2, "precision": "fp32"}
    plain, recomputed = (
        losses(model, grad_checkpointing=flag, **options)[1] for flag in (False, True)
    )
    assert recomputed == pytest.approx(plain, abs=1e-4)


def test_private_training(model):
    assert (
        trained(model, "olora", learn={"dp_epsilon": 8}, device="cuda").privacy_total["epsilon"] > 8
    )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("more", [[], ["--shard"]])
def test_two_gpus_agree_with_one(model, more, tasks, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "CUDA_VISIBLE_DEVICES", "0,1")
    flags = ["--device", "cuda", "--precision", "fp32", "--dropout", "0"]
    run_cli(capsys, *train_flags(model, tasks, tmp_path / "one"), *flags)
    torchrun(1, 2, "-m", "minicl", *train_flags(model, tasks, tmp_path / "two"), *flags, *more)
    one, two = (
        [line["loss"] for line in outcome(tmp_path / name)["log"]] for name in ("one", "two")
    )
    assert two == pytest.approx(one, abs=1e-3)
    assert json.loads(run_cli(capsys, "eval", tmp_path / "two", "--json")[0])["scores"].keys() == {
        "pets",
        "farm",
    }


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_sharded_blocks_give_the_same_results_over_nccl(model, precision):
    """One process is enough to run FSDP2's streams and buffers."""
    options = {"device": "cuda", "precision": precision, "dropout": 0, "grad_checkpointing": True}
    whole, sharded = (trained(model, "gainlora_inflora", ["pets"], **options) for _ in range(2))
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        shard(sharded.network.backbone.cpu(), sharded.network.device, 1)
        sharded.network.is_sharded = True
        sharded.network.tuning.fast.allowed &= {KERNEL}
        for learner in (whole, sharded):
            learner.learn(make_task("farm"), epochs=1, batch_size=5)
        tolerance = 1e-3 if precision == "fp32" else 0.05
        assert sharded.nll(PROMPTS, ANSWERS) == pytest.approx(
            whole.nll(PROMPTS, ANSWERS), abs=tolerance
        )
        assert sharded.generate(PROMPTS) == whole.generate(PROMPTS)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("method", METHODS)
def test_a_resumed_run_on_the_tuned_path_has_the_plain_losses(model, method, tmp_path):
    run = Run(model, method, tmp_path).train()
    assert_as_plain(run, model, method)
    assert (GRAPHS in run.paths[-1]) == (method not in WITHOUT_GRAPHS)


@pytest.mark.parametrize(
    "options",
    [
        {"compile": True},
        {"grad_checkpointing": True},
        {"quantize": "nf4"},
        {"learn": {"base_kl": 1.0}},
    ],
)
def test_options_on_the_tuned_path_have_the_plain_losses(model, options):
    run = Run(model, "gainlora_olora", **options).train()
    assert_as_plain(run, model, "gainlora_olora", **options)
    assert run.paths[-1] >= {KERNEL, GRAPHS, *options.keys() & {"compile"}}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("options", [{}, {"compile": True}, {"grad_checkpointing": True}, PLAIN])
def test_a_resumed_run_has_the_same_bits(model, precision, options, tmp_path):
    options = options | {"precision": precision, "dropout": 0.2}
    whole, resumed = (Run(model, "gainlora_olora", x, **options).train() for x in (None, tmp_path))
    assert_same_state(resumed.state(), whole.state())


@pytest.mark.parametrize("method", ["olora", "gainlora_inflora", "routed_lora", "finetune"])
def test_replayed_steps_give_the_same_long_answers(model, method, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    learner = trained(model, method, device="cuda", precision="fp32", cuda_graphs=True)
    options = {"max_new_tokens": 20, "temperature": 2.0, "batch_size": 4}
    found = learner.generate(PROMPTS, **options)
    learner.network.tuning.fast.allowed.clear()
    assert replays
    assert found == learner.generate(PROMPTS, **options)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_nf4_agrees_with_the_cpu(model, precision):
    options = {"quantize": "nf4", "dropout": 0}
    on_gpu = losses(model, device="cuda", precision=precision, **options)[1]
    tolerance = 1e-3 if precision == "fp32" else 0.05
    assert on_gpu == pytest.approx(losses(model, **options)[1], rel=tolerance)
