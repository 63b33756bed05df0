"""The router goes by a task's wording and style, and does not guess between like tasks."""

import warnings

import pytest
from routed_run import PETS, make_routed_run, texts, write
from tiny import run_cli

from minicl import Learner, MiniclError, MiniclWarning, Task, load_task


@pytest.fixture(scope="module")
def folder(tmp_path_factory, llama):
    return make_routed_run(tmp_path_factory.mktemp("routed"), llama)


def test_a_prompt_without_a_tasks_wording_gets_the_base_models_answer(folder, llama):
    learner, own = Learner.load(folder), PETS.format(text="cat on mat")
    foreign = " ".join(reversed(own.split()))  # the same tokens, and so the same features
    assert learner.gates([own, foreign]).tolist() == [[1, 0], [0, 0]]
    base = Learner(llama)
    assert (
        learner.generate([own, foreign])[1]
        == base.generate([foreign])[0]
        != learner.generate([foreign], task="pets")[0]
    )
    assert Learner.load(folder, reject_margin=0).gates([foreign]).tolist() == [[1, 0]]


def test_examples_keep_the_base_for_a_task_without_wording(llama, tmp_path, capsys):
    learner = Learner(llama, reject_margin=99, max_target_length=8)
    with warnings.catch_warnings(action="error"):
        learner.learn(Task("pets", texts("pets", 40)), epochs=1, max_target_length=30)
    own, foreign = ([text for text, _ in texts(name, 20, seed=9)] for name in ("pets", "farm"))
    assert learner.gates(own + foreign, task="auto").all()
    learner.save(tmp_path / "run")
    source = write(tmp_path / "other.csv", [("text",), *((text,) for text, _ in texts("farm", 40))])
    for _ in range(2):
        run_cli(capsys, "train", "--out", tmp_path / "run", "--keep-base", source)
    kept = Learner.load(tmp_path / "run")
    assert kept.gates(own).all()
    assert not kept.gates(foreign).any()
    assert len(kept.adapters.method.kept) == 1


def test_few_prompts_leave_no_wording(llama):
    learner = Learner(llama)
    learner.learn(Task("secret", [("the lazy dog sat on the quick brown fox", "a")] * 30), epochs=1)
    assert learner.adapters.method.wordings == {}


def sheet(path, name, count, seed=0, end=""):
    rows = [(text + end, answer) for text, answer in texts(name, count, seed)]
    return write(path, [("text", "label"), *rows])


@pytest.mark.parametrize("rows", [4, 60])
@pytest.mark.parametrize(
    ("given", "worded"),
    [({"template": "a {text}"}, "a {}"), ({"instruction": "dog."}, "dog.\n\n{}")],
)
def test_a_users_wording_counts_at_any_length(model, tmp_path, rows, given, worded):
    path = sheet(tmp_path / "pets.csv", "pets", rows, end=" quick fox.")
    learner = Learner(model)
    learner.learn(load_task(path, **given), epochs=1)
    prompts = [worded.format("0123456789"), worded.format("the cat"), "the cat sat quick fox."]
    assert learner.gates(prompts, task="auto").tolist() == [[1], [1], [0]]


def test_a_short_instruction_tells_tasks_on_the_same_texts_apart(llama, tmp_path):
    learner = Learner(llama)
    learner.learn(load_task(sheet(tmp_path / "bare.csv", "pets", 60)), epochs=1)
    worded = load_task(sheet(tmp_path / "worded.csv", "pets", 60, seed=1), template="a {text}")
    learner.learn(worded, epochs=1)
    text = texts("pets", 1)[0][0]
    assert learner.gates([text, f"a {text}"]).tolist() == [[1, 0], [0, 1]]


def test_a_task_on_the_same_kind_of_rows_must_be_named(llama, tmp_path, capsys):
    run, old = tmp_path / "run", sheet(tmp_path / "old.csv", "pets", 80)
    rows = [(text, ("fox", "dog")[n % 2]) for n, (text, _) in enumerate(texts("pets", 80, seed=1))]
    new = write(tmp_path / "new.csv", [("text", "label"), *rows])
    flags = ["--out", run, "--epochs", 2, "--lr", 0.01]
    run_cli(capsys, "train", *flags, "--model", llama, "--tasks", old)
    predict = ["eval", run, "--predict", old, "--output"]
    run_cli(capsys, *predict, tmp_path / "before.csv")

    _, errors = run_cli(capsys, "train", *flags, "--add", new)
    assert "cannot tell the prompts of 'new' from those of 'old'" in errors
    before, after = Learner.load(run).run.manifest.stages
    assert after.scores["old"] == before.scores["old"] > 0
    _, errors = run_cli(capsys, *predict, tmp_path / "after.csv", status=1)
    assert "--task" in errors
    run_cli(capsys, *predict, tmp_path / "after.csv", "--task", "old")
    assert (tmp_path / "after.csv").read_text() == (tmp_path / "before.csv").read_text()


def test_only_like_tasks_must_be_named_and_only_while_both_are_there(llama):
    learner = Learner(llama)
    for name in ("yard", "farm", "pets"):
        learner.learn(Task(name, texts(name, 60)), epochs=1)
    with pytest.warns(MiniclWarning, match="'again' from those of 'pets'"):
        learner.learn(Task("again", texts("pets", 60, seed=1)), epochs=1)
    learner.forget("yard")
    farm, pets = ([texts(name, 1)[0][0]] for name in ("farm", "pets"))
    assert learner.gates(farm).tolist() == [[1, 0, 0]]
    with pytest.raises(MiniclError, match=r"--task.*: pets, again\."):
        learner.generate(pets)
    learner.forget("again")
    assert learner.gates(pets).tolist() == [[0, 1]]
