"""Updates that are killed, or cannot write, and updates on two processes."""

import errno
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from processes import start, torchrun
from tickets import files, folder, results, rows, sheet
from tiny import ROOT, outcome

from minicl import Learner

pytestmark = pytest.mark.filterwarnings("ignore::minicl.MiniclWarning")
SWAPPED = rows("a the", 60, seed=4, keywords={"a": "fox", "the": "cat"})
INTO = ["--into", "tickets"]
CHANGES = {
    "head": ["--add", "good.csv", *INTO, "--max-drop", 5],
    "rejected": ["--add", "bad.csv", *INTO, "--max-drop", 5],
    "rejected branch": ["--add", "bad.csv", "--name", "bad", "--epochs", 1, "--max-drop", 5],
    "undo": ["--undo"],
    "rename": [*INTO, "--rename-label", "a=b"],
    "forget rows": ["--forget-rows", "gone.csv"],
    "rebuild": ["--rebuild", "start"],
}
# Kills a forked child with SIGKILL just before its Nth change to a folder, for each N in turn.
KILLER = """
import json, os, pathlib, shutil, signal, sys
from minicl.cli.running import run_arguments as main  # loads torch before any fork

def attempt(flags, limit):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    changes = []
    def guarded(real):
        def call(*arguments, **options):
            changes.extend([1] * ("partial" not in str(arguments[-1])))
            if len(changes) > limit:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **options)
        return call
    os.replace, pathlib.Path.unlink = guarded(os.replace), guarded(pathlib.Path.unlink)
    os.fsync = lambda descriptor: None
    os._exit(main(flags))

for name, flags in json.loads(sys.argv[1]).items():
    for limit in range(0, 100, int(sys.argv[2])):
        out = f"killed/{name}/{limit}"
        if name != "rebuild":
            shutil.copytree("start", out)
        if attempt(["train", "--out", out, *map(str, flags)], limit) != -signal.SIGKILL:
            shutil.rmtree(out)
            break
"""


@pytest.fixture
def begun(t5, cli):
    cli.start(t5, "--head", "--rehearse", "all", "--skip-untrained", out="start")
    cli.into(rows("on"), out="start")
    cli.into(rows("on", seed=1), out="start")
    sheet("good.csv", rows("over"))
    sheet("bad.csv", SWAPPED)
    sheet("gone.csv", rows("a")[:2])


def model_of(run):
    manifest = Learner.load(run).run.history.manifest
    return manifest.tasks, [stage.weights for stage in manifest.stages]


def assert_old_or_new_and_repeatable(cli, name, runs):
    flags, status = CHANGES[name], 3 * name.startswith("rejected")
    if name != "rebuild":
        shutil.copytree("start", name)
    cli.train(*flags, out=name, status=status)
    states, expected = [model_of("start"), model_of(name)], outcome(Path(name))
    assert len(runs) > 1
    for run in runs:
        assert name == "rebuild" or model_of(run) in states, run
        cli.train(*flags, out=run, status=status)
        assert model_of(run) == states[1] and outcome(run) == expected, run


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize("stride", [4, pytest.param(1, marks=pytest.mark.slow)])
def test_a_kill_at_any_write_leaves_the_old_state_or_the_new(begun, cli, stride):
    killer = start("-c", KILLER, json.dumps(CHANGES), stride)
    assert "Traceback" not in killer.communicate(timeout=280)[1]
    for name in CHANGES:
        assert_old_or_new_and_repeatable(cli, name, sorted(Path("killed", name).iterdir()))


@pytest.mark.parametrize("name", ["head", "undo", "rename", "forget rows"])
def test_a_full_disk_leaves_the_old_state_or_the_new(begun, cli, name, monkeypatch):
    real, runs = os.replace, []
    for limit in range(0, 6, 2):
        writes = iter(range(100))

        def replace(*paths, writes=writes, limit=limit):
            if next(writes) >= limit:
                raise OSError(errno.ENOSPC, "No space left")
            return real(*paths)

        runs.append(shutil.copytree("start", Path(f"full{limit}")))
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace)
            assert "No space left" in cli.train(*CHANGES[name], out=runs[-1], status=1)[1]
    assert_old_or_new_and_repeatable(cli, name, runs)


@pytest.mark.slow
def test_two_processes_give_the_results_of_one(llama, cli):
    folder("tickets", "a the", count=30)
    sheet("good.csv", rows("over"))
    sheet("gone.csv", rows("a")[:2])
    first = ["--model", llama, "--tasks", "tickets", "--head", "--rehearse", "all", "--shard"]
    changes = [CHANGES[name] for name in ("head", "rename", "undo", "forget rows", "rename")]
    commands = [["--out", "RUN", *flags] for flags in (first, *changes)]
    commands.append(["--out", "RUN2", "--rebuild", "RUN"])
    for flags in commands:
        cli.train(*(str(x).replace("RUN", "one") for x in flags))
    two = [["train", *(str(x).replace("RUN", "two") for x in flags)] for flags in commands]
    Path("commands.json").write_text(json.dumps(two))
    torchrun(1, 2, ROOT / "tests/worker.py", "commands.json")
    for key in ("matrix", "labels", "deliveries"):
        assert results("two2")[key] == results("one2")[key] and results("two")[key]
    ours, alone = (cli.predict(rows("a on", 3, 9), out=out) for out in ("two2", "one2"))
    assert [x["confidence"] for x in ours] == pytest.approx([x["confidence"] for x in alone], 0.01)
    assert len(files("two")) == len(files("one"))
