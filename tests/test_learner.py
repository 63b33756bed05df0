"""`Learner`: saving from a callback, threads, and task names."""

import copy
import threading

import pytest
import torch
from tiny import assert_same_state, make_pairs, make_task, trained

from minicl import Learner, MiniclError, Task


def test_a_callback_saves_between_tasks_only(t5, tmp_path):
    learner = Learner(t5, "olora")
    with pytest.raises(MiniclError, match="half learned"):
        learner.learn(make_task(), lambda event: learner.save(tmp_path))
    learner.learn(
        make_task(), lambda event: event["event"] == "task_end" and learner.save(tmp_path), epochs=1
    )
    with torch.inference_mode():
        loaded = Learner.load(tmp_path)
    twin = copy.deepcopy(loaded)
    loaded.learn(make_task("farm"), epochs=1)
    assert twin.nll(["a"], ["dog"]) == learner.nll(["a"], ["dog"]) != loaded.nll(["a"], ["dog"])


def test_learners_in_two_threads_learn_as_they_do_alone(t5):
    learners = [Learner(t5, "olora", seed=seed) for seed in (0, 1, 0, 1)]
    threads = [threading.Thread(target=each.learn, args=(make_task(),)) for each in learners[:2]]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    for threaded, alone in zip(learners, learners[2:]):
        alone.learn(make_task())
        assert_same_state(threaded.adapters.state_dict(), alone.adapters.state_dict())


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
