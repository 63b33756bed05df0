"""benchmarks/amazon.py takes the same steps in minicl and in peft."""

import torch
from tiny import make_model, make_task

from benchmarks import amazon
from benchmarks.amazon import PeerOLoRA, follow
from minicl import Learner
from minicl.training.trainer import Trainer


def test_without_dropout_both_sides_learn_the_same_branch(tmp_path):
    model = make_model(tmp_path / "t5", "t5", dropout_rate=0.0)
    learner = Learner(model, "olora")
    options = {"epochs": 3, "batch_size": 4, "lr": 1e-2}
    learner.learn(make_task("pets"), **options)
    learner.export_peft(tmp_path / "adapter")
    trainer = Trainer(learner.network, learner.prepare(make_task("farm"), **options))
    other = PeerOLoRA(learner, trainer, tmp_path / "adapter")
    for _ in range(3):
        other.learn(trainer.next_batch())
        trainer.take_step()
    for branches, layer in zip(learner.adapters.lora, other.layers, strict=True):
        torch.testing.assert_close(layer.lora_A["new"].weight, branches.A, atol=1e-4, rtol=0)
        torch.testing.assert_close(layer.lora_B["new"].weight, branches.B, atol=1e-4, rtol=0)


def test_without_dropout_both_sides_get_the_same_scores(tmp_path, monkeypatch):
    monkeypatch.setattr(amazon, "TRAINING", {"epochs": 6, "batch_size": 20, "lr": 3e-2})
    monkeypatch.setattr(amazon, "SCORE_EVERY", 2)
    model = make_model(tmp_path / "t5", "t5", dropout_rate=0.0)
    tasks = make_task("pets"), make_task("farm")
    tasks[1].metric = "edit_similarity"
    found = follow(Learner(model, "olora"), *tasks, with_peft=True)
    assert found["minicl"] == found["peft"] and len(set(found["peft"].values())) > 1
