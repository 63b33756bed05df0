"""What holds for every built-in method."""

import numpy as np
import pytest
import torch
from tiny import PAPER_METHODS, assert_same_state, make_task, prompts_and_answers, trained

from minicl import Learner
from minicl.core.methods import METHODS, SeqLoRA


def on_alternate_backbones(methods):
    """A method sees only the projections, so one backbone is enough for each."""
    cases = [(name, ("t5", "llama")[place % 2]) for place, name in enumerate(methods)]
    return pytest.mark.parametrize(("method", "family"), cases)


@on_alternate_backbones([name for name in METHODS if name not in ("joint", "nlora")])
def test_every_method_learns_and_reloads(tmp_path, method, family, request):
    model = request.getfixturevalue(family)
    gentler = {"ella": {"ella_lambda": 1}, "ewc": {"ewc_lambda": 100}}  # for random weights
    learner = trained(model, method, ["pets"], dropout=0, **gentler.get(method, {}))
    learner.save(tmp_path)
    resumed, prompts, answers = (
        Learner.load(tmp_path, device="cpu"),
        *prompts_and_answers("farm", 13, seed=0),
    )
    before = np.mean(Learner(model).nll(prompts, answers))
    for each in (learner, resumed):
        each.learn(make_task("farm"), epochs=5, lr=1e-2, batch_size=5)
    assert np.mean(learner.nll(prompts, answers, task="farm")) < 0.9 * before
    assert_same_state(learner.adapters.state_dict(), resumed.adapters.state_dict())
    assert learner.evaluate(make_task("pets")) == resumed.evaluate(make_task("pets"))
    branches = (
        0 if method == "finetune" else 1 if isinstance(learner.adapters.method, SeqLoRA) else 2
    )
    assert learner.gates(prompts, task="farm").shape == (13, branches)


@on_alternate_backbones([*PAPER_METHODS[1:], "routed_lora", "separate"])
def test_old_weights_stay_bit_identical(method, family, request):
    model = request.getfixturevalue(family)
    learner = trained(model, method)
    before = learner.adapters.state_dict()
    learner.learn(make_task("yard"), epochs=1, lr=1e-2, batch_size=5)
    after = learner.adapters.state_dict()
    for name, old in before.items():
        if name.startswith("lora.") or "task_gates" in name or name.endswith("basis"):
            assert torch.equal(after[name][tuple(map(slice, old.shape))], old), name
    assert_same_state(
        learner.network.backbone.state_dict(),
        Learner(model, device="cpu").network.backbone.state_dict(),
    )
