"""Training, step by step, against figures recorded from the official GainLoRA code."""

import json
import shutil
import zlib

import pytest
import torch

from minicl import GainLoRA, InfLoRA, Learner, Task
from minicl.core.training.trainer import Trainer
from minicl.hub import resolve_model

pytestmark = [pytest.mark.download, pytest.mark.data]


def labelled(label, rows, columns):
    generator = torch.Generator().manual_seed(zlib.crc32(label.encode()))
    return (2 * torch.rand((rows, columns), generator=generator) - 1) / columns**0.5


class RecordedInfLoRA(InfLoRA):
    def grow(self, lora, feature_width):
        super().grow(lora, feature_width)
        for name, branches in lora.items():
            branches.A.detach().copy_(labelled(f"{lora.task_count} {name}", *branches.A.shape))


class RecordedGainLoRA(GainLoRA):
    def grow(self, lora, feature_width):
        super().grow(lora, feature_width)
        for name in ("G1", "G2") if lora.task_count == 1 else ():
            weight = getattr(self.task_gates[0], name).detach()
            weight.copy_(labelled(name, *weight.shape))


@pytest.mark.parametrize("name", ["inflora", "gainlora_inflora"])
def test_training_follows_the_official_code(name, test_data, tmp_path, monkeypatch):
    model = shutil.copytree(resolve_model("google-t5/t5-small"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | {
        "feed_forward_proj": "gelu",
        "dropout_rate": 0,
    }
    (model / "config.json").write_text(json.dumps(config))
    folder = test_data / "reference/steps"
    tasks = [
        Task(task["name"], [(example["prompt"], example["answer"]) for example in task["examples"]])
        for task in json.loads((folder / "inputs.json").read_text())
    ]
    texts = [
        ([each.prompt for each in task.train], [each.answers[0] for each in task.train])
        for task in tasks
    ]
    inner = RecordedInfLoRA(random_start=name == "inflora")
    learner = Learner(model, inner if name == "inflora" else RecordedGainLoRA(inner), device="cpu")
    norms, update = [], Trainer.update
    monkeypatch.setattr(
        Trainer, "update", lambda self, rate, norm: (norms.append(norm), update(self, rate, norm))
    )

    for task, recorded in zip(
        tasks, json.loads((folder / f"{name}_aligned_gelu.json").read_text()), strict=True
    ):
        events = []
        learner.learn(task, events.append, epochs=3, lr=3e-3, batch_size=8)
        assert [event["loss"] for event in events[1:-1]] == pytest.approx(
            recorded["loss_per_step"], abs=1e-3
        )
        assert norms[-3:] == pytest.approx(recorded["grad_norm_per_step"], rel=1e-3)
        losses = [sum(learner.nll(*pair)) / 8 for pair in texts]
        assert losses == pytest.approx(recorded["loss_on_each_task_after"], abs=1e-3)
        for projection, branches in learner.adapters.lora.items():
            size = float((branches.B @ branches.A).norm().detach())
            assert size == pytest.approx(recorded["BA_frobenius"][projection], rel=1e-3)
            if used := inner.memories_of(projection)[0].basis.shape[
                1
            ]:  # readers of one tensor share a memory
                assert used == recorded["memory_size"][projection]
        if name != "inflora":
            assert [each.basis.shape[1] for each in learner.adapters.method.memories] == recorded[
                "gate_memory_size"
            ]
            gates = torch.stack([learner.gates(prompts) for prompts, _ in texts])
            assert torch.allclose(
                gates, torch.tensor(recorded["gates_on_each_task_after"]), atol=1e-3
            )
