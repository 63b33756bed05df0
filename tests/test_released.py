"""Programs written against a release keep working, and train as they did."""

import json
import shutil
import sys
from itertools import chain
from pathlib import Path

import pytest
from released import record
from tiny import python_blocks

RELEASES = ["57a2a35", "f35f64c", "22d9f1f"]
REMOVED = {"--flash-prefix"}  # docs/changelog.md has the upgrade step


def pinned(release, name):
    return json.loads((record.HERE / release / name).read_text())


LOSSES = [pinned(release, "losses.json") for release in RELEASES]


@pytest.mark.parametrize("case", {case: None for losses in LOSSES for case in losses})
def test_each_steps_loss_and_penalty_are_as_released(request, case):
    family, method, dropout = case.split()
    found = record.losses(request.getfixturevalue(family), method, float(dropout))
    for expected in (losses[case] for losses in LOSSES if case in losses):
        assert list(chain(*found)) == pytest.approx(list(chain(*expected)), abs=1e-5, rel=0)


@pytest.mark.filterwarnings("ignore:.*(vocabulary|no better|were cut|fell from)")
def test_the_released_manuals_examples_run(t5, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    shutil.copytree(t5, "google/flan-t5-small")  # a folder takes precedence over the hub
    names = {}
    for block in python_blocks("tests/released/22d9f1f/examples.md"):
        if "class Anchor" in block:
            Path("mine.py").write_text(block)
        if 'Learner.load("run")' in block:  # the pages' own commands would have made these
            for name in ("run", "runs/olora-0", "runs/olora-1"):
                shutil.copytree("seqlora", name)
        if "Learner(" in block:
            shutil.rmtree("saved", ignore_errors=True)
        exec(block, names)
    assert names["learner"].tasks == ["moods", "moods"]
    assert len(names["results"]["matrix"]) == 3
    assert int(names["tensors"]["task_count"]) == 3
    assert names["rows"][0]["method"] == "seqlora"
    assert names["text"] == "a good day"


@pytest.mark.parametrize("release", RELEASES)
def test_released_flags_remain(release):
    now = record.flags()
    for command, flags in pinned(release, "flags.json").items():
        assert {x: flags[x] for x in flags.keys() - REMOVED}.items() <= now[command].items()
