"""Removing a task from a saved run."""

import pytest
from run_folders import results, sheet
from tiny import run_cli, train_flags

from minicl import Learner


def test_forgetting_leaves_nothing_in_any_file(t5, tasks, tmp_path, capsys):
    run = tmp_path / "run"
    run_cli(capsys, *train_flags(t5, tasks, run, "routed_lora", "pets,farm,yard"))
    more = sheet(tmp_path / "more.csv", "farm")
    run_cli(capsys, "train", "--out", run, "--add", more, "--into", "farm")
    before = Learner.load(run)
    rows = [part.stacked()[0][2].detach().numpy().tobytes() for part in before.adapters.lora]
    rows += [Learner.load(run, after="yard").adapters.method.means[1].numpy().tobytes()]

    def holders():
        traces = [b"farm", b"quick", b"fox jumps", *rows]
        return [
            path for path in run.rglob("*.*") if any(trace in path.read_bytes() for trace in traces)
        ]

    assert len(holders()) > 8
    assert "does not name" in run_cli(capsys, "train", "--out", run, "--forget", "far", status=1)[1]
    run_cli(capsys, "train", "--out", run, "--forget", "farm")
    assert holders() == []
    assert results(run)["tasks"] == ["pets", "yard"]
    assert results(run)["complete"]
    for after, task in (("pets", "pets"), (None, "pets"), (None, "yard")):
        losses = [
            each.nll(["a dog"], ["a"], task=task)
            for each in (before, Learner.load(run, after=after))
        ]
        assert losses[0] == pytest.approx(losses[1], abs=1e-6)
    for name in ("yard", "pets"):
        run_cli(capsys, "train", "--out", run, "--forget", name)
    run_cli(capsys, "train", "--out", run, "--add", tasks / "farm")
    assert results(run)["tasks"] == ["farm"]
