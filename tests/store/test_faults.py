"""A run folder survives kills and full disks, and damage to it is reported."""

import errno
import math
import os
import shutil
from pathlib import Path

import pytest
from run_folders import SAVED_RUNS, before_step, sheet
from safetensors.torch import load_file
from tiny import (
    assert_same_state,
    file_names,
    outcome,
    run_cli,
    train_flags,
)

from minicl import Learner


class Killed(BaseException):
    pass


@pytest.mark.parametrize("failing_write", [0, 1, 2, 5])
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
    assert "Task 'farm', step 3" in err and "lora.encoder.block.0.layer.0.SelfAttention.q.B" in err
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


@pytest.mark.parametrize(
    "fault",
    [Killed(), pytest.param(OSError(errno.ENOSPC, "No space left"), marks=pytest.mark.slow)],
    ids=["kill", "full"],
)
@pytest.mark.parametrize("change", ["add", "into", "forget", "overwrite", "migrate"])
def test_a_fault_at_any_write_leaves_the_old_state_or_the_new(
    tasks, tmp_path, capsys, monkeypatch, change, fault
):
    """Every change to the folder is a rename or a removal. The fault comes before each in turn."""
    start, run, model = tmp_path / "start", tmp_path / "run", SAVED_RUNS / "1/model"
    short = ["--epochs", 1, "--batch-size", 20, "--max-target-length", 2, "--skip-untrained"]
    if change == "migrate":
        shutil.copytree(SAVED_RUNS / "1/routed_lora", start)
    else:
        run_cli(capsys, *train_flags(model, tasks, start, "routed_lora", "pets,farm", *short))
    more = sheet(tmp_path / "more.csv", "pets")
    command = {
        "add": ["train", "--out", run, "--add", tasks / "yard", *short],
        "into": ["train", "--out", run, "--add", more, "--into", "pets", *short],
        "forget": ["train", "--out", run, "--forget", "pets", *short[-1:]],
        "overwrite": train_flags(model, tasks, run, "routed_lora", "yard", "--overwrite", *short),
        "migrate": ["train", "--out", run, "--forget", "pets", "--model", model, "--restart-task"],
    }[change]
    changes, limit = [], None

    def guarded(real):
        def call(path, *arguments, **options):
            if real is replace or "partial" not in str(path):
                changes.append(path)
                if limit is not None and len(changes) > limit:
                    raise fault
            return real(path, *arguments, **options)

        return call

    replace = os.replace
    monkeypatch.setattr(os, "replace", guarded(os.replace))
    monkeypatch.setattr(Path, "unlink", guarded(Path.unlink))
    shutil.copytree(start, run)
    old = Learner.load(run, model=model)
    run_cli(capsys, *command)
    new, expected, names = Learner.load(run), outcome(run), file_names(run)
    for place in range(0, len(changes), 1 if isinstance(fault, Killed) else 3):
        shutil.rmtree(run)
        shutil.copytree(start, run)
        changes, limit = [], place
        if isinstance(fault, Killed):
            with pytest.raises(Killed):
                run_cli(capsys, *command)
        else:
            assert "No space left" in run_cli(capsys, *command, status=1)[1]
        limit, found = None, Learner.load(run, model=model)
        if found.tasks:  # an overwritten run may have begun, with nothing learned
            is_old = len(found.privacy) == len(old.privacy)
            assert_same_state(
                found.adapters.state_dict(), (old if is_old else new).adapters.state_dict()
            )
        run_cli(capsys, *command)
        assert outcome(run) == expected and file_names(run) == names, place
