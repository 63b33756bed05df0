"""A run that is added to, taught more, and made to forget, from the command line and from Python."""

import errno
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from test_resume import SAVED_RUNS, before_step
from tiny import (
    assert_same_state,
    edit_weights,
    file_names,
    make_model,
    make_pairs,
    make_task,
    outcome,
    read_lines,
    run_cli,
    train_flags,
    trained,
)

import minicl
from minicl import Learner, MiniclError, MiniclWarning, Task
from minicl.checkpoint.patches import apply_patch, make_patch
from minicl.evaluation.compare import compare_runs


def sheet(path, name, columns=("input", "output"), count=20, seed=3):
    path.write_text("\n".join(",".join(row) for row in [columns, *make_pairs(name, count, seed)]))
    return path


def results(run):
    return json.loads((run / "results.json").read_text())


def state(run, **options):
    return Learner.load(run, **options).adapters.state_dict()


@pytest.mark.parametrize("method", ["routed_lora", "gainlora_inflora", "replay", "finetune"])
def test_adding_one_at_a_time_equals_one_long_run(t5, tasks, tmp_path, capsys, method):
    run_cli(capsys, *train_flags(t5, tasks, tmp_path / "long", method, "pets,farm,yard"))
    run_cli(capsys, *train_flags(t5, tasks, tmp_path / "run", method, "pets"))
    shutil.rmtree(tasks / "pets")
    run_cli(
        capsys, "train", "--out", tmp_path / "run", "--add", tasks / "farm", "--metric", "rouge_l"
    )
    shutil.rmtree(tasks / "farm")
    learner = Learner.load(tmp_path / "run")
    learner.learn(
        minicl.load_task(tasks / "yard", metric="rouge_l"), epochs=2, batch_size=5, lr=0.003
    )
    learner.save(tmp_path / "run")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "long")


def test_a_task_keeps_its_own_settings(t5, tasks, tmp_path, capsys):
    run = tmp_path / "run"
    run_cli(capsys, *train_flags(t5, tasks, run, "routed_lora", "pets"))
    more = [
        "--input-field",
        "Text",
        "--output-field",
        "Kind",
        "--epochs",
        1,
        "--max-target-length",
        3,
    ]
    add = [
        "train",
        "--out",
        run,
        "--add",
        sheet(tmp_path / "may.csv", "farm", ("Text", "Kind")),
        *more,
    ]
    run_cli(capsys, *add)
    assert "already learned" in run_cli(capsys, *add)[1]
    run_cli(capsys, "train", "--out", run, "--add", tasks / "yard")
    found = outcome(run)
    assert [line["epoch"] for line in found["log"] if line["task"] != "may"][-1] == 2
    own = found["results"]["task_settings"]["may"]
    assert {"epochs": 1, "max_target_length": 3, "input_field": "Text"}.items() <= own.items()
    assert "may: input_field" in (run / "report.html").read_text()
    scores = json.loads(run_cli(capsys, "eval", run, "--json")[0])["scores"]
    assert list(scores.values()) == found["results"]["matrix"][-1]
    learner = Learner.load(run)
    with pytest.warns(MiniclWarning, match="answers were cut to 3 tokens"):
        learner.nll(["a dog"], ["a lazy dog"], task="may")
    for flags, message in [
        (["--lora-rank", 3], "--lora-rank was 2"),
        (["--method", "olora"], "--method was routed_lora"),
        (["--targets", "k"], "--targets was None"),
        (["--seed", 4], "--seed was 0"),
    ]:
        assert message in run_cli(capsys, *add, *flags, status=1)[1]
    sheet(tmp_path / "may.csv", "pets", ("Text", "Kind"))
    assert "--into may" in run_cli(capsys, *add, status=1)[1]
    assert "--name" in run_cli(capsys, *add[:5], status=1)[1]
    assert outcome(run) == found
    run_cli(capsys, *add, "--name", "june")
    assert results(run)["tasks"] == ["pets", "may", "yard", "june"]


def test_a_save_from_python_takes_more_tasks(t5, tasks, tmp_path, capsys):
    trained(t5, "olora", ["pets"]).save(tmp_path / "run")
    assert not (tmp_path / "run/results.json").exists()
    run_cli(capsys, "train", "--out", tmp_path / "run", "--add", tasks / "farm")
    assert_same_state(state(tmp_path / "run"), trained(t5, "olora").adapters.state_dict())
    found = results(tmp_path / "run")
    assert found["complete"] and found["ft"] is not None and found["untrained"][0] is not None


@pytest.mark.parametrize("method", ["routed_lora", "separate"])
def test_more_data_trains_one_branch_and_leaves_the_others(
    model, tasks, tmp_path, capsys, monkeypatch, method
):
    run = tmp_path / "run"
    run_cli(capsys, *train_flags(model, tasks, run, method, "pets,farm,yard"))
    before, new = Learner.load(run), make_pairs("pets", 20, 3)
    shutil.copytree(run, tmp_path / "stopped")
    more = ["train", "--add", sheet(tmp_path / "more.csv", "pets"), "--into", "pets", "--out"]
    run_cli(capsys, *more, run)
    after = Learner.load(run)
    assert after.tasks == before.tasks and results(run)["stages"] == [0, 1, 2, 0]
    for old, now in zip(before.adapters.lora, after.adapters.lora):
        (old_A, old_B), (A, B) = old.stacked(), now.stacked()
        assert (
            A[2:].equal(old_A[2:])
            and B[:, 2:].equal(old_B[:, 2:])
            and not B[:, :2].equal(old_B[:, :2])
        )
    assert sum(after.nll(*zip(*new), task="pets")) < sum(before.nll(*zip(*new), task="pets"))
    assert "not learned again" in run_cli(capsys, *more, run)[1]

    before_step(monkeypatch, "pets", 3, lambda trainer: os.kill(os.getpid(), 15))
    run_cli(capsys, *more, tmp_path / "stopped", status=143)
    assert_same_state(state(tmp_path / "stopped"), before.adapters.state_dict())
    assert (
        "has not finished"
        in run_cli(capsys, "train", "--out", tmp_path / "stopped", "--forget", "farm", status=1)[1]
    )
    run_cli(capsys, *more, tmp_path / "stopped")
    assert outcome(tmp_path / "stopped") == outcome(run)


def test_more_data_gives_the_router_of_all_the_data(t5):
    parts, whole = trained(t5, "routed_lora"), trained(t5, "routed_lora", [])
    parts.learn(Task("more", make_pairs("yard", 9)), into="pets", epochs=1)
    whole.learn(Task("pets", make_pairs("pets", 13) + make_pairs("yard", 9)), epochs=1)
    whole.learn(make_task("farm"), epochs=1)
    for name in ("means", "scatter"):
        assert getattr(parts.adapters.method, name).allclose(getattr(whole.adapters.method, name))


def test_more_private_data_is_one_more_stage_and_spends_budget(t5, tasks, tmp_path, capsys):
    run_cli(capsys, *train_flags(t5, tasks, tmp_path / "run", "olora", "pets", "--dp-epsilon", 4))
    run_cli(
        capsys,
        "train",
        "--out",
        tmp_path / "run",
        "--add",
        sheet(tmp_path / "more.csv", "pets"),
        "--into",
        "pets",
    )
    found = results(tmp_path / "run")
    assert found["tasks"] == ["pets"] and len(found["matrix"]) == len(found["privacy"]) == 2
    assert (
        found["privacy_total"]["epsilon"] > 4.5
        and Learner.load(tmp_path / "run").adapters.lora.branch_count == 2
    )


def test_a_private_task_whose_steps_were_all_lost_goes_on(t5, tasks, tmp_path, capsys, monkeypatch):
    flags, real = (
        train_flags(t5, tasks, tmp_path / "run", "olora", "pets", "--dp-epsilon", 4),
        Learner.checkpoint,
    )
    monkeypatch.setattr(
        Learner, "checkpoint", lambda *given: 1 / 0 if given[0]._learning[2] else real(*given)
    )
    with pytest.raises(ZeroDivisionError):
        run_cli(capsys, *flags)
    monkeypatch.undo()
    assert "counts as spent" in run_cli(capsys, *flags)[1]
    assert (
        results(tmp_path / "run")["privacy"][0]["steps"]
        == len(read_lines(tmp_path / "run/log.jsonl"))
        == 6
    )


def test_forgetting_leaves_nothing_in_any_file(t5, tasks, tmp_path, capsys):
    run = tmp_path / "run"
    run_cli(capsys, *train_flags(t5, tasks, run, "routed_lora", "pets,farm,yard"))
    run_cli(
        capsys,
        "train",
        "--out",
        run,
        "--add",
        sheet(tmp_path / "more.csv", "farm"),
        "--into",
        "farm",
    )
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
    assert (
        holders() == [] and results(run)["tasks"] == ["pets", "yard"] and results(run)["complete"]
    )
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


def test_what_erases_takes_only_a_whole_name(t5):
    learner = trained(t5, "separate", [])
    for name in ("reviews_2024", "task363_sst2"):
        learner.learn(Task(name, make_pairs("pets", 4)), epochs=1)
    for call in (
        lambda: learner.forget("reviews"),
        lambda: learner.evaluate(Task("reviews", test=[("a", "b")])),
    ):
        with pytest.raises(MiniclError, match="does not name one learned task"):
            call()
    learner.forget("task363")
    assert learner.tasks == ["reviews_2024"]


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    "fault", [Killed(), OSError(errno.ENOSPC, "No space left")], ids=["kill", "full"]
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
    command = {
        "add": ["train", "--out", run, "--add", tasks / "yard", *short],
        "into": [
            "train",
            "--out",
            run,
            "--add",
            sheet(tmp_path / "more.csv", "pets"),
            "--into",
            "pets",
            *short,
        ],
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
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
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


def test_overwrite_keeps_the_old_run_until_the_new_one_has_begun(t5, tasks, tmp_path, capsys):
    run_cli(capsys, *train_flags(t5, tasks, tmp_path / "run"))
    before = outcome(tmp_path / "run")
    broken = make_model(tmp_path / "broken", "t5")
    edit_weights(broken, lambda weights: weights["lm_head.weight"].zero_())
    err = run_cli(
        capsys, *train_flags(broken, tasks, tmp_path / "run", "olora"), "--overwrite", status=1
    )[1]
    assert "check before task" in err and outcome(tmp_path / "run") == before


def test_files_that_minicl_did_not_write_stay(t5, tasks, tmp_path, capsys):
    theirs = [tmp_path / "mine" / name for name in ("results.json", "log.jsonl", "report.html")]
    theirs[0].parent.mkdir()
    for path in theirs:
        path.write_text("mine")
    for _ in range(2):
        trained(t5, "olora", ["pets"]).save(tmp_path / "mine", overwrite=True)
    err = run_cli(capsys, "train", "--out", tmp_path / "mine", "--add", tasks / "farm", status=1)[1]
    assert "did not write" in err and [path.read_text() for path in theirs] == ["mine"] * 3


def test_weights_whose_manifest_was_lost_stay(t5, tasks, tmp_path, capsys):
    run = tmp_path / "run"
    run_cli(capsys, *train_flags(t5, tasks, run))
    old = [run / name for name in outcome(run)["weights"]]
    for path in [*run.glob("*.json*"), run / "report.html"]:
        path.unlink()
    run_cli(capsys, *train_flags(t5, tasks, run, "olora"))
    assert all(path.exists() for path in old)


def test_a_stale_learner_cannot_replace_newer_work(t5, tasks, tmp_path, capsys):
    run_cli(capsys, *train_flags(t5, tasks, tmp_path / "run", "seqlora", "pets,yard"))
    stale = Learner.load(tmp_path / "run")
    run_cli(capsys, "train", "--out", tmp_path / "run", "--add", tasks / "farm")
    with pytest.raises(MiniclError, match="work that this learner lacks"):
        stale.save(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    with pytest.warns(MiniclWarning, match="no longer has the model as it was after 'pets'"):
        stale.save(tmp_path / "copy")
    assert_same_state(state(tmp_path / "copy"), stale.adapters.state_dict())


def test_a_save_names_the_weights_that_were_trained_on(tmp_path, monkeypatch):
    make_model(tmp_path / "model", "t5")
    shutil.copytree(tmp_path / "model", tmp_path / "original")
    monkeypatch.chdir(tmp_path)
    learner = trained("model", "olora", ["pets"])
    edit_weights(tmp_path / "model", lambda weights: weights["shared.weight"].add_(1))
    monkeypatch.chdir(tmp_path / "original")
    learner.save(tmp_path / "run")
    assert Learner.load(tmp_path / "run", model=tmp_path / "original").tasks == ["pets"]
    with pytest.raises(MiniclError, match="not those that the run was trained on"):
        Learner.load(tmp_path / "run")


def test_a_reader_sees_a_whole_checkpoint(t5, tmp_path, monkeypatch):
    writer = trained(t5, "inflora", ["pets"])
    writer.save(tmp_path / "run")
    writer.learn(make_task("farm"), epochs=1)
    real = Path.read_bytes

    def read_bytes(path):
        if path.name.startswith("memory-"):
            monkeypatch.undo()
            writer.save(tmp_path / "run")
        return real(path)

    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    assert Learner.load(tmp_path / "run").tasks == ["pets", "farm"]


@pytest.mark.parametrize("method", ["routed_lora", "gainlora_olora"])
def test_what_is_frozen_is_stored_once(t5, tmp_path, method):
    learner = trained(t5, method, [])
    for number in range(6):
        learner.learn(Task(f"t{number}", make_pairs("pets", 4, number)), epochs=1)
    learner.save(tmp_path)
    stored = [item for path in tmp_path.glob("state/[wp]*") for item in load_file(path).items()]
    for prefix in ("lora.", "method.task_gates.", "method.means"):
        held = [
            x.numel()
            for name, x in learner.adapters.state_dict().items()
            if name.startswith(prefix)
        ]
        assert sum(x.numel() for name, x in stored if name.startswith(prefix)) == sum(held)


def test_patches_give_back_any_state():
    generator, old = torch.Generator().manual_seed(0), {}
    for _ in range(300):
        new = {}
        for name in "abc":
            rows, columns, kind = torch.randint(4, (3,), generator=generator).tolist()
            base = old.get(name, torch.zeros(0, 0))
            grown = torch.nn.functional.pad(
                base, (0, columns * (kind == 1), 0, rows * (kind == 2)), value=torch.nan
            )
            grown[rows : rows + 1] = -grown[rows : rows + 1]
            new |= (
                {name: grown}
                if kind
                else {name: torch.rand(rows, columns, generator=generator)}
                if rows
                else {}
            )
        found = apply_patch(old, make_patch(old, new))
        assert {k: (x.shape, x.numpy().tobytes()) for k, x in found.items()} == {
            k: (x.shape, x.numpy().tobytes()) for k, x in new.items()
        }
        old = new


@pytest.mark.skipif(sys.version_info < (3, 11), reason="tomllib")
def test_a_config_file_gives_each_task_its_settings(t5, tasks, tmp_path, capsys):
    sheet(tmp_path / "may.csv", "farm", ("Text", "Kind"))
    text = f"""model = '{t5}'\nepochs = 1\nlr = 0.01\nmax_target_length = 4
        [[task]]\npath = '{tasks / "pets"}'
        [[task]]\npath = 'may.csv'\ninput_field = 'Text'\noutput_field = 'Kind'\nepochs = 2\nlr = 0.5"""
    (tmp_path / "run.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    command = ["train", "--config", tmp_path / "run.toml", "--out", tmp_path / "run", "--lr", 0.02]
    run_cli(capsys, *command)
    last = {
        line["task"]: (line["epoch"], line["lr"]) for line in read_lines(tmp_path / "run/log.jsonl")
    }
    assert last == {"pets": (1, 0.02), "may": (2, 0.02)}
    for old, new, message in [
        ("epochs = 2", "epochs = 3", "for task 'may': --epochs was 2"),
        ("epochs = 2", "lora_rank = 2", "lora_rank holds for the whole run"),
        ("epochs = 2", "epoch = 2", "Did you mean epochs"),
        ("epochs = 1", "epochs = 'one'", "must be a whole number"),
        ("epochs = 1", "epochs 1", "line 2"),
    ]:
        (tmp_path / "run.toml").write_text(text.replace(old, new))
        assert message in run_cli(capsys, *command, status=1)[1]


def test_a_config_file_needs_python_3_11(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 10, 0))
    assert (
        "needs Python 3.11"
        in run_cli(capsys, "train", "--config", tmp_path / "run.toml", status=1)[1]
    )


@pytest.mark.parametrize("flags", [["--lora-rank", 10**9], ["--dp-epsilon", 1, "--dp-clip", 1e300]])
def test_sizes_past_a_limit_are_refused_at_once(tmp_path, capsys, flags):
    assert (
        f"({flags[-2]}) must be" in run_cli(capsys, "train", "--out", tmp_path, *flags, status=1)[1]
    )
    for flag in ("--max-new-tokens", "--num-beams"):
        assert f"({flag}) must be" in run_cli(capsys, "eval", tmp_path, flag, 10**9, status=1)[1]


def test_the_task_that_diverges_is_blamed(t5):
    with pytest.raises(MiniclError, match="'pets' has diverged"):
        trained(t5, "olora", ["pets"], {"lr": 1e30, "batch_size": 20})


def test_names_and_prompts_stay_text_in_any_terminal(t5, tmp_path, capsys, monkeypatch):
    (tmp_path / "日本\x1b[2J.csv").write_text("input,output\na \x1b[31m 日,b\nc \x1b[31m 日,d\n")
    flags = [
        "train",
        "--model",
        t5,
        "--tasks",
        tmp_path / "日本\x1b[2J.csv",
        "--out",
        tmp_path / "run",
        "--epochs",
        1,
    ]
    with open(tmp_path / "terminal", "w", encoding="cp1252") as terminal:
        monkeypatch.setattr(sys, "stdout", terminal)
        monkeypatch.setattr(sys, "stderr", terminal)
        assert [minicl.cli.main([*map(str, flags), *more]) for more in (["--dry-run"], [])] == [
            0,
            0,
        ]
    text = (tmp_path / "terminal").read_text("cp1252")
    assert "\x1b" not in text and "\\u65e5\\u672c\\x1b[2J" in text


def test_a_setting_that_an_older_run_lacks_is_its_default(t5, tasks, tmp_path, capsys):
    for name in ("old", "new"):
        run_cli(
            capsys,
            *train_flags(
                t5,
                tasks,
                tmp_path / name,
                "olora",
                "pets",
                "--seed",
                len(name + str(name == "old")),
            ),
        )
    found = results(tmp_path / "old")
    del found["settings"]["replay_share"], found["task_settings"]
    (tmp_path / "old/results.json").write_text(json.dumps(found))
    assert "Note" not in compare_runs([tmp_path / "old", tmp_path / "new"])


def test_tasks_ahead_and_watched_tasks_are_scored(llama, tasks, tmp_path, capsys):
    more = ["--score", "full", "--watch", "yard", "--data-seed", 5, "--max-test", 5, "--lr", 0.03]
    run_cli(capsys, *train_flags(llama, tasks, tmp_path / "run", "seqlora", "pets,farm", *more))
    found, options = results(tmp_path / "run"), {"seed": 5, "max_test": 5, "metric": "rouge_l"}
    farm, yard = (minicl.load_task(tasks / name, **options) for name in ("farm", "yard"))
    first = Learner.load(tmp_path / "run", after="pets")
    assert (
        found["ahead"] == [[None, first.evaluate(farm)], [None, None]]
        and len(found["matrix"][0]) == 1
    )
    assert found["fwt"] == first.evaluate(farm) - found["untrained"][1]
    for learner, score in zip(
        (Learner(llama), first, Learner.load(tmp_path / "run")),
        found["watched"]["yard"],
        strict=True,
    ):
        best = learner.classify(yard.test, yard.labels).argmax(1)
        assert score == yard.mean_score(yard.test, [yard.labels[index] for index in best])
