"""Test rows are left out of train, by the command and in Python, unless training is private."""

import pytest
from routed_run import write
from tiny import run_cli

from minicl import Learner, load_task

ROWS = [("the " * n + "cat", ("a", "the")[n % 2]) for n in range(8)]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pets").mkdir()
    write(tmp_path / "pets/train.csv", [("text", "label"), *ROWS])
    write(tmp_path / "pets/test.csv", [("text", "label"), *ROWS[:2]])
    return tmp_path / "pets"


def test_the_command_leaves_them_out_and_can_be_repeated(t5, folder, tmp_path, capsys):
    flags = ["train", "--model", t5, "--tasks", folder, "--out", tmp_path / "run", "--epochs", 1]
    flags += ["--method", "seqlora", "--labels", "a,the"]
    assert "6 train" in run_cli(capsys, *flags, "--dry-run")[0]
    assert "8 train" in run_cli(capsys, *flags, "--dry-run", "--dp-epsilon", 8)[0]
    run_cli(capsys, *flags)
    run_cli(capsys, *flags)


def test_a_learner_leaves_them_out(t5, folder):
    task = load_task(folder, labels=["a", "the"])
    assert len(Learner(t5).prepare(task).train) == 6
    assert len(Learner(t5, "seqlora").prepare(task, dp_epsilon=8).train) == 8
