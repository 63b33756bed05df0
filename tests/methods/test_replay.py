"""Replay against a naive version."""

from tiny import (
    assert_same_state,
    make_task,
    tokenizer_of,
    trained,
)

import minicl


def test_replay_against_a_naive_version(model):
    learner = trained(model, "replay", ["pets"], replay_share=0.25)
    pairs = tokenizer_of(learner).encode(make_task("pets").train, None)
    kept = [make_task("pets").train[pairs.index(pair)] for pair in learner.adapters.method.kept]
    assert len(kept) == 3
    assert len(trained(model, "replay", ["pets"]).adapters.method.kept) == 1
    naive = trained(model, "seqlora", ["pets"])
    learner.learn(make_task("farm"), epochs=2)
    naive.learn(minicl.Task("farm", make_task("farm").train + kept), epochs=2)
    assert_same_state(learner.adapters.lora.state_dict(), naive.adapters.lora.state_dict())
    assert len(learner.adapters.method.kept) == 6  # none of them twice, by way of the second task
