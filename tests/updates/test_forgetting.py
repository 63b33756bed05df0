"""`--forget-rows` and `--rebuild`."""

import json
import shutil
from pathlib import Path

import pytest
from chats import chat_model, turns
from routed_run import write
from run_folders import before_step
from tickets import files, folder, results, rows, sheet, stored
from tiny import assert_same_state, outcome, read_lines

from minicl import Learner, MiniclError

pytestmark = pytest.mark.filterwarnings(
    "error::minicl.MiniclWarning", "ignore:.*no better than always"
)


def holds(text, out="run"):
    return any(text.encode() in content for content in files(out).values())


def test_rows_leave_every_version_of_every_task(t5, cli):
    cli.start(t5, "--epochs", 1, "--rehearse", "all", "--template", "jumps {text}")
    trained, tested = rows("a")[0], rows("a", 10, 100)[0]
    write("other.csv", [("question", "answer"), trained, *rows("on")])
    cli.train("--add", "other.csv", "--instruction", "a the")
    cli.train("--watch", sheet("quiz.csv", [tested, *rows("the", 5, 3)]))
    cli.into(rows("over"), "--template", "on {text} .")
    assert holds(trained[0])
    assert holds(tested[0])
    weights = Learner.load("run").adapters.state_dict()

    write("gone.csv", [("text",), (trained[0].upper(),), (tested[0],)])
    err = cli.train("--forget-rows", "gone.csv")[1]
    assert "2 test rows" in err
    assert "1 in stage 1 ('tickets')" in err
    assert "--rebuild" in err
    assert not holds(trained[0])
    assert not holds(tested[0])
    assert holds(rows("a")[1][0])
    assert_same_state(Learner.load("run").adapters.state_dict(), weights)
    assert "1 in stage 1 ('tickets')" in cli.train("--forget-rows", "gone.csv")[1]


def test_rows_leave_a_task_that_is_only_planned(t5, cli, monkeypatch):
    def stop(trainer):
        raise MiniclError("stop")

    before_step(monkeypatch, "other", 1, stop)
    names = f"{folder('tickets', 'a the')},{folder('other', 'on over')}"
    cli.train("--model", t5, "--tasks", names, "--epochs", 1, "--skip-untrained", status=1)
    gone = rows("on", 10, 100)[0][0]
    assert holds(gone)
    learner = Learner.load("run")
    assert learner.forget_rows([gone])["test rows"] == 1
    learner.save("run")
    assert not holds(gone)


def test_rows_leave_what_replay_keeps(t5, cli):
    cli.start(t5, "--method", "replay", "--replay-share", 1, "--epochs", 1)
    cli.into(rows("on"), "--keep-test")
    assert "2 stored examples" in cli.train("--forget-rows", sheet("gone.csv", rows("a")[:2]))[1]
    assert len(Learner.load("run").adapters.method.kept) == 58
    assert len(Learner.load("run", after=1).adapters.method.kept) == 38


def test_every_turn_after_a_removed_message_goes(cli, tmp_path):
    chats = [{"messages": turns(text, label, "sat on", label)} for text, label in rows("a the")]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    model = chat_model(tmp_path / "model")
    flags = ["--epochs", 1, "--rehearse", "all", "--max-target-length", 3, "--skip-untrained"]
    cli.train("--model", model, "--tasks", "chats.jsonl", *flags)
    gone, _ = rows("a")[0]
    cli.train("--forget-rows", write("gone.csv", [("text",), (gone,)]))
    assert not holds(gone)
    assert holds(rows("a")[1][0])


def six_stages(cli, model, *flags, out="run"):
    cli.start(model, "--rehearse", "all", "--template", "jumps {text}", *flags, out=out)
    cli.into(rows("on"), out=out)
    cli.train("--into", "tickets", "--rename-label", "a=b", out=out)
    cli.train("--add", sheet("other.csv", rows("over the", seed=2)), "--epochs", 1, out=out)
    cli.into(rows("over", 5), out=out)
    cli.train("--into", "tickets", "--drop-label", "on", out=out)
    cli.train("--watch", sheet("quiz.csv", rows("a on", 4, 3)), out=out)


@pytest.mark.parametrize("flags", [["--head"], ["--epochs", 1, "--method", "gainlora_olora"]])
def test_a_rebuild_on_the_same_model_gives_the_same_run(t5, cli, flags, monkeypatch):
    six_stages(cli, t5, *flags)
    shutil.rmtree("tickets")
    before = files()

    def stop(trainer):
        raise MiniclError("stop")

    before_step(monkeypatch, "other", 3, stop)
    cli.train("--rebuild", "run", "--save-every", 1, out="new", status=1)
    assert "being rebuilt" in cli.into(rows("on"), out="new", status=1)[1]
    assert "other flags" in cli.train("--rebuild", "run", "--lr", 0.1, out="new", status=1)[1]
    assert "Resuming after step 2" in cli.train("--rebuild", "run", out="new")[1]
    old, new = outcome(Path("run")), outcome(Path("new"))
    assert files() == before
    assert results("new")["complete"]
    for key in ("weights", "log", "predictions"):
        assert new[key] == old[key]
    for key in ("matrix", "deliveries", "labels", "ft"):
        assert new["results"][key] == old["results"][key]
    assert new["results"]["watched"]["quiz"][-1] == old["results"]["watched"]["quiz"][-1]


def test_a_rebuild_without_some_rows_equals_never_having_had_them(t5, llama, cli):
    cli.start(t5, "--epochs", 1, "--rehearse", "all")
    cli.train("--forget-rows", sheet("gone.csv", rows("a")[:3]))
    cli.train("--rebuild", "run", "--model", llama, out="new")
    sheet("tickets/train.csv", rows("a the")[3:])
    cli.start(llama, "--epochs", 1, out="clean")
    assert outcome(Path("new"))["weights"] == outcome(Path("clean"))["weights"]
    assert len(stored(out="new")) == 37
    assert read_lines("new/predictions.jsonl")


def test_a_rebuild_can_give_a_task_a_head(t5, cli):
    cli.start(t5, "--epochs", 1, "--rehearse", "all")
    cli.into(rows("on"))
    cli.train("--rebuild", "run", "--head", out="new")
    assert results("new")["matrix"] == [[100], [100]]


def test_a_rebuild_needs_all_rows_and_a_folder_of_its_own(t5, cli):
    cli.start(t5, "--head", "--rehearse", 39)
    assert "--rehearse all" in cli.train("--rebuild", "run", out="new", status=1)[1]
    assert "new folder" in cli.train("--rebuild", "run", status=1)[1]
    assert not Path("new").exists()
    cli.start(t5, "--head", "--rehearse", "all", out="whole")
    assert "holds another run" in cli.train("--rebuild", "whole", status=1)[1]


def test_earlier_stages_are_scored_again_on_the_remaining_rows(t5, cli):
    folder("tickets", "a the")
    wrong = [(text, "the") for text, _ in rows("a", 5, 7)]
    sheet("tickets/test.csv", [*rows("a the", 5, 8), *wrong])
    cli.start(t5, "--head")
    cli.into(rows("on"))
    assert results()["matrix"][0] == [pytest.approx(200 / 3)]
    out, err = cli.train("--forget-rows", sheet("gone.csv", [*wrong, ("jumps", "")]), "--json")
    assert results()["matrix"] == [[100], [100]]
    assert results()["bwt"] == 0
    assert results()["labels"]["tickets"]["changes"] == [{"stage": 2, "added": ["on"]}]
    assert json.loads(out)["changes"] == {"tickets": 0}
    assert "1 of 6 inputs were not found" in err
    assert json.loads(out)["removed"]["test rows"] == 5


def test_one_field_of_several_or_a_part_of_a_prompt_is_found(t5, cli):
    shared = "the fox jumps over a lazy dog"
    content = [(shared, f"{text} it's", label) for text, label in rows("a the")]
    write("tickets.csv", [("subject", "body", "label"), *content])
    flags = ["--template", "{subject} : {body}", "--head", "--rehearse", "all"]
    cli.train("--model", t5, "--tasks", "tickets.csv", *flags, "--skip-untrained")
    count = len(stored()) + len(read_lines("run/predictions.jsonl"))
    cli.train("--forget-rows", write("gone.csv", [("subject", "body"), content[0][:2]]))
    curly = content[1][1].replace("'", "’")
    cli.train("--forget-rows", write("gone.csv", [("body",), (curly,)]))
    assert not holds(content[0][1])
    assert not holds(content[1][1])
    assert len(stored()) + len(read_lines("run/predictions.jsonl")) == count - 2


def test_a_rebuild_has_todays_labels_and_skips_an_emptied_delivery(t5, cli):
    cli.start(t5, "--head", "--rehearse", "all", "--labels", "a,the")
    cli.train("--into", "tickets", "--rename-label", "a=b")
    cli.into(rows("on"))
    cli.into(rows("over"))
    cli.train("--forget-rows", "more.csv")
    assert "Stage 4 is left out" in cli.train("--rebuild", "run", out="new")[1]
    assert list(results("new")["labels"]["tickets"]["by_label"]) == ["b", "on", "the"]
    assert results("new")["complete"]
