"""A task trains, or says why it does not."""

import math

import pytest
import torch
from tiny import (
    assert_same_state,
    edit_weights,
    encode,
    losses,
    make_model,
    make_pairs,
    make_task,
    trained,
)

from minicl import GainLoRA, IncLoRA, Learner, MiniclError, MiniclWarning, OLoRA, Task
from minicl.core.training import position
from minicl.core.training import trainer as loop
from minicl.learning.stage import OpenStage


def test_only_the_global_batch_affects_the_result(model):
    whole, split = (losses(model, dropout=0, token_budget=budget)[1] for budget in (10_000, 1))
    assert split == pytest.approx(whole, abs=1e-4)


def test_the_loss_is_the_mean_over_all_answer_tokens(model):
    prompts, answers = zip(*make_pairs("pets", 13))
    base = Learner(model, max_target_length=12, device="cpu")
    lengths = [len(pair.answer) for pair in encode(base, prompts, answers)]
    expected = sum(
        loss * length for loss, length in zip(base.nll(prompts, answers), lengths)
    ) / sum(lengths)
    assert len(set(lengths)) > 1
    assert losses(model, learn={"batch_size": 99}, dropout=0, token_budget=1)[1][
        0
    ] == pytest.approx(expected, abs=1e-5)


def test_each_example_is_trained_on_once_per_epoch(t5, monkeypatch):
    batches, real = [], loop.Trainer.data_gradient
    monkeypatch.setattr(
        loop.Trainer,
        "data_gradient",
        lambda self, batch: batches.append(batch) or real(self, batch),
    )
    learner = trained(t5, "seqlora", ["pets"], {"epochs": 2})
    everything = sorted(encode(learner, *zip(*make_pairs("pets", 13))))
    assert list(map(len, batches)) == [5, 5, 3] * 2
    assert batches[:3] != batches[3:]
    assert sorted(sum(batches[:3], [])) == everything == sorted(sum(batches[3:], []))  # noqa: RUF017


def test_a_run_depends_on_its_seed_alone(t5):
    torch.manual_seed(1)
    before, first = torch.get_rng_state(), losses(t5)[1]
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(2)
    assert losses(t5)[1] == first != losses(t5, seed=1)[1]
    assert first != losses(t5, dropout=0)[1]


def test_the_check_before_a_task_changes_nothing(model, monkeypatch):
    checked = trained(model, "gainlora_inflora", dropout=0.1).adapters.state_dict()
    monkeypatch.setattr(loop.diagnosis, "check_before_task", lambda *arguments: None)
    assert_same_state(
        checked, trained(model, "gainlora_inflora", dropout=0.1).adapters.state_dict()
    )


def test_zero_gate_weights_are_found_before_training(model):
    class Uninitialised(GainLoRA):
        def begin_task(self, lora, data):
            super().begin_task(lora, data)
            self.task_gates[-1].G1.zero_()

    with pytest.raises(MiniclError, match=r"before task 'pets'.*task_gates.0.G1 are all 0"):
        trained(model, Uninitialised(OLoRA()))


def test_adapters_that_no_gradient_reaches_are_found_before_training(t5):
    learner = Learner(t5, "olora")
    learner.adapters.lora.hooks[-1].remove()
    with pytest.raises(
        MiniclError, match=r"no gradient reaches lora.decoder.block.1.layer.1.EncDecAttention.v"
    ):
        learner.learn(make_task())


def test_a_bad_base_weight_is_named(tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    edit_weights(make_model(tmp_path, "llama"), lambda weights: weights[name][0].fill_(math.nan))
    with pytest.raises(MiniclError, match=f"before task 'pets'.*not finite is {name}"):
        trained(tmp_path, "olora")
    with pytest.raises(MiniclError, match="not finite"):
        Learner(tmp_path).generate(["a"])


@pytest.mark.parametrize("backward", [False, True])
def test_a_number_that_is_not_finite_stops_the_task_and_is_named(t5, backward):
    learner = trained(t5, "gainlora_olora", ["pets"])
    before, layer = (
        learner.adapters.state_dict(),
        learner.network.backbone.encoder.block[1].layer[1].DenseReluDense.wo,
    )

    def spoil(module, inputs, y):
        if not backward:
            return y * math.inf
        y.register_hook(lambda grad: grad * math.nan)

    expected = (
        "gradient of lora.encoder.block.0"
        if backward
        else "output of encoder.block.1.layer.1.DenseReluDense.wo"
    )
    with pytest.raises(MiniclError, match=f"Task 'farm', step 3: .* is the {expected}"):
        learner.learn(
            make_task("farm"),
            lambda event: event.get("step") == 2 and layer.register_forward_hook(spoil),
        )
    assert_same_state(before, learner.adapters.state_dict())


def test_a_task_that_changed_no_weight_is_an_error(t5):
    with pytest.raises(MiniclError, match="'pets' changed no weight"):
        trained(t5, "olora", learn={"lr": 1e-60})


@pytest.mark.parametrize("method", ["seqlora", "finetune", "routed_lora", "gainlora_inflora"])
def test_an_interrupted_task_is_undone(t5, method):
    def interrupt(event):
        if event.get("step") == 2:
            raise KeyboardInterrupt

    learner = trained(t5, method, ["pets"])
    with pytest.raises(KeyboardInterrupt):
        learner.learn(make_task("yard"), interrupt)
    learner.learn(make_task("farm"), epochs=1, lr=1e-2, batch_size=5)
    assert_same_state(learner.adapters.state_dict(), trained(t5, method).adapters.state_dict())


def test_empty_splits_are_refused_and_one_example_trains(model):
    learner = Learner(model, "gainlora_inflora")
    with pytest.raises(MiniclError, match="train split of task 'none' is empty"):
        learner.learn(Task("none", test=[("a", "dog")]))
    learner.learn(Task("one", train=[("a", "dog")]), batch_size=32)
    assert learner.nll(["a"], ["dog"]) < Learner(model).nll(["a"], ["dog"])
    with pytest.raises(MiniclError, match="test split of task 'one' is empty"):
        learner.evaluate(Task("one", train=[("a", "dog")]))


def test_t5_that_overflows_fp16_trains_in_it(tmp_path):
    def enlarge(weights):  # as in t5-large, the residual stream passes 65,504
        for name in weights:
            if name.endswith("wo.weight") and ".block.0." in name:
                weights[name] *= 3e5

    edit_weights(make_model(tmp_path, "t5"), enlarge)
    options = {
        "learn": {"optimizer": "adafactor"},
        "grad_checkpointing": True,
        "token_budget": 1,
        "dropout": 0,
    }
    (learner, half), (_, full) = (
        losses(tmp_path, precision=name, **options) for name in ("fp16", "fp32")
    )
    assert half == pytest.approx(full, rel=0.02)
    assert all(weight.dtype == torch.float32 for weight in learner.adapters.trainable().values())
    assert (
        learner.network.backbone.encoder.block[0].layer[0].SelfAttention.q.weight.dtype
        == torch.float16
    )


@pytest.mark.parametrize("method", ["gainlora_inflora", "finetune"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_stays_near_fp32(model, method, precision):
    options = {
        "learn": {"optimizer": "adafactor", "lr": 1e-3},
        "grad_checkpointing": True,
        "dropout": 0.1,
    }
    (learner, low), (_, full) = (
        losses(model, method, precision=name, **options) for name in (precision, "fp32")
    )
    assert low == pytest.approx(full, rel=0.03)
    assert low != full
    assert {x.dtype for x in learner.adapters.state_dict().values()} <= {
        torch.float32,
        torch.float64,
        torch.int64,
    }
    assert len(learner.generate(["a cat", "the dog"], num_beams=2)) == 2


def test_skipped_steps_are_counted_and_a_run_of_them_stops(t5, monkeypatch):
    log = []
    monkeypatch.setattr(position, "FIRST_LOSS_SCALE", 2.0**22)
    with pytest.warns(MiniclWarning, match=r"\d+ of 15 steps were skipped"):
        trained(t5, "olora", ["pets"], {"epochs": 5, "callback": log.append}, precision="fp16")
    assert log[1]["skipped"] == 1
    assert log[1]["loss"] > 0
    with pytest.raises(MiniclError, match=r"changed no weight\. 1 of 1 steps were skipped"):
        trained(t5, "olora", learn={"batch_size": 99}, precision="fp16")
    monkeypatch.setattr(position, "FIRST_LOSS_SCALE", 2.0**60)
    with pytest.raises(MiniclError, match="12 steps in a row were skipped"):
        trained(t5, "olora", learn={"epochs": 9}, precision="fp16")


def test_the_best_weights_on_dev_are_kept(t5, monkeypatch):
    scores = iter([10.0, 30.0, 20.0])
    monkeypatch.setattr(OpenStage, "dev_score", lambda *arguments: next(scores))
    task = Task("pets", train=make_pairs("pets", 13), dev=make_pairs("pets", 3, seed=5))
    best, second = (Learner(t5, "gainlora_inflora", device="cpu") for _ in range(2))
    best.learn(task, epochs=3, select="best")
    second.learn(task, epochs=2)
    assert_same_state(best.adapters.state_dict(), second.adapters.state_dict())


def test_a_dev_split_that_copies_test_is_not_selected_on(t5, monkeypatch):
    scored, test = [], make_pairs("farm", 4)
    monkeypatch.setattr(
        OpenStage,
        "dev_score",
        lambda self, _: scored.append(self.prepared.dev[0][1]) or 0,
    )
    task = Task("pets", train=make_pairs("pets", 20), test=test, dev=test)
    Learner(t5, IncLoRA()).learn(task, epochs=1, select="best")
    with pytest.warns(MiniclWarning, match="dev is a copy of test"):
        Learner(t5, IncLoRA()).learn(task, epochs=1, select="best", trust_dev=True)
    assert len(scored[0]) == 2
    assert set(scored[0]) <= set(task.train)
    assert scored[1] == task.test


def fail_above(monkeypatch, most_rows):
    """Out of memory in a step, whenever a micro-batch has more rows than that."""
    real = loop.Trainer.summed_loss

    def summed_loss(self, pairs):
        loss = real(self, pairs)
        if hasattr(self, "optimizer") and len(pairs) > most_rows:
            loss.backward()  # part of a gradient is there already
            raise torch.OutOfMemoryError
        return loss

    monkeypatch.setattr(loop.Trainer, "summed_loss", summed_loss)


def test_out_of_memory_halves_the_micro_batch_and_repeats_the_step(model, monkeypatch):
    expected = losses(model, dropout=0)[1]
    fail_above(monkeypatch, 2)
    with pytest.warns(MiniclWarning, match="Out of memory. Repeating the step with --token-budget"):
        assert losses(model, dropout=0)[1] == pytest.approx(expected, abs=1e-4)
    fail_above(monkeypatch, 0)
    with pytest.raises(torch.OutOfMemoryError), pytest.warns(MiniclWarning):
        losses(model)


def test_weights_that_an_update_spoiled_are_never_saved(t5, tmp_path):
    learner = Learner(t5, "olora")

    def spoil(event):
        if event.get("step") == 1:
            next(iter(learner.adapters.lora)).B.detach().fill_(math.inf)
            learner.checkpoint(tmp_path / "run")

    with pytest.raises(MiniclError, match=r"step 1: .*\.B, after the update"):
        learner.learn(make_task(), spoil)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_the_task_that_diverges_is_blamed(t5):
    with pytest.raises(MiniclError, match="'pets' has diverged"):
        trained(t5, "olora", ["pets"], {"lr": 1e30, "batch_size": 20})
