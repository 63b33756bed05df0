"""O-LoRA's orthogonality penalty."""

import pytest
from tiny import make_task, trained
from torch.testing import assert_close

from minicl import MiniclError


def test_the_penalty_of_olora_covers_every_old_branch(model):
    log = []
    learner = trained(
        model,
        "olora",
        ["pets", "farm", "yard"],
        {"callback": log.append},
        lambda1=[9, 1, 0.3],
        lambda2=0.1,
    )
    expected = 0
    for name in learner.adapters.lora.projections:
        As, B = (
            learner.adapters.state_dict()[f"lora.{name}.A"].split(2),
            learner.adapters.state_dict()[f"lora.{name}.B"],
        )
        expected += 0.3 * sum((old @ As[2].T).abs().sum() for old in As[:2]) + 0.1 * (
            As[2].norm() + B[:, 4:].norm()
        )
    assert_close(learner.adapters.penalty(), expected)
    assert all(line["penalty"] > 0 for line in log if line["event"] == "step")
    with pytest.raises(MiniclError, match="lambda1 has 3 values"):
        learner.learn(make_task())


def test_loss_and_penalty_are_logged_apart(t5):
    logs = {0.5: [], 50.0: []}
    for weight, log in logs.items():
        trained(t5, "olora", learn={"callback": log.append}, lambda1=weight)
    small, large = ([line for line in log if line["event"] == "step"] for log in logs.values())
    assert [line["penalty"] for line in small[:3]] == [0, 0, 0]
    assert large[3]["loss"] == small[3]["loss"]
    assert large[3]["penalty"] == pytest.approx(100 * small[3]["penalty"])
