"""benchmarks/amazon.py takes the same steps in minicl and in peft."""

import contextlib
import itertools

import pytest
import torch
from tiny import make_model, make_task, trainer_of

from benchmarks import amazon
from benchmarks.amazon import PeerOLoRA, follow
from minicl import Learner
from minicl.core.training.trainer import Trainer


def test_without_dropout_both_sides_learn_the_same_branch(tmp_path):
    model = make_model(tmp_path / "t5", "t5", dropout_rate=0.0)
    learner = Learner(model, "olora")
    options = {"epochs": 3, "batch_size": 4, "lr": 1e-2}
    learner.learn(make_task("pets"), **options)
    learner.export_peft(tmp_path / "adapter")
    trainer = trainer_of(learner, learner.prepare(make_task("farm"), **options))
    other = PeerOLoRA(learner, trainer, tmp_path / "adapter")
    for _ in range(3):
        other.learn(trainer.next_batch())
        trainer.take_step()
    for branches, layer in zip(learner.adapters.lora, other.layers, strict=True):
        torch.testing.assert_close(layer.lora_A["new"].weight, branches.A, atol=1e-4, rtol=0)
        torch.testing.assert_close(layer.lora_B["new"].weight, branches.B, atol=1e-4, rtol=0)


@pytest.fixture
def two_tasks(monkeypatch):
    monkeypatch.setattr(amazon, "TRAINING", {"epochs": 6, "batch_size": 20, "lr": 3e-2})
    monkeypatch.setattr(amazon, "SCORE_EVERY", 2)
    tasks = [make_task("pets"), make_task("farm")]
    tasks[1].metric = "edit_similarity"
    return tasks


def test_without_dropout_both_sides_get_the_same_scores(tmp_path, monkeypatch, two_tasks):
    monkeypatch.setattr(amazon, "SETTINGS", {})
    model = make_model(tmp_path / "t5", "t5", dropout_rate=0.0)
    found = follow(str(model), 0, two_tasks, tmp_path / "out", with_peft=True)
    assert found["minicl"] == found["peft"] and len(set(found["peft"].values())) > 1


def test_a_command_that_is_stopped_again_and_again_gives_the_same(
    t5, tmp_path, monkeypatch, two_tasks
):
    expected = follow(str(t5), 0, two_tasks, tmp_path / "whole", with_peft=True)
    calls, next_batch = itertools.count(1), Trainer.next_batch

    def stop_at_times(trainer):
        if next(calls) % 5 == 0:
            raise KeyboardInterrupt
        return next_batch(trainer)

    monkeypatch.setattr(Trainer, "next_batch", stop_at_times)
    found = None
    for _ in range(10):
        with contextlib.suppress(KeyboardInterrupt):
            found = found or follow(str(t5), 0, two_tasks, tmp_path / "stopped", with_peft=True)
    assert found == expected
    weights = [torch.load(tmp_path / name / "peft.pt")[1] for name in ("whole", "stopped")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_third_task_added_later_ends_as_in_an_ordinary_run(t5, tmp_path, two_tasks, precision):
    tasks = [*two_tasks, make_task("yard")]
    plain = Learner(t5, "olora", seed=3, precision=precision, **amazon.SETTINGS)
    for task in tasks:
        plain.learn(task, **amazon.TRAINING)

    assert "final" not in follow(str(t5), 3, two_tasks, tmp_path, False, precision)
    found = follow(str(t5), 3, tasks, tmp_path, False, precision)
    assert found["final"] == [plain.evaluate(task) for task in tasks]
    prompts, choices = ["a cat", "a cow"], ["cat", "cow"]
    own = Learner.load(tmp_path / "run").classify(prompts, choices)
    torch.testing.assert_close(own, plain.classify(prompts, choices), atol=0, rtol=0)

    tasks[2].train.pop()
    with pytest.raises(SystemExit, match="data or settings"):
        follow(str(t5), 3, tasks, tmp_path, False, precision)


def test_a_folder_of_another_run_is_refused(t5, tmp_path, two_tasks, monkeypatch):
    def refusal(seed, precision="fp32"):
        with pytest.raises(SystemExit) as stopped:
            follow(str(t5), seed, two_tasks, tmp_path, False, precision)
        return str(stopped.value)

    amazon.TRAINING["epochs"] = 1
    follow(str(t5), 0, two_tasks, tmp_path, with_peft=False)
    assert "another model, seed" in refusal(seed=1)
    assert "or settings" in refusal(seed=0, precision="bf16")
    changes = {"TRAINING": amazon.TRAINING | {"lr": 1e-2}, "SETTINGS": {}, "SCORE_EVERY": 3}
    for name, value in changes.items():
        with monkeypatch.context() as patch:
            patch.setattr(amazon, name, value)
            assert "or settings" in refusal(seed=0)
    (tmp_path / "results.json").unlink()
    assert "results.json is missing" in refusal(seed=1)
