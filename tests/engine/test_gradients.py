"""Packed tokens and stacked branches against a padded `transformers` model and a plain loop."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from oracle import load_reference
from tiny import encode, make_model, make_pairs, trained
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from minicl.core.models.layers import in_mode


def padded(rows, value=0):
    return pad_sequence(
        [torch.tensor([*row]) for row in rows], batch_first=True, padding_value=value
    )


def naive_loss(reference, state, pairs, rank, scale):
    prompts = padded([pair.prompt for pair in pairs], -1)
    real = (prompts >= 0)[..., None]
    p0 = (reference.get_input_embeddings()(prompts.clamp(min=0)) * real).sum(1) / real.sum(1)
    gates = []
    for task in range(int(state["task_count"])):
        G1, G2, key = (
            state.get(f"method.task_gates.{task}.{name}") for name in ("G1", "G2", "key")
        )
        cosine = (
            None
            if key is None
            else F.cosine_similarity(F.silu(F.silu(p0 @ G1.T) @ G2.T), key[None])
        )
        gates.append(
            torch.ones(len(p0)) if cosine is None else (2 * torch.sigmoid(4 * cosine) - 1).abs()
        )

    def add_branches(name, module, inputs, output):
        As, Bs = state[f"lora.{name}.A"].split(rank), state[f"lora.{name}.B"].split(rank, 1)
        for gate, A, B in zip(gates, As, Bs):
            output = output + scale * gate[:, None, None] * (inputs[0] @ A.T @ B.T)
        return output

    for name, module in reference.named_modules():
        if f"lora.{name}.A" in state:
            module.register_forward_hook(partial(add_branches, name))
    if reference.config.is_encoder_decoder:
        ids, labels = prompts, padded([pair.answer for pair in pairs], -100)
    else:
        ids = padded([pair.prompt + pair.answer for pair in pairs], -1)
        labels = padded([[-100] * len(pair.prompt) + [*pair.answer] for pair in pairs], -100)
    return reference(input_ids=ids.clamp(min=0), attention_mask=ids >= 0, labels=labels).loss


def gradients(learner, pairs):
    weights = learner.adapters.trainable()
    loss = learner.network.token_losses(pairs, None).mean()
    return loss, dict(zip(weights, torch.autograd.grad(loss, list(weights.values()))))


@pytest.mark.parametrize("method", ["inclora", "gainlora_olora", "gainlora_inflora"])
def test_gradients_match_a_naive_version(model, method):
    check_against_naive(model, method, rank=2)


def test_gradients_match_at_sizes_that_use_onednn(tmp_path, monkeypatch):
    monkeypatch.setattr("minicl.core.models.matmul.IS_INTEL", False)
    monkeypatch.setattr("minicl.core.models.matmul.HAS_AVX512", True)
    check_against_naive(
        make_model(tmp_path, "t5", d_model=256, d_kv=32, num_layers=1), "gainlora_olora", rank=44
    )


def check_against_naive(model, method, rank):
    learner = trained(
        model, method, ["pets", "farm", "yard"], learn={"lr": 3e-3}, lora_rank=rank, memory_eps=0.9
    )
    pairs = encode(learner, *zip(*make_pairs("yard", 6, seed=3)))
    loss, ours = gradients(learner, pairs)
    state = {
        name: x.requires_grad_(x.is_floating_point())
        for name, x in learner.adapters.state_dict().items()
    }
    expected = naive_loss(
        load_reference(model).requires_grad_(False), state, pairs, rank, 32 / rank
    )
    expected.backward()
    assert_close(loss, expected, atol=1e-5, rtol=1e-5)
    assert any("task_gates" in name for name in ours) == method.startswith("gainlora")
    for name, gradient in ours.items():
        whole = state[name].grad
        newest = (
            whole[-rank:]
            if name.endswith(".A")
            else whole[:, -rank:]
            if name.endswith(".B")
            else whole
        )
        assert gradient.any()
        assert (gradient - newest).norm() <= 1e-4 * newest.norm(), name


def test_checkpointing_changes_no_gradient_with_dropout_and_gates(model):
    learner, found = trained(model, "gainlora_olora", dropout=0.2), []
    batches = [encode(learner, *zip(*make_pairs(name, 4))) for name in ("pets", "farm")]
    for learner.network.backbone.checkpointing in (False, True):
        torch.manual_seed(0)
        with in_mode(
            True, learner.network.backbone
        ):  # two forward passes, with other gates, before one backward
            loss = sum(learner.network.token_losses(batch, None).mean() for batch in batches)
            found.append(torch.autograd.grad(loss, list(learner.adapters.trainable().values())))
    assert all(gradient.any() for gradient in found[1])
    assert_close(*found, atol=0, rtol=0)


def test_a_shared_prefix_is_computed_once(llama):
    learner, tokens = trained(llama, "olora"), []
    pairs = encode(
        learner,
        *zip(*[("the lazy dog " * 9 + prompt, answer) for prompt, answer in make_pairs("pets", 5)]),
    )
    learner.network.backbone.model.layers[0].register_forward_hook(
        lambda _, inputs, y: tokens.append(len(y))
    )
    assert_close(
        learner.network.token_losses(pairs, None),
        learner.network.token_losses(pairs, None, all_tokens=True),
    )
    assert tokens[0] < tokens[1] / 2


def test_filler_tokens_and_factors_made_once_change_nothing(model):
    learner = trained(model, "gainlora_olora")
    pairs, weights = (
        encode(learner, *zip(*make_pairs("farm", 5))),
        list(learner.adapters.trainable().values()),
    )
    plain = learner.network.token_losses(pairs, None, all_tokens=True)
    with learner.adapters.lora.unchanging():
        filled = learner.network.token_losses(pairs, None)
    assert_close(filled, plain)
    assert_close(
        *(torch.autograd.grad(each.mean(), weights) for each in (filled, plain)),
        atol=1e-4,
        rtol=1e-3,
    )
