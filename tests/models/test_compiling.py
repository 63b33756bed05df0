"""--compile against the plain path.

The quick tests trace and differentiate, and leave out only the C++ compiler.
"""

import pytest
import torch
from tiny import losses, make_task, trained, trainer_of
from torch.testing import assert_close

from minicl import Learner, MiniclError, MiniclWarning
from minicl.core.models import compiling


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that were compiled."""
    found, real = [], torch.compile

    def backend(graph, inputs):
        found.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def without_inductor(part, options=None, **others):
        if options is None:  # the probe
            return real(part, **others)
        return real(part, backend=backend, fullgraph=True, **others)

    monkeypatch.setattr(torch, "compile", without_inductor)
    yield found
    compiling.compiled.cache_clear()
    torch.compiler.reset()


def gradient_of(learner, name):
    trainer = trainer_of(learner, learner.prepare(make_task(name), batch_size=5, lr=1e-2))
    trainer.take_step()  # B is no longer 0, so all weights have a gradient
    loss = trainer.compute_gradient(trainer.pairs)[0]
    return loss, trainer.optimizer.gradient


def assert_as_plain(model, **options):
    pair = [
        trained(model, "gainlora_olora", dropout=0, token_budget=90, compile=on, **options)
        for on in (False, True)
    ]
    (plain_loss, plain), (loss, compiled) = (gradient_of(learner, "yard") for learner in pair)
    assert pair[1].results()["fast_paths"] == [["compile"]] * 2
    assert loss == pytest.approx(plain_loss, abs=1e-3)
    assert (compiled - plain).norm() < 1e-2 * plain.norm()


@pytest.mark.parametrize(("family", "count"), [("t5", 3), ("llama", 2)])
def test_three_tasks_of_many_shapes_share_a_few_graphs(request, graphs, family, count):
    assert_as_plain(request.getfixturevalue(family), grad_checkpointing=family == "llama")
    assert len(graphs) == count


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


def no_compiler(part):
    raise RuntimeError("No working C++ compiler found")


def wrong_gradient(part):
    def run(block, routing, x, *arguments):
        return part(block, routing, 3 * x - 2 * x.detach(), *arguments)

    return run


def failing_later(part):
    def run(block, routing, x, *arguments):
        if len(set(routing.owner.tolist())) == 5:  # the checks have smaller batches
            raise RuntimeError("Cannot compile again")
        return part(block, routing, x, *arguments)

    return run


@pytest.mark.parametrize(
    ("compiled", "cause"),
    [(no_compiler, "No working"), (wrong_gradient, "other values"), (failing_later, "again")],
)
def test_training_goes_on_without_a_compiler_that_is_at_fault(
    t5, compiled, cause, monkeypatch, caplog
):
    monkeypatch.setattr(compiling, "compiled", compiled)
    assert losses(t5, compile=True)[1] == losses(t5)[1]
    (line,) = [record.message for record in caplog.records if record.name == "minicl"]
    assert cause in line


def test_a_compiler_that_is_switched_off_is_not_recorded(t5, caplog):
    with torch.compiler.set_stance("force_eager"):
        assert trained(t5, "olora", compile=True).results()["fast_paths"] == [[], []]
    (line,) = [record.message for record in caplog.records if record.name == "minicl"]
    assert "switched off" in line


def test_a_negative_keyword_is_explained(t5):
    with pytest.raises(MiniclError, match="For --no-compile, set compile to false"):
        Learner(t5, no_compile=True)


def test_what_rules_it_out_is_named(t5):
    with pytest.warns(MiniclWarning, match="--compile does not work with --quantize"):
        Learner(t5, quantize="nf4", compile=True)
    with pytest.warns(MiniclWarning, match="--compile does not work with this method"):
        Learner(t5, "migu", compile=True)
