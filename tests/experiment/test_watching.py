"""Scores on tasks that are still ahead, and on tasks that are only watched."""

import json

from run_folders import results
from tiny import run_cli, train_flags

import minicl
from minicl import Learner, load_task


def test_tasks_ahead_and_watched_tasks_are_scored(llama, tasks, tmp_path, capsys):
    more = ["--score", "full", "--watch", "yard", "--data-seed", 5, "--max-test", 5, "--lr", 0.03]
    run_cli(capsys, *train_flags(llama, tasks, tmp_path / "run", "seqlora", "pets,farm", *more))
    found, options = results(tmp_path / "run"), {"seed": 5, "max_test": 5, "metric": "rouge_l"}
    farm, yard = (minicl.load_task(tasks / name, **options) for name in ("farm", "yard"))
    first = Learner.load(tmp_path / "run", after="pets")
    assert found["ahead"] == [[None, first.evaluate(farm)], [None, None]]
    assert len(found["matrix"][0]) == 1
    assert found["fwt"] == first.evaluate(farm) - found["untrained"][1]
    for learner, score in zip(
        (Learner(llama), first, Learner.load(tmp_path / "run")),
        found["watched"]["yard"],
        strict=True,
    ):
        best = learner.classify(yard.test, yard.labels).argmax(1)
        assert score == yard.define().mean_score(yard.test, [yard.labels[index] for index in best])


def test_a_watched_task_is_ranked_over_all_its_labels_and_free_text_is_not(
    t5, tasks, tmp_path, capsys
):
    for name, answers in (("free", [f"cat {n}" for n in range(12)]), ("closed", [*"abcd"] * 3)):
        rows = [
            json.dumps({"input": f"dog {n}", "output": answer}) for n, answer in enumerate(answers)
        ]
        (tasks / f"{name}.jsonl").write_text("\n".join(rows))
    more = ["--watch", "free,closed", "--max-test", 1, "--epochs", 1]
    run_cli(capsys, *train_flags(t5, tasks, tmp_path / "run", "seqlora", "pets", *more))
    history = Learner.load(tmp_path / "run").run.history
    assert [history.task(record).labels for record in history.manifest.watched] == [None, [*"abcd"]]
    assert load_task(tasks / "free.jsonl", need_train=False).public_labels is None
