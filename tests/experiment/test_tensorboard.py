"""Logging to TensorBoard."""

import pytest
from tiny import outcome, run_cli, train_flags

from minicl import Learner


def test_tensorboard_gets_each_steps_loss_until_the_task_is_forgotten(t5, tasks, tmp_path, capsys):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run_cli(capsys, *train_flags(t5, tasks, tmp_path / "run", "separate"), "--tensorboard")
    found = events.EventAccumulator(str(tmp_path / "run/tensorboard/farm")).Reload().Scalars("loss")
    assert [each.value for each in found] == pytest.approx(
        [line["loss"] for line in outcome(tmp_path / "run")["log"][6:]]
    )
    run_cli(capsys, "train", "--out", tmp_path / "run", "--forget", "farm")
    assert [path.name for path in tmp_path.glob("run/tensorboard/*")] == ["pets"]
    assert Learner.load(tmp_path / "run")
    run_cli(
        capsys,
        *train_flags(t5, tasks, tmp_path / "run", "separate", "yard"),
        "--tensorboard",
        "--overwrite",
    )
    assert [path.name for path in tmp_path.glob("run/tensorboard/*")] == ["yard"]
