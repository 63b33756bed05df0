"""4-bit quantisation of the base model."""

import shutil

import pytest
import torch
from tiny import edit_weights, make_pairs, trained

from minicl import Learner, MiniclError
from minicl.core.models import nf4

EXAMPLES = [*make_pairs("pets", 4), ("the dog " * 40, "a quick brown fox"), ("a", "")]


def test_nf4_equals_bitsandbytes():
    functional = pytest.importorskip("bitsandbytes.functional")
    weight = torch.randn(48, 100, generator=torch.Generator().manual_seed(0))
    theirs, state = functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    packed, absmax = nf4.quantize(weight)
    assert packed.flatten().equal(theirs.flatten())
    assert absmax.flatten().equal(state.absmax)
    ours = nf4.expand_plainly(packed, absmax, weight.shape, torch.float32)
    assert ours.allclose(functional.dequantize_4bit(theirs, state), atol=1e-5)


def test_nf4_trains_as_the_rounded_model_does_and_keeps_no_whole_weight(model, tmp_path):
    learner = trained(model, "olora", quantize="nf4")
    rounded = shutil.copytree(model, tmp_path / "rounded")
    layers = {
        name: layer
        for name, layer in learner.network.backbone.named_modules()
        if hasattr(layer, "absmax")
    }

    def to_nf4(weights):
        for name in layers:
            weight = weights[f"{name}.weight"]
            weight.copy_(nf4.expand_plainly(*nf4.quantize(weight), weight.shape, weight.dtype))

    edit_weights(rounded, to_nf4)
    prompts, answers = zip(*EXAMPLES[:4])
    learner.save(tmp_path / "run")
    expected = trained(rounded, "olora").nll(prompts, answers)
    assert Learner.load(tmp_path / "run").nll(prompts, answers) == pytest.approx(expected, abs=1e-4)
    layer, saved = next(iter(layers.values())), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        layer.forward(torch.ones(1, 32, requires_grad=True), None)
    assert not saved
    assert layer.weight.dtype == torch.uint8
    for refused in (
        lambda: learner.merge(tmp_path / "m"),
        lambda: Learner(model, "finetune", quantize="nf4"),
    ):
        with pytest.raises(MiniclError, match="--quantize"):
            refused()
