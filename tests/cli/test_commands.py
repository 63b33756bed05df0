"""train.py and eval.py as users call them."""

import json
import shutil
import subprocess
import sys

import pytest
from tiny import (
    ROOT,
    assert_same_state,
    make_pairs,
    outcome,
    read_lines,
    run_cli,
    train_flags,
    trained,
    write_tasks,
)

import minicl
from minicl import Learner


@pytest.fixture(scope="module")
def finished(tmp_path_factory, t5):
    folder = tmp_path_factory.mktemp("finished")
    flags = train_flags(
        t5, write_tasks(folder / "data"), folder / "run", "gainlora_olora", "pets,farm,yard"
    )
    done = subprocess.run(
        [sys.executable, ROOT / "train.py", *flags[1:]], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert done.stderr.count("after \\ score on") == 3
    return folder / "run"


def test_a_run_writes_its_files(finished, t5):
    results = json.loads((finished / "results.json").read_text())
    assert (results["method"], results["model"], results["tasks"]) == (
        "gainlora_olora",
        str(t5),
        ["pets", "farm", "yard"],
    )
    assert list(map(len, results["matrix"])) == [1, 2, 3]
    assert len(results["untrained"]) == 3
    assert results["complete"]
    assert results["ap"] == pytest.approx(sum(results["matrix"][-1]) / 3)
    assert None not in (
        results["ft"],
        results["bwt"],
    )
    assert results["settings"].items() >= {"seed": 0, "lr": 0.003, "lora_alpha": 32}.items()
    assert results["versions"].keys() >= {"minicl", "torch"}
    assert len(results["fingerprints"]["model"]) == 64
    assert len({splits["train"] for splits in results["fingerprints"]["data"].values()}) == 3
    log = read_lines(finished / "log.jsonl")
    assert [(line["task"], line["step"]) for line in log] == [
        (t, s) for t in results["tasks"] for s in range(1, 7)
    ]
    assert all(line["loss"] > 0 and line["seconds"] > 0 for line in log)
    expected = [
        (task, prompt, [answer])
        for task in results["tasks"]
        for prompt, answer in make_pairs(task, 7, seed=1)
    ]
    lines = read_lines(finished / "predictions.jsonl")
    assert [(line["task"], line["prompt"], line["references"]) for line in lines] == expected
    assert "<svg" in (finished / "report.html").read_text()
    assert {path.suffix for path in (finished / "state").iterdir()} == {".json", ".safetensors"}


def test_eval_reproduces_the_scores_of_a_moved_run(finished, tmp_path, capsys):
    moved = shutil.copytree(finished, tmp_path / "moved")
    results = json.loads((moved / "results.json").read_text())
    scores = json.loads(run_cli(capsys, "eval", moved, "--json")[0])
    assert scores == {
        "scores": dict(zip(results["tasks"], results["matrix"][-1])),
        "ap": results["ap"],
    }
    earlier = json.loads(run_cli(capsys, "eval", moved, "--json", "--after", "farm")[0])
    assert list(earlier["scores"].values()) == results["matrix"][1]
    assert "AP" in run_cli(capsys, "eval", moved, "--tasks", "yard")[0]


def test_eval_takes_a_prompt_and_other_data(finished, tasks, capsys):
    line = read_lines(finished / "predictions.jsonl")[0]
    out, err = run_cli(capsys, "eval", finished, "--prompt", line["prompt"])
    assert out == line["prediction"] + "\n"
    assert "gates: pets 0." in err
    (tasks / "pets").rename(tasks / "other")
    own = json.loads(run_cli(capsys, "eval", finished, "--json", "--tasks", "pets")[0])
    flags = ["--json", "--data", tasks, "--tasks", "other", "--metric", "rouge_l"]
    assert json.loads(run_cli(capsys, "eval", finished, *flags)[0])["scores"] == {
        "other": own["ap"]
    }


def test_eval_finds_and_samples_the_runs_own_tasks(finished, tasks, capsys, monkeypatch):
    scored = []
    monkeypatch.setattr(
        Learner, "evaluate", lambda self, task, **options: scored.append(task.test) or 0.0
    )
    run_cli(capsys, "eval", finished, "--data", tasks, "--tasks", "farm", "--max-test", 3)
    shutil.copy(tasks / "yard/test.jsonl", tasks / "farm")
    monkeypatch.chdir(tasks)
    for name in ("farm", "FARM", "./farm"):
        run_cli(capsys, "eval", finished, "--tasks", name, "--max-test", 3)
    assert len(scored[0]) == 3
    assert scored[0] == scored[1] == scored[2] != scored[3]


def test_eval_compares_runs(finished, t5, tasks, tmp_path, capsys):
    run_cli(
        capsys,
        *train_flags(t5, tasks, tmp_path / "b", "gainlora_olora", "pets,farm,yard", "--seed", 1),
    )
    out, err = run_cli(capsys, "eval", finished, tmp_path / "b", "--format", "markdown")
    assert out.count("gainlora_olora") == 1
    assert "±" in out
    assert "warning" not in err


def test_the_command_line_and_python_train_alike(t5, tasks, tmp_path, capsys):
    run_cli(capsys, *train_flags(t5, tasks, tmp_path / "run"))
    state = trained(t5, "gainlora_inflora", learn={"epochs": 2, "lr": 0.003}).adapters.state_dict()
    assert_same_state(state, Learner.load(tmp_path / "run").adapters.state_dict())


@pytest.mark.parametrize(("method", "more"), [("joint", []), ("separate", ["--score", "ends"])])
def test_absent_scores_are_reported_as_absent(t5, tasks, tmp_path, capsys, method, more):
    run_cli(capsys, *train_flags(t5, tasks, tmp_path, method, "pets,farm,yard", *more))
    results = outcome(tmp_path)["results"]
    assert [score is None for score in results["matrix"][1]] == [True, method == "joint"]
    assert results["ft"] is None
    assert results["bwt"] == (None if method == "joint" else 0)
    assert results["complete"]
    assert json.loads(run_cli(capsys, "eval", tmp_path, "--json")[0])["ap"] == results["ap"]


def test_a_dry_run_shows_prompts_and_writes_nothing(t5, tmp_path, capsys):
    out, _ = run_cli(capsys, "train", "--model", t5, "--out", tmp_path / "run", "--dry-run")
    assert out.count("=== Task(") == 3
    assert "Support ticket." in out
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--tasks", "pets,frm"], "Did you mean farm"),
        (["--tasks", "pets,pets"], "Two tasks are named"),
        (["--method", "lora"], "one of seqlora"),
        (["--lr", "0"], "(--lr) must be a number above 0"),
        (["--model", "no/such/folder"], "no folder"),
        (["--order", "long3"], "--tasks and --order"),
        (["--preset", "paper"], "drop the preset"),
        (["--dp-clip", "2"], "without --dp-epsilon"),
        (["--method", "finetune", "--shard"], "Drop --shard"),
        (["--keep-base", ""], "(--keep-base) must be text that is not blank"),
        (["--chunks", "5"], "do not divide into 5"),
        (["--lora-rank", "64"], "more than the 32 inputs"),
        (["--out", f"{__file__}/run", "--dry-run"], "not a folder that you may write in"),
    ],
)
def test_a_mistake_has_a_short_message_and_writes_nothing(
    t5, tasks, tmp_path, capsys, more, message
):
    out, err = run_cli(capsys, *train_flags(t5, tasks, tmp_path / "run"), *more, status=1)
    assert message in err
    assert not out
    assert not (tmp_path / "run").exists()


def test_a_broken_later_task_is_found_before_any_training(t5, tasks, tmp_path, capsys):
    (tasks / "farm" / "test.jsonl").write_text('{"input": "a", "output": "b"}\n{"input": "a"')
    _, err = run_cli(capsys, *train_flags(t5, tasks, tmp_path / "run"), status=1)
    assert "test.jsonl" in err
    assert "line 2" in err
    assert not (tmp_path / "run").exists()


def test_warnings_count_what_was_lost(t5, tasks, tmp_path, capsys):
    (tasks / "odd.csv").write_text(
        f"input,output\n{'the dog ' * 400},a\nя,a\n" + "".join(f"cat {n},a\n" for n in range(8))
    )
    trained = (tasks / "pets" / "train.jsonl").read_text().splitlines()
    (tasks / "pets" / "test.jsonl").write_text("\n".join(trained[:2]))
    flags = train_flags(t5, tasks, tmp_path / "run", "olora", "pets,odd", "--dry-run")
    out, err = run_cli(capsys, *flags, "--max-source-length", 512)
    for part in ("training rows are also test rows", "held out"):
        assert part in out + err
    for part in ("prompts were cut to 512", "cannot represent"):
        assert part in err


def test_eval_names_what_is_wrong(finished, t5, tmp_path, capsys):
    Learner(t5).save(tmp_path / "saved")
    for arguments, message in [
        ([tmp_path / "none"], "does not exist"),
        ([tmp_path], "holds no run"),
        ([tmp_path / "saved"], "holds no test data"),
        ([finished, "--after", "zoo"], "The tasks are: pets, farm, yard"),
        ([finished, "--merge", tmp_path / "merged"], "gated method cannot be merged"),
        ([finished, "--no-instruction"], "needs --data"),
        ([finished, "--lora-alpha", 1], "cannot be changed"),
        ([finished, "--prompt", "a", "--instruction", "b"], "cannot be used on a single prompt"),
        ([tmp_path / ("long" * 99)], "error: "),
        ([finished, "--plot", ""], "error: "),
        ([finished, finished, "--prompt", "a"], "--prompt is for one run"),
    ]:
        assert message in run_cli(capsys, "eval", *arguments, status=1)[1]


def test_an_empty_place_is_the_current_folder_for_a_merge(t5, tmp_path, capsys, monkeypatch):
    trained(t5, "olora", ["pets"]).save(tmp_path / "run")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    run_cli(capsys, "eval", tmp_path / "run", "--merge", "")
    assert (tmp_path / "here/config.json").exists()
    assert not (tmp_path / "here/adapter_config.json").exists()


def test_names_and_prompts_stay_text_in_any_terminal(t5, tmp_path, capsys, monkeypatch):
    (tmp_path / "日本\x1b[2J.csv").write_text(
        "input,output\ncat \x1b[31m 日,b\ndog \x1b[31m 日,d\n"
    )
    flags = ["train", "--model", t5, "--tasks", tmp_path / "日本\x1b[2J.csv"]
    flags += ["--out", tmp_path / "run", "--epochs", 1]
    with open(tmp_path / "terminal", "w", encoding="cp1252") as terminal:
        monkeypatch.setattr(sys, "stdout", terminal)
        monkeypatch.setattr(sys, "stderr", terminal)
        for more in (["--dry-run"], []):
            assert minicl.cli.main([*map(str, flags), *more]) == 0
    text = (tmp_path / "terminal").read_text("cp1252")
    assert "\x1b" not in text
    assert "\\u65e5\\u672c\\x1b[2J" in text
