"""Presets, and the flags that override them."""

import json

import pytest
from tiny import make_pairs, outcome, run_cli

from minicl import Learner


def test_the_paper_preset_yields_to_flags(t5, tmp_path, capsys):
    folder = tmp_path / "SuperNI" / "task1_pets"
    folder.mkdir(parents=True)
    for split, seed in (("train", 0), ("dev", 1), ("test", 1)):
        instances = [
            {"input": prompt, "output": [answer, "a"]}
            for prompt, answer in make_pairs("pets", 4, seed)
        ]
        (folder / f"{split}.json").write_text(
            json.dumps({"Definition": ["the cat"], "Instances": instances})
        )
    flags = ["--model", t5, "--data", tmp_path, "--tasks", "task1"]
    flags += ["--preset", "paper", "--out", tmp_path / "run"]
    assert "dev is a copy of test" in run_cli(capsys, "train", *flags, "--epochs", 6)[1]
    found = outcome(tmp_path / "run")
    expected = {"epochs": 6, "lr": 3e-4, "batch_size": 32, "lora_rank": 4, "select": "best"}
    assert found["results"]["settings"].items() >= expected.items()
    assert [line["step"] for line in found["log"] if "dev" in line] == [5, 6]
    assert {len(line["references"]) for line in found["predictions"]} == {1}


def test_the_strong_preset_adapts_every_projection_and_holds_for_added_tasks(
    t5, tasks, tmp_path, capsys
):
    flags = ["train", "--data", tasks, "--out", tmp_path]
    run_cli(capsys, *flags, "--model", t5, "--tasks", "pets", "--preset", "strong", "--epochs", 2)
    run_cli(capsys, *flags, "--add", "farm")
    for task in ("pets", "farm"):
        rates = [line["lr"] for line in outcome(tmp_path)["log"] if line["task"] == task]
        assert rates == pytest.approx(
            [1e-3 * (1 - step / len(rates)) for step in range(len(rates))]
        )
        assert rates[1:]
    assert {
        name.rpartition(".")[2] for name in Learner.load(tmp_path).adapters.lora.projections
    } > {*"qkvo"}
