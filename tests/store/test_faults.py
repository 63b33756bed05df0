"""A run folder survives kills and full disks, and damage to it is reported."""

import errno
import itertools
import math
import os
import shutil
from pathlib import Path

import pytest
from run_folders import SAVED_RUNS, before_step, sheet
from safetensors.torch import load_file
from tickets import copies_before_each_write
from tiny import (
    assert_same_state,
    file_names,
    outcome,
    run_cli,
    train_flags,
)

from minicl import Learner

pytestmark = pytest.mark.filterwarnings("error::minicl.MiniclWarning")

MODEL = SAVED_RUNS / "1/model"


@pytest.mark.parametrize("failing_write", [0, 2, 5])
def test_a_full_disk_leaves_the_last_checkpoint_whole(
    t5, tasks, tmp_path, capsys, monkeypatch, failing_write
):
    real, writes = Path.write_bytes, iter(range(999))

    def write_bytes(path, content):
        if next(writes) < failing_write:
            return real(path, content)
        real(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run_cli(capsys, *train_flags(t5, tasks, tmp_path / "whole"))
    flags = [*train_flags(t5, tasks, tmp_path / "run"), "--save-every", 1]
    before_step(
        monkeypatch,
        "farm",
        3,
        lambda trainer: monkeypatch.setattr(Path, "write_bytes", write_bytes),
    )
    assert "No space left" in run_cli(capsys, *flags, status=1)[1]
    monkeypatch.undo()
    assert Learner.load(tmp_path / "run").tasks == ["pets"]
    assert "Resuming" in run_cli(capsys, *flags)[1]
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_number_that_is_not_finite_never_reaches_a_checkpoint(
    t5, tasks, tmp_path, capsys, monkeypatch
):
    before_step(
        monkeypatch, "farm", 3, lambda trainer: trainer.optimizer.state["mean"].fill_(math.inf)
    )
    _, err = run_cli(capsys, *train_flags(t5, tasks, tmp_path), "--save-every", 1, status=1)
    assert "Task 'farm', step 3" in err
    assert "lora.encoder.block.0.layer.0.SelfAttention.q.B" in err
    assert all(
        x.isfinite().all()
        for path in tmp_path.glob("state/*.safetensors")
        for x in load_file(path).values()
    )
    assert Learner.load(tmp_path, resume=True).run.history.manifest.progress.position["step"] == 2


@pytest.mark.parametrize("damage", ["cut", "flip", "remove"])
def test_a_damaged_file_is_named(t5, tasks, tmp_path, capsys, damage):
    flags = train_flags(t5, tasks, tmp_path / "run")
    run_cli(capsys, *flags)
    for path in [tmp_path / "run/minicl.json", *tmp_path.glob("run/state/*")]:
        whole = path.read_bytes()
        middle = whole.index(b"0.003") + 4 if path.name == "minicl.json" else len(whole) // 2
        path.write_bytes(
            whole[:middle] + (bytes([whole[middle] ^ 1]) + whole[middle + 1 :]) * (damage == "flip")
        )
        if damage == "remove":
            path.unlink()
        assert path.name in run_cli(capsys, *flags, status=1)[1]
        path.write_bytes(whole)


class Change:
    """A command that changes the run in `start`, which it is given copies of."""

    def __init__(self, name, tasks, folder, capsys):
        self.start, self.capsys = folder / "start", capsys
        short = ["--epochs", 1, "--batch-size", 20, "--max-target-length", 2, "--skip-untrained"]
        if name == "migrate":
            shutil.copytree(SAVED_RUNS / "1/routed_lora", self.start)
        else:
            first = train_flags(MODEL, tasks, self.start, "routed_lora", "pets,farm", *short)
            run_cli(capsys, *first)
        more = sheet(folder / "more.csv", "pets")
        anew = train_flags(MODEL, tasks, "OUT", "routed_lora", "yard", "--overwrite", *short)
        self.command = {
            "add": ["train", "--out", "OUT", "--add", tasks / "yard", *short],
            "into": ["train", "--out", "OUT", "--add", more, "--into", "pets", *short],
            "forget": ["train", "--out", "OUT", "--forget", "pets", "--skip-untrained"],
            "overwrite": anew,
            "migrate": ["train", "--out", "OUT", "--forget", "pets", "--model", MODEL],
        }[name]
        if name == "migrate":
            self.command.append("--restart-task")

    def make(self, run, status=0):
        command = [run if word == "OUT" else word for word in self.command]
        return run_cli(self.capsys, *command, status=status)[1]

    def assert_old_or_new_and_repeatable(self, runs, whole):
        old, new = Learner.load(self.start, model=MODEL), Learner.load(whole)
        assert len(runs) > 1
        for run in runs:
            found = Learner.load(run, model=MODEL)
            if found.tasks:  # an overwritten run may have begun, with nothing learned
                expected = old if len(found.privacy) == len(old.privacy) else new
                assert_same_state(found.adapters.state_dict(), expected.adapters.state_dict())
            self.make(run)
            assert outcome(run) == outcome(whole), run
            assert file_names(run) == file_names(whole), run


@pytest.fixture(params=["add", "into", "forget", "overwrite", "migrate"])
def change(request, tasks, tmp_path, capsys):
    return Change(request.param, tasks, tmp_path, capsys)


def test_a_kill_at_any_write_leaves_the_old_state_or_the_new(change, tmp_path):
    whole = shutil.copytree(change.start, tmp_path / "whole")
    with copies_before_each_write(whole) as runs:
        change.make(whole)
    change.assert_old_or_new_and_repeatable(runs, whole)


@pytest.mark.slow
def test_a_full_disk_at_any_write_leaves_the_old_state_or_the_new(change, tmp_path, monkeypatch):
    whole = shutil.copytree(change.start, tmp_path / "whole")
    with copies_before_each_write(whole) as copies:
        change.make(whole)
    runs = []
    for limit in range(0, len(copies), 3):
        writes = itertools.count()

        def guarded(real, writes=writes, limit=limit):
            def call(path, *arguments, **options):
                is_cleanup = not arguments and "partial" in str(path)
                if not is_cleanup and os.path.exists(path) and next(writes) >= limit:
                    raise OSError(errno.ENOSPC, "No space left")
                return real(path, *arguments, **options)

            return call

        runs.append(shutil.copytree(change.start, tmp_path / f"full{limit}"))
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", guarded(os.replace))
            patch.setattr(Path, "unlink", guarded(Path.unlink))
            assert "No space left" in change.make(runs[-1], status=1)
    change.assert_old_or_new_and_repeatable(runs, whole)
