"""--compile against the plain path.

The quick tests trace and differentiate, and leave out only the C++ compiler.
"""

from functools import partial

import pytest
import torch
from tiny import losses, make_task, trained
from torch.testing import assert_close

from minicl import Learner, MiniclWarning
from minicl.models import compiling
from minicl.training.privacy import make_trainer


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that were compiled."""
    found, real = [], torch.compile

    def backend(graph, inputs):
        found.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", partial(real, backend=backend, fullgraph=True))
    yield found
    compiling.compiled.cache_clear()
    torch.compiler.reset()


def gradient_of(learner, name):
    trainer = make_trainer(learner.network, learner.prepare(make_task(name), batch_size=5, lr=1e-2))
    trainer.take_step()  # B is no longer 0, so all weights have a gradient
    loss = trainer.compute_gradient(trainer.pairs)[0]
    return loss, trainer.optimizer.gradient


def assert_as_plain(model, **options):
    pair = [
        trained(model, "gainlora_olora", dropout=0, token_budget=90, compile=on, **options)
        for on in (False, True)
    ]
    (plain_loss, plain), (loss, compiled) = (gradient_of(learner, "yard") for learner in pair)
    assert loss == pytest.approx(plain_loss, abs=1e-3)
    assert (compiled - plain).norm() < 1e-2 * plain.norm()


@pytest.mark.parametrize(("family", "count"), [("t5", 4), ("llama", 3)])
def test_three_tasks_of_many_shapes_share_a_few_graphs(request, graphs, family, count):
    assert_as_plain(request.getfixturevalue(family), grad_checkpointing=family == "llama")
    assert len(graphs) == count  # one is the check for a compiler


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_with_the_real_compiler(model, checkpointing):
    assert_as_plain(model, grad_checkpointing=checkpointing)
    one, other = (
        losses(model, compile=True, dropout=0.2, grad_checkpointing=on)[1]
        for on in (False, checkpointing)
    )
    assert_close(one, other)
    torch.compiler.reset()


def test_without_a_compiler_training_goes_on(t5, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(compiling, "compiled", lambda part: fail)
    with pytest.warns(MiniclWarning, match="goes on without --compile. No working"):
        assert losses(t5, compile=True)[1] == losses(t5)[1]


@pytest.mark.parametrize("flag", ["compile", "cuda_graphs"])
def test_what_rules_it_out_is_named(t5, flag):
    with pytest.warns(MiniclWarning, match="does not work with --quantize"):
        Learner(t5, quantize="nf4", **{flag: True})
    with pytest.warns(MiniclWarning, match="does not work with this method"):
        Learner(t5, "migu", **{flag: True})
