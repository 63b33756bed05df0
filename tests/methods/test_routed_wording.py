"""The router leaves a prompt that lacks a task's wording to the base model."""

import pytest
from routed_run import PETS, make_routed_run, texts, write
from tiny import run_cli

from minicl import Learner, MiniclWarning, Task


@pytest.fixture(scope="module")
def folder(tmp_path_factory, llama):
    return make_routed_run(tmp_path_factory.mktemp("routed"), llama)


def test_a_prompt_without_a_tasks_wording_gets_the_base_models_answer(folder, llama):
    learner, own = Learner.load(folder), PETS.format(text="cat on mat")
    foreign = " ".join(reversed(own.split()))  # the same tokens, and so the same features
    assert learner.gates([own, foreign]).tolist() == [[1, 0], [0, 0]]
    base = Learner(llama, max_target_length=8)
    assert (
        learner.generate([own, foreign])[1]
        == base.generate([foreign])[0]
        != learner.generate([foreign], task="pets")[0]
    )
    assert Learner.load(folder, reject_margin=0).gates([foreign]).tolist() == [[1, 0]]


def test_a_task_without_wording_warns_and_examples_keep_the_base(llama, tmp_path, capsys):
    learner = Learner(llama, reject_margin=9, max_target_length=8)
    with pytest.warns(MiniclWarning, match="--keep-base"):
        learner.learn(Task("pets", texts("pets", 40)), epochs=1)
    own, foreign = ([text for text, _ in texts(name, 20, seed=9)] for name in ("pets", "farm"))
    assert learner.gates(own + foreign).all()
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
