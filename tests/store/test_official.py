"""Opening checkpoints of the official GainLoRA code."""

import json

import pytest
import torch
from tiny import make_model, make_pairs, run_cli, trained

from minicl import Learner, MiniclError

PROMPTS, ANSWERS = zip(*make_pairs("pets", 3), *make_pairs("farm", 3))


def save_as_official(learner, folder):
    state = learner.adapters.state_dict()
    for index, task in enumerate(learner.tasks):
        weights, rows = (
            folder / f"{index + 1}-{task}" / "saved_weights",
            slice(2 * index, 2 * index + 2),
        )
        weights.mkdir(parents=True)
        for part in "AB":
            tensors = {}
            for name in learner.adapters.lora.projections:
                (attention, _, target), stack = name.rpartition("."), state[f"lora.{name}.{part}"]
                tensors[f"{attention}.lora_{target[0]}.lora_{part}"] = (
                    stack[rows] if part == "A" else stack[:, rows]
                )
                tensors[f"{attention}.previous_lora_weights_{target[0]}.0.lora_{part}"] = (
                    torch.ones(1)
                )
            torch.save(tensors, weights / f"lora_weights_{part}.pt")
        if gates := list(getattr(learner.adapters.method, "task_gates", []))[: index + 1]:
            torch.save(
                {"0.weight": gates[-1].G1, "2.weight": gates[-1].G2}, weights / "trans_input.pt"
            )
            torch.save(
                torch.stack([gate.key for gate in reversed(gates)]),
                weights / "prompts_keys_till_now.pt",
            )


@pytest.mark.parametrize(
    ("family", "method"), [("t5", "gainlora_inflora"), ("t5", "inflora"), ("llama", "olora")]
)
def test_the_official_layout_opens(request, family, method, tasks, tmp_path, capsys):
    model, folder = request.getfixturevalue(family), tmp_path / "official"
    learner = trained(model, method, lora_alpha=8)
    save_as_official(learner, folder)
    Learner.load_official(folder, model=model, lora_alpha=8, device="cpu").save(tmp_path / "saved")
    assert Learner.load(tmp_path / "saved", device="cpu").nll(PROMPTS, ANSWERS) == learner.nll(
        PROMPTS, ANSWERS
    )
    assert "Give --model" in run_cli(capsys, "eval", folder, status=1)[1]
    out, _ = run_cli(
        capsys, "eval", folder, "--model", model, "--lora-alpha", 8, "--data", tasks, "--json"
    )
    assert list(json.loads(out)["scores"]) == ["pets", "farm"]


def test_a_wrong_official_checkpoint_is_named(t5, llama, tmp_path):
    save_as_official(trained(t5, "gainlora_olora"), tmp_path / "run")
    with pytest.raises(MiniclError, match="does not fit the model"):
        Learner.load_official(tmp_path / "run", make_model(tmp_path / "narrow", "t5", d_kv=4))
    with pytest.raises(MiniclError, match="LLaMA gate"):
        Learner.load_official(tmp_path / "run", llama)
    (tmp_path / "run/2-farm/saved_weights/trans_input.pt").write_bytes(b"not a tensor")
    with pytest.raises(MiniclError, match=r"trans_input\.pt is damaged"):
        Learner.load_official(tmp_path / "run", t5)
    (tmp_path / "run/2-farm").rename(tmp_path / "run/3-farm")
    with pytest.raises(MiniclError, match="numbered 1, 3"):
        Learner.load_official(tmp_path / "run", t5)
