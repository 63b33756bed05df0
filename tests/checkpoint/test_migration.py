"""Runs that were saved in other formats."""

import json
import shutil

import pytest
from run_folders import SAVED_RUNS
from tiny import (
    file_names,
    outcome,
    run_cli,
    train_flags,
)

from minicl import Learner, MiniclError


def test_a_newer_format_is_refused(t5, tmp_path):
    Learner(t5).save(tmp_path)
    (tmp_path / "minicl.json").write_text(json.dumps({"format": 4}))
    with pytest.raises(MiniclError, match="Upgrade minicl"):
        Learner.load(tmp_path)


@pytest.mark.parametrize("method", ["gainlora_inflora", "routed_lora"])
@pytest.mark.parametrize("version", ["1", "2"])
def test_a_saved_run_of_each_format_opens_and_goes_on(tasks, tmp_path, capsys, method, version):
    """The runs were stopped in their third task. Never make them again: see docs/runs.md."""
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
