import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from run_folders import before_step
from tiny import (
    make_pairs,
    make_task,
    outcome,
    read_lines,
    run_cli,
    train_flags,
    trained,
    trainer_of,
)
from torch.testing import assert_close

from minicl import (
    Learner,
    MiniclError,
    OLoRA,
    Task,
    run,
)
from minicl.privacy.accountant import epsilon
from minicl.privacy.trainer import plan_budget

pytestmark = pytest.mark.filterwarnings(
    "error::minicl.MiniclWarning", "ignore:.*labels are taken from the test split"
)


def private_trainer(learner, task=None, **options):
    options = {"dp_epsilon": 8, "batch_size": 5} | options
    return trainer_of(learner, learner.prepare(task or make_task("yard"), **options))


@pytest.mark.parametrize(
    ("method", "checkpointing"),
    [("seqlora", False), ("inclora", True), ("olora", False), ("ella", True)],
)
def test_clipped_gradients_equal_a_loop_over_examples(model, method, checkpointing):
    check_clipping(
        trained(
            model, method, ["pets"], dropout=0, token_budget=120, grad_checkpointing=checkpointing
        )
    )


def test_nlora_clips_as_the_others_do(llama):
    check_clipping(
        trained(llama, "nlora", ["pets"], dropout=0, token_budget=120, targets="q_proj")
    )  # a square one


def check_clipping(learner):
    trainer = private_trainer(learner)
    trainer.take_step()  # so that B is not 0, and A has a gradient
    singles = []
    for pair in trainer.pairs:
        loss = learner.network.token_losses([pair], None).mean()
        singles.append(
            torch.cat(
                [x.flatten() for x in torch.autograd.grad(loss, list(trainer.weights.values()))]
            )
        )
    clip = float(np.median([single.norm() for single in singles]))
    trainer.clip = clip
    expected = sum(single * min(1, clip / single.norm()) for single in singles)
    assert (trainer.clipped_sum(trainer.pairs) - expected).norm() < 1e-5 * expected.norm()
    trainer.budget["noise_multiplier"] = 0
    trainer.data_gradient(trainer.pairs)
    assert_close(
        trainer.optimizer.gradient, expected / 5, atol=1e-5, rtol=1e-5
    )  # the expected size, not 13


@pytest.mark.parametrize("examples", [0, 13])
def test_the_noise_has_its_scale_whatever_the_micro_batches(t5, examples):
    trainer = private_trainer(
        Learner(t5, "seqlora", lora_rank=64, dropout=0, token_budget=1), dp_clip=0.3
    )
    batch, draws = trainer.pairs[:examples], []
    for _ in range(2):
        trainer.data_gradient(batch)
        draws.append(trainer.optimizer.gradient.clone() * 5 - trainer.clipped_sum(batch))
    unit = torch.stack(draws) / (0.3 * trainer.budget["noise_multiplier"])
    error = 6 / math.sqrt(unit.shape[1])  # six standard errors or more, since the noise has no seed
    assert abs(unit.std() - 1) < error
    assert abs(unit.mean()) < error
    assert abs((unit[0] * unit[1]).mean()) < error
    assert abs((unit.abs() < 1).float().mean() - 0.6827) < error


def test_sampling_is_poisson_and_empty_batches_are_steps(t5):
    trainer = private_trainer(Learner(t5, "olora"), batch_size=1)
    sizes = np.array([len(trainer.next_batch()) for _ in range(20_000)])
    assert sizes.mean() == pytest.approx(1, abs=0.05)
    assert sizes.var() == pytest.approx(12 / 13, abs=0.08)
    trainer.next_batch = list
    before = trainer.optimizer.weights[1].clone()
    assert trainer.take_step()["step"] == 1
    assert not torch.equal(before, trainer.optimizer.weights[1])


def test_privacy_carries_across_tasks_and_ignores_the_seed(t5, tmp_path):
    one, other = (trained(t5, "olora", learn={"dp_epsilon": 4, "dp_delta": 1e-4}) for _ in range(2))
    assert one.nll(["a"], ["dog"]) != other.nll(["a"], ["dog"])
    assert [(each["steps"], each["sample_rate"], each["delta"]) for each in one.privacy] == [
        (3, 5 / 13, 1e-4)
    ] * 2
    assert 3.9 < one.privacy[0]["epsilon"] <= 4 < one.privacy_total["epsilon"] < 8
    one.save(tmp_path)
    assert Learner.load(tmp_path).privacy == one.privacy
    loaded = Learner.load(tmp_path)
    loaded.learn(make_task("yard"), epochs=1)
    assert loaded.privacy[2]["delta"] == 1e-4
    one.learn(make_task("yard"), epochs=1, no_privacy=True)
    assert one.privacy_total is None
    assert not any(branches._forward_hooks for branches in one.adapters.lora)


def test_a_resumed_run_spends_what_it_reports_and_shows_nothing_else(
    t5, tasks, tmp_path, capsys, monkeypatch
):
    def crash(trainer):
        raise MiniclError("crash")

    flags = train_flags(
        t5, tasks, tmp_path, "olora", "pets,farm", "--dp-epsilon", 8, "--save-every", 3
    )
    before_step(monkeypatch, "farm", 6, crash)
    run_cli(capsys, *flags, status=1)
    _, err = run_cli(capsys, *flags)
    assert "2 private steps were not saved" in err
    assert "Resuming after step 5" in err
    assert "loss" not in err
    results, log = outcome(tmp_path)["results"], read_lines(tmp_path / "log.jsonl")
    assert [line["step"] for line in log] == [1, 2, 3, 4, 5, 6] * 2
    assert {line["loss"] for line in log} == {None}
    history = [
        (each["noise_multiplier"], each["sample_rate"], each["steps"])
        for each in results["privacy"]
    ]
    assert [steps for _, _, steps in history] == [6, 6]
    assert results["privacy_total"] == {"epsilon": epsilon(history, 1e-5), "delta": 1e-5}
    assert results["fingerprints"]["data"] is None
    entries = json.loads((tmp_path / "minicl.json").read_text())["tasks"]
    assert [entry["fingerprints"] for entry in entries] == [None, None]
    assert json.loads(run_cli(capsys, "eval", tmp_path, "--json")[0])["ap"] == results["ap"]


@pytest.mark.parametrize(
    "method", ["inflora", "gainlora_olora", "gainlora_inflora", "routed_lora", "finetune"]
)
def test_methods_outside_the_accounting_are_refused(t5, tasks, tmp_path, capsys, method):
    flags = train_flags(t5, tasks, tmp_path / "run", method, "pets", "--dp-epsilon", 8)
    assert "outside the privacy accounting" in run_cli(capsys, *flags, status=1)[1]
    assert not (tmp_path / "run").exists()


def test_other_reads_of_private_data_are_refused(t5):
    with pytest.raises(MiniclError, match="selection on a part of train is not private"):
        private_trainer(Learner(t5, "olora"), select="best")
    with pytest.raises(MiniclError, match="no test file"):
        private_trainer(
            Learner(t5, "olora"), Task("held", train=make_pairs("pets", 5), held_out=True)
        )
    with pytest.raises(MiniclError, match="fp16"):
        private_trainer(Learner(t5, "olora", precision="fp16"))
    with pytest.raises(MiniclError, match="without --dp-epsilon"):
        Learner(t5, "olora").learn(make_task(), dp_clip=2)

    class Peeking(OLoRA):
        def end_task(self, lora, data):
            data.features()

    with pytest.raises(MiniclError, match="may not read the data"):
        trained(t5, Peeking(), learn={"dp_epsilon": 8})


@pytest.mark.parametrize("method", ["replay", "ewc", "lwf", "migu"])
def test_methods_that_keep_data_are_not_private(t5, method):
    with pytest.raises(MiniclError, match="outside the privacy accounting"):
        Learner(t5, method).learn(make_task(), dp_epsilon=8)


def test_privacy_holds_until_it_is_turned_off(t5, tasks, tmp_path, capsys):
    out = tmp_path / "run"
    run_cli(capsys, *train_flags(t5, tasks, out, "olora", "pets", "--epochs", 1))
    add = ["train", "--out", out, "--add"]
    run_cli(capsys, *add, tasks / "farm", "--dp-epsilon", 4)
    run_cli(capsys, *add, tasks / "yard", "--no-privacy")
    run_cli(capsys, *add, tasks / "yard", "--into", "pets")
    assert list(map(bool, Learner.load(out).privacy)) == [False, True, False, True]

    sequence = [{"path": tasks / "pets", "dp_epsilon": 4}, tasks / "farm"]
    with pytest.raises(MiniclError, match="--no-privacy"):
        run(sequence, "olora", model=t5, out=tmp_path / "new", max_target_length=12, dry_run=True)


def test_the_turns_of_one_row_share_its_place_in_a_batch_and_its_norm(t5):
    task, learner = make_task("yard", train=12), trained(t5, "olora", [], dropout=0)
    task.train = [
        replace(task.train[index // 4], place=f"line {index // 4}") for index in range(12)
    ]
    trainer = trainer_of(learner, learner.prepare(task, dp_epsilon=4, dp_clip=1e-3, batch_size=1))
    assert (trainer.budget["sample_rate"], trainer.steps_per_epoch) == (1 / 3, 3)
    assert {len(trainer.next_batch()) % 4 for _ in range(20)} == {0}
    assert float(trainer.clipped_sum(trainer.pairs[:4]).norm()) == pytest.approx(1e-3, rel=1e-3)


def test_the_default_delta_stays_well_below_one_row_in_all(t5):
    task = Task("many", [("a", "cat")] * 50_000, test=[("a", "cat")])
    learner = trained(t5, "olora", [])
    assert plan_budget(learner.network, learner.prepare(task, dp_epsilon=4))["delta"] == 2e-6
