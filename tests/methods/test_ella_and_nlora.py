"""The penalties of ELLA and N-LoRA against naive versions."""

import pytest
import torch
from naive import assert_gradient, second_task_gradient, task_loss
from tiny import (
    trained,
)

from minicl import (
    MiniclError,
)


def test_ella_and_nlora_against_naive_versions(llama):
    for method, targets in (("ella", None), ("nlora", ["q_proj", "o_proj"])):
        learner = trained(llama, method, ["pets", "yard"], dropout=0, targets=targets)
        trainer, loss, gradient = second_task_gradient(learner)
        penalty = 0
        for part in learner.adapters.lora:
            past = sum(16 * part.old_B[:, i : i + 2] @ part.old_A[i : i + 2] for i in (0, 2))
            ella = 3e4 * torch.linalg.matrix_norm(16 * part.B @ part.A * past) ** 2
            penalty += (
                ella
                if method == "ella"
                else 0.4 * torch.einsum("ri,is->rs", part.A, part.B).abs().sum()
            )
        assert penalty > 0.1
        assert_gradient(
            task_loss(learner.network, trainer.pairs) + penalty,
            list(trainer.weights.values()),
            loss,
            gradient,
        )
    with pytest.raises(MiniclError, match=r"square projections, and .*v_proj has 32 inputs and 16"):
        trained(llama, "nlora")


def test_ella_keeps_nothing_of_the_size_of_a_weight(llama, monkeypatch):
    learner, sizes = trained(llama, "ella"), []
    learner.adapters.grow()
    for branches in learner.adapters.lora:
        branches.B.detach().fill_(0.1)
    whole = learner.adapters.penalty()
    monkeypatch.setattr("minicl.core.methods.ella.WEIGHTS_AT_A_TIME", 100)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), print):
        assert learner.adapters.penalty().item() == pytest.approx(whole.item()) != 0
    assert max(sizes) == 2 * 32
