"""Crashes, signals, full disks, damage, and other runs in the same folder."""

import errno
import json
import math
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from tiny import (
    ROOT,
    edit_weights,
    file_names,
    make_model,
    make_task,
    outcome,
    read_lines,
    run_cli,
    train_flags,
    trained,
)

from minicl import Learner, MiniclError
from minicl.training.trainer import Trainer

SAVED_RUNS = Path(__file__).parent / "saved_runs"


def before_step(monkeypatch, task, step, action):
    real = Trainer.take_step

    def take_step(self):
        if (self.name, self.at.step + 1) == (task, step):
            monkeypatch.setattr(Trainer, "take_step", real)
            action(self)
        return real(self)

    monkeypatch.setattr(Trainer, "take_step", take_step)


def test_a_run_killed_at_20_moments_resumes_bit_identically(t5, tasks, tmp_path):
    more = [
        "--save-every",
        2,
        "--select",
        "best",
        "--schedule",
        "cosine",
        "--dropout",
        0.1,
        "--max-target-length",
        6,
    ]
    flags = train_flags(t5, tasks, tmp_path / "run", "gainlora_inflora", "pets,farm", *more)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, ROOT / "tests/killer.py", "20", *flags],
        env=environment,
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    assert set(read_lines(tmp_path / "run.killed-in")) & {"sync", "write_file"}
    unbroken = tmp_path / "run.unbroken"
    for number in range(20):
        resumed = tmp_path / f"run.{number}"
        assert outcome(resumed) == outcome(unbroken), number
        assert file_names(resumed) == file_names(unbroken)


@pytest.mark.parametrize(
    ("number", "method", "more"),
    [
        (signal.SIGTERM, "gainlora_olora", ["--precision", "fp16", "--optimizer", "adafactor"]),
        (signal.SIGINT, "routed_lora", ["--dropout", 0.1]),
        (signal.SIGTERM, "finetune", []),
    ],
)
def test_a_signal_saves_and_stops(
    model, tasks, tmp_path, capsys, monkeypatch, number, method, more
):
    run_cli(capsys, *train_flags(model, tasks, tmp_path / "whole", method, "pets,farm", *more))
    flags = train_flags(model, tasks, tmp_path / "run", method, "pets,farm", *more)
    before_step(monkeypatch, "farm", 2, lambda trainer: os.kill(os.getpid(), number))
    assert "same command resumes" in run_cli(capsys, *flags, status=128 + number)[1]
    assert Learner.load(tmp_path / "run").tasks == ["pets"]
    assert "Resuming after step 2" in run_cli(capsys, *flags)[1]
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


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
    assert Learner.load(tmp_path, resume=True).history.manifest.progress.position["step"] == 2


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


def test_changes_are_noticed_and_nothing_is_lost(tasks, tmp_path, capsys):
    model = make_model(tmp_path / "model", "t5")
    flags = train_flags(model, tasks, tmp_path / "run")
    run_cli(capsys, *flags)
    before = outcome(tmp_path / "run")
    for more, message in [
        (["--lr", 0.1], "--lr was 0.003, and is now 0.1"),
        (["--method", "olora"], "--method was gainlora_inflora"),
        (["--max-train", 5], "--max-train was None"),
        (["--tasks", "farm,pets"], "Task 1 of"),
        (["--tasks", "pets"], "on pets, farm"),
        (["--overwrite", "--tasks", "zoo"], "no task 'zoo'"),
    ]:
        assert message in run_cli(capsys, *flags, *more, status=1)[1]
    shutil.copytree(model, tmp_path / "moved")
    edit_weights(model, lambda weights: weights["shared.weight"][0].add_(1))
    assert "not those that the run was trained on" in run_cli(capsys, *flags, status=1)[1]
    assert (
        "not those that the run was trained on"
        in run_cli(capsys, "eval", tmp_path / "run", status=1)[1]
    )
    run_cli(capsys, "eval", tmp_path / "run", "--model", tmp_path / "moved")
    with open(tasks / "farm/train.jsonl", "a") as file:
        file.write('\n{"input": "a", "output": "dog"}')
    assert "train data of task 'farm' has changed" in run_cli(capsys, *flags, status=1)[1]
    assert outcome(tmp_path / "run") == before


def test_an_unfinished_task_is_reported_and_can_start_again_on_corrected_data(
    t5, tasks, tmp_path, capsys, monkeypatch
):
    flags = train_flags(t5, tasks, tmp_path / "run")
    run_cli(capsys, *flags, "--tasks", "pets")
    before_step(monkeypatch, "farm", 2, lambda trainer: os.kill(os.getpid(), signal.SIGTERM))
    run_cli(capsys, *flags, status=143)
    assert not outcome(tmp_path / "run")["results"]["complete"]
    assert "finished 1 of 2 tasks" in run_cli(capsys, "eval", tmp_path / "run")[1]
    shutil.copy(tasks / "yard/train.jsonl", tasks / "farm")
    assert "--restart-task" in run_cli(capsys, *flags, status=1)[1]
    run_cli(capsys, *flags, "--restart-task")
    run_cli(capsys, *train_flags(t5, tasks, tmp_path / "whole"))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_lost_log_is_written_again_and_a_changed_configuration_gives_a_warning(
    tasks, tmp_path, capsys
):
    model = make_model(tmp_path / "model", "t5")
    flags = train_flags(model, tasks, tmp_path / "run")
    run_cli(capsys, *flags, "--tasks", "pets")
    (tmp_path / "run/log.jsonl").unlink()
    (tasks / "pets/train.jsonl").unlink()
    make_model(model, "t5", layer_norm_epsilon=1e-3)
    _, err = run_cli(capsys, *flags)
    assert len(read_lines(tmp_path / "run/log.jsonl")) == 12
    assert "config.json of" in err and "no longer a whole task" in err


@pytest.mark.parametrize("more", [[], ["--overwrite"]])
def test_a_second_run_is_refused_while_the_first_is_alive(
    t5, tasks, tmp_path, capsys, monkeypatch, more
):
    flags, errors = train_flags(t5, tasks, tmp_path / "run"), []
    before_step(
        monkeypatch,
        "pets",
        2,
        lambda trainer: errors.append(run_cli(capsys, *flags, *more, status=1)[1]),
    )
    run_cli(capsys, *flags)
    assert "Another run is using" in errors[0]


def test_overwrite_removes_only_what_minicl_wrote(t5, tasks, tmp_path, capsys):
    run, fresh = tmp_path / "run", tmp_path / "fresh"
    run_cli(capsys, *train_flags(t5, tasks, run))
    theirs = [run / "notes.txt", run / "state/mine.safetensors"]
    for path in theirs:
        path.write_text("mine")
    for out in (run, fresh):
        run_cli(capsys, *train_flags(t5, tasks, out, "olora", "yard", "--overwrite"))
    assert outcome(run) == outcome(fresh)
    assert file_names(run) - file_names(fresh) == {path.name for path in theirs}
    (tasks / "results.json").write_text("mine")
    assert (
        "no minicl.json"
        in run_cli(capsys, *train_flags(t5, tasks, tasks), "--overwrite", status=1)[1]
    )


def test_save_replaces_a_save_but_not_a_run(t5, tasks, tmp_path, capsys):
    learner = trained(t5, "inflora")
    Learner(t5).save(tmp_path / "saved")
    learner.save(tmp_path / "saved")
    assert Learner.load(tmp_path / "saved").tasks == ["pets", "farm"]
    run_cli(capsys, *train_flags(t5, tasks, tmp_path / "run"))
    with pytest.raises(MiniclError, match="overwrite=True"):
        learner.save(tmp_path / "run")
    with pytest.raises(MiniclError, match="lacks the subspace memory"):
        Learner.load(tmp_path / "run", after="pets").learn(make_task("yard"))


def test_a_newer_format_is_refused(t5, tmp_path):
    Learner(t5).save(tmp_path)
    (tmp_path / "minicl.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(MiniclError, match="Upgrade minicl"):
        Learner.load(tmp_path)


@pytest.mark.parametrize("method", ["gainlora_inflora", "routed_lora"])
@pytest.mark.parametrize("version", ["1", "2"])
def test_a_saved_run_of_each_format_opens_and_goes_on(tasks, tmp_path, capsys, method, version):
    """The runs were stopped in their third task. They must never be made again: see docs/runs.md."""
    run, model = (
        shutil.copytree(SAVED_RUNS / version / method, tmp_path / "run"),
        SAVED_RUNS / "1/model",
    )
    expected = json.loads((SAVED_RUNS / "1/expected.json").read_text())[method]
    for after, losses in expected["nll"].items():
        learner = Learner.load(run, model=model, after=after)
        assert learner.nll(expected["prompts"], expected["answers"]) == pytest.approx(
            losses, abs=1e-4
        )
    scores = json.loads(run_cli(capsys, "eval", run, "--model", model, "--json")[0])["scores"]
    assert list(scores.values()) == json.loads((run / "results.json").read_text())["matrix"][-1]
    assert file_names(run) == file_names(SAVED_RUNS / version / method)
    flags = train_flags(model, tasks, run, method, "pets,farm,yard", "--dropout", 0)
    assert "Resuming after step 2" in run_cli(capsys, *flags)[1]
    assert [line["loss"] for line in outcome(run)["log"]] == pytest.approx(
        expected["losses"], abs=1e-3
    )
