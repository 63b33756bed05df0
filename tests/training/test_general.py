"""`--base-kl` and `drift`."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from chats import chat_model
from handle_methods import MagMax, ProgressivePrompts
from oracle import load_reference
from tiny import (
    assert_same_state,
    make_pairs,
    make_task,
    outcome,
    run_cli,
    train_flags,
    trained,
    trainer_of,
)

from minicl import Learner, MiniclError
from minicl.core.models import divergence
from minicl.core.training.handle import Model
from minicl.evaluation.compare import summarize_runs
from minicl.general.examples import General

pytestmark = pytest.mark.filterwarnings(
    "error::minicl.MiniclWarning",
    "ignore:--lora-rank.* no effect under the method finetune",
    "ignore:.*no better than always",
    "ignore:.*labels are taken from the test split",
)

PROMPTS = [prompt for prompt, _ in make_pairs("yard", 40)]
TRAINING = {"epochs": 3, "lr": 1e-2, "batch_size": 5}


def with_general(model, method, **options):
    learner = trained(model, method, [], **options)
    learner.keep_base(PROMPTS)
    return learner


def general_of(learner):
    return General.of(learner.run.history)


@pytest.fixture
def general_file(tmp_path):
    path = tmp_path / "general.txt"
    path.write_text("\n".join(PROMPTS))
    return path


def logits_of(reference, example):
    prompt, answer = (torch.tensor([ids]) for ids in example)
    if reference.config.is_encoder_decoder:
        return reference(input_ids=prompt, labels=answer).logits[0]
    return reference(torch.cat([prompt, answer], 1)).logits[0, prompt.shape[1] - 1 : -1]


@pytest.mark.parametrize(
    ("family", "method"),
    [("t5", "olora"), ("llama", "olora"), ("t5", "finetune"), ("llama", MagMax)],
)
@torch.no_grad()
def test_drift_is_the_divergence_of_the_merged_model_in_transformers(
    request, family, method, tmp_path
):
    model = request.getfixturevalue(family)
    learner = trained(model, method if isinstance(method, str) else method(), ["pets"])
    learner.keep_base(PROMPTS)  # after the base weights may have changed
    learner.learn(make_task("farm"), base_kl=0.1, **TRAINING)
    learner.merge(tmp_path)
    general = general_of(learner)
    base, merged = (
        torch.cat([logits_of(reference, x) for x in general.pairs(is_held_out=True)])
        for reference in map(load_reference, (model, tmp_path))
    )
    expected = F.kl_div(merged.log_softmax(1), base.softmax(1), reduction="batchmean")
    assert expected > 1e-3
    assert learner.drift() == pytest.approx(float(expected), abs=1e-5)


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("t5", "olora"),
        ("llama", "routed_lora"),
        ("t5", "separate"),
        ("llama", "gainlora_inflora"),
        ("llama", "lwf"),
        ("t5", "finetune"),
    ],
)
def test_the_term_limits_the_drift_under_each_kind_of_method(request, family, method):
    drifts = []
    for weight in (0, 30):
        learner = with_general(request.getfixturevalue(family), method, dropout=0.0)
        learner.learn(make_task(), base_kl=weight, **TRAINING | {"epochs": 5, "lr": 5e-3})
        drifts.append(learner.drift())
    if method == "routed_lora":  # whose router leaves the general prompts alone
        assert max(drifts) < 1e-6
    else:
        assert 0 < drifts[1] < 0.6 * drifts[0]


def test_the_step_has_the_gradient_of_the_stated_loss(llama, monkeypatch):
    learner = with_general(llama, "seqlora", token_budget=40)
    learner.learn(make_task(), base_kl=1, **TRAINING)
    gradients, examples, backward = [], [], Model.backward
    monkeypatch.setattr(Model, "backward", lambda *x: examples.extend(x[1]) or backward(*x))
    for weight in (None, 3.0):
        prepared = learner.prepare(make_task("farm"), base_kl=weight, batch_size=12)
        trainer = trainer_of(copy.deepcopy(learner), prepared)
        penalty = trainer.compute_gradient(prepared.train[:4])[1]
        gradients.append(trainer.optimizer.gradient.clone())
    general = general_of(learner)
    assert len(examples) == 3
    assert all(x not in general.pairs(True) for x in examples)
    with trainer.model.branches_off():
        base = trainer.model.logits(examples).softmax(1)
    loss = 3 * F.kl_div(trainer.model.logits(examples).log_softmax(1), base, reduction="batchmean")
    expected = torch.autograd.grad(loss, list(trainer.weights.values()))
    assert penalty == pytest.approx(loss.item(), rel=1e-4)
    expected = torch.cat([gradient.flatten() for gradient in expected])
    assert torch.allclose(gradients[1] - gradients[0], expected, atol=1e-5)


def test_a_weight_of_zero_changes_no_training(llama):
    measured = trained(llama, "olora", learn={"base_kl": 0})
    plain = trained(llama, "olora")
    assert_same_state(measured.adapters.state_dict(), plain.adapters.state_dict())
    assert measured.drift() > 0
    assert plain.drift() is None
    assert general_of(measured).pairs(True)
    assert not general_of(measured).pairs(False)


def test_a_chat_model_writes_turns_of_the_user_once_and_from_the_seed(tmp_path, monkeypatch):
    model, calls, generate = chat_model(tmp_path), [], Model.generate
    monkeypatch.setattr(Model, "generate", lambda *x, **y: calls.append(1) or generate(*x, **y))
    first = general_of(trained(model, "seqlora", learn={"base_kl": 1})).pairs(False)
    assert len(calls) == 2  # the prompts, and their answers
    for seed, is_same in ((0, True), (1, False)):
        other = trained(model, "olora", ["pets"], {"base_kl": 1}, seed=seed)
        assert (general_of(other).pairs(False) == first) == is_same
    assert len(first) > 100
    assert all(x.prompt[1] == 330 and 331 in x.prompt for x in first)


def test_the_logits_are_held_a_few_tokens_at_a_time(monkeypatch):
    torch.manual_seed(0)
    inputs = [torch.randn(size, 8).requires_grad_() for size in (23, 50, 23, 50)]
    sizes, product = [], divergence.product
    monkeypatch.setattr(divergence, "LOGITS_ON_A_CPU", 5 * 50)
    monkeypatch.setattr(divergence, "product", lambda x, y: sizes.append(len(x)) or product(x, y))
    log_q, log_p = ((x @ head.T).log_softmax(1) for x, head in (inputs[:2], inputs[2:]))
    losses = divergence.summed_kl(*inputs), F.kl_div(log_q, log_p.exp(), reduction="sum")
    assert max(sizes) == 5
    assert torch.allclose(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(2 * loss, inputs[:2]) for loss in losses))


def test_t5_is_told_what_to_give(t5, tasks, tmp_path, capsys):
    flags = train_flags(t5, tasks, tmp_path / "run", "olora", "pets", "--base-kl", 1)
    assert "--keep-base FILE" in run_cli(capsys, *flags, status=1)[1]
    assert not (tmp_path / "run").exists()
    with pytest.raises(MiniclError, match="at least 10 different"):
        Learner(t5, "olora").keep_base(["a"] * 50)


@pytest.mark.parametrize("more", [[], ["--precision", "fp16"], ["--quantize", "nf4"]])
def test_a_run_shows_its_drift_and_resumes_without_the_file(
    t5, tasks, tmp_path, capsys, general_file, more
):
    def flags(name, names):
        general = ["--base-kl", 2, "--keep-base", general_file, "--grad-checkpointing"]
        return train_flags(t5, tasks, tmp_path / name, "olora", names, *general, *more)

    out = "".join(run_cli(capsys, *flags("whole", "pets,farm")))
    whole = outcome(tmp_path / "whole")
    first, second = whole["results"]["drift"]
    assert f"Drift from the base model: {second:.3f} nats per token (was {first:.3f})" in out
    assert f"{second:.3f}" in (tmp_path / "whole/report.html").read_text().partition("Drift")[2]

    run_cli(capsys, *flags("parts", "pets"))
    general_file.unlink()
    run_cli(capsys, "train", "--out", tmp_path / "parts", "--add", tasks / "farm")
    assert outcome(tmp_path / "parts")["weights"] == whole["weights"]
    assert Learner.load(tmp_path / "parts").drift() == pytest.approx(second)
    assert Learner.load(tmp_path / "parts", after=1).drift() == pytest.approx(first)
    run_cli(capsys, "train", "--out", tmp_path / "parts", "--undo")
    assert outcome(tmp_path / "parts")["results"]["drift"] == [first]


def test_an_interrupted_task_resumes_bit_for_bit(llama, tmp_path):
    whole = trained(llama, "gainlora_inflora", ["pets"])

    def save(event):
        if event.get("step") == 2:
            whole.checkpoint(tmp_path)

    whole.learn(make_task("farm"), save, base_kl=1, **TRAINING)
    resumed = Learner.load(tmp_path, resume=True)
    resumed.learn(make_task("farm"), base_kl=1, **TRAINING)
    assert_same_state(resumed.adapters.state_dict(), whole.adapters.state_dict())


def test_private_training_takes_the_term(llama):
    log = []
    trained(llama, "seqlora", ["pets"], {"base_kl": 1, "dp_epsilon": 8, "callback": log.append})
    assert log[-2]["loss"] is None
    assert log[-2]["penalty"] > 0


def test_general_prompts_can_be_forgotten(llama, tasks, tmp_path, capsys, general_file):
    run = tmp_path / "run"
    flags = train_flags(llama, tasks, run, "olora", "pets", "--keep-base", general_file)
    assert "only measures the drift" in run_cli(capsys, *flags)[1]
    before = general_of(Learner.load(run))
    Path(tmp_path, "rows.txt").write_text("\n".join(sorted(set(PROMPTS))[::2]))
    out, _ = run_cli(
        capsys, "train", "--out", run, "--forget-rows", tmp_path / "rows.txt", "--json"
    )
    learner = Learner.load(run)
    left = {example.prompt.prompt for example in general_of(learner).examples}
    assert left
    assert left.isdisjoint(sorted(set(PROMPTS))[::2])
    assert json.loads(out)["removed"]["stored examples"] == len(before.examples) - len(left)
    assert len(list(run.glob("state/general-*"))) == 1
    learner.learn(make_task("farm"), base_kl=1, **TRAINING)


def test_a_router_stores_its_prompts_only_for_the_term(t5, tmp_path):
    learner = with_general(t5, "routed_lora")
    learner.learn(make_task(), **TRAINING)
    assert not general_of(learner).examples
    learner.learn(make_task("farm"), base_kl=1, **TRAINING)
    assert {example.prompt.prompt for example in general_of(learner).examples} == {*PROMPTS}


def test_given_prompts_are_held_out_compared_and_missed(
    llama, tasks, tmp_path, capsys, general_file
):
    own, given = tmp_path / "own", tmp_path / "given"
    for run in (own, given):
        more = ["--base-kl", 1, "--rehearse", "all", "--epochs", 1]
        run_cli(capsys, *train_flags(llama, tasks, run, "olora", "pets", *more))
    run_cli(capsys, "train", "--out", given, "--keep-base", general_file)
    held_out = [x for x in general_of(Learner.load(given)).examples if x.is_held_out]
    assert {example.is_given for example in held_out} == {False, True}
    assert len(summarize_runs([own, given])) == 2
    rebuild = ["train", "--out", tmp_path / "new", "--rebuild", given, "--dry-run"]
    assert "not carried over" in run_cli(capsys, *rebuild)[1]


def test_a_rejected_or_undone_stage_leaves_no_general_examples(
    llama, tasks, tmp_path, capsys, general_file
):
    run, more = tmp_path / "run", ["--keep-base", general_file, "--epochs", 15, "--lr", 0.02]
    run_cli(capsys, *train_flags(llama, tasks, run, "seqlora", "pets", *more))
    before = outcome(run)
    add = ["train", "--out", run, "--add", tasks / "farm"]
    run_cli(capsys, *add, "--base-kl", 0.01, "--max-drop", 0, status=3)
    assert outcome(run) == before
    general_file.write_text("\n".join(f"{prompt} a dog" for prompt in PROMPTS))
    run_cli(capsys, *add, "--epochs", 1, "--keep-base", general_file)
    run_cli(capsys, "train", "--out", run, "--undo")
    assert outcome(run) == before


def test_a_term_holds_for_later_stages_until_it_is_turned_off(llama, tasks, tmp_path, capsys):
    run_cli(capsys, *train_flags(llama, tasks, tmp_path / "run", "seqlora", "pets"))
    add = ["train", "--out", tmp_path / "run", "--add"]
    run_cli(capsys, *add, tasks / "farm", "--base-kl", 2)
    run_cli(capsys, *add, tasks / "yard")
    learner = Learner.load(tmp_path / "run")
    for options in ({}, {"base_kl": 0}, {}):
        learner.learn(make_task(), into="pets", epochs=1, **options)
    assert [x.training.base_kl for x in learner.run.manifest.stages] == [None, 2, 2, 2, 0, 0]


def test_more_data_is_measured_with_the_tasks_newest_prompt(llama):
    learner = with_general(llama, ProgressivePrompts())
    learner.learn(make_task(), **TRAINING)
    first = learner.drift()
    learner.learn(make_task(train=20), into="pets", **TRAINING)
    assert learner.drift() != pytest.approx(first)
