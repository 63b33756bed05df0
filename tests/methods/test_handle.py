"""`lora.model`, and the hooks that replace the loss, add positions and group parameters."""

import inspect
import json
from itertools import cycle

import handle_methods
import pytest
import torch
import torch.nn.functional as F
from handle_methods import AGEM, GenerativeReplay, MagMax, ProgressivePrompts, SelfDistillation
from oracle import assert_agrees, load_reference
from processes import torchrun
from safetensors.torch import load_file
from tiny import (
    ROOT,
    assert_same_state,
    encode,
    losses,
    make_pairs,
    make_task,
    outcome,
    prompts_and_answers,
    run_cli,
    train_flags,
    trained,
)

from minicl import Adapters, Learner, MiniclError, Pair, SeqLoRA, Task

METHODS = [SelfDistillation, GenerativeReplay, AGEM, ProgressivePrompts, MagMax]
TRAINING = {"epochs": 1, "lr": 1e-2, "batch_size": 5}


def with_hook(name, hook):
    return type("Hooked", (SeqLoRA,), {name: lambda self, *arguments: hook(*arguments)})()


@pytest.mark.parametrize(("cls", "family"), list(zip(METHODS, cycle(["llama", "t5"]))))
def test_each_method_is_short_and_resumes_bit_for_bit(cls, family, request, tmp_path):
    model = request.getfixturevalue(family)
    assert len(inspect.getsource(cls).splitlines()) < 60
    assert "from minicl." not in inspect.getsource(handle_methods)
    whole = trained(model, cls(), ["pets"], grad_checkpointing=True)

    def save(event):
        if event.get("step") == 2:
            whole.checkpoint(tmp_path)

    whole.learn(make_task("farm"), save, **TRAINING)
    resumed = Learner.load(tmp_path, method=cls(), resume=True, grad_checkpointing=True)
    resumed.learn(make_task("farm"), **TRAINING)
    assert_same_state(resumed.adapters.state_dict(), whole.adapters.state_dict())

    resumed.save(tmp_path)
    loaded, examples = Learner.load(tmp_path, method=cls()), prompts_and_answers("farm")
    expected = whole.nll(*examples, task="farm")
    assert loaded.nll(*examples, task="farm") == expected
    assert trained(model, cls()).nll(*examples, task="farm") == pytest.approx(expected, abs=1e-4)
    if cls is not AGEM:  # which acts only on tasks that conflict
        assert trained(model, "seqlora").nll(*examples) != pytest.approx(expected, abs=1e-4)


def test_a_gem_protects_a_task_from_its_opposite(t5):
    prompts = prompts_and_answers("pets", 10)[0]

    def loss_on_first(method):
        learner = Learner(t5, method, dropout=0.0, max_target_length=4)
        for answer in ("cat", "fox"):
            learner.learn(Task(answer, [(x, answer) for x in prompts]), **TRAINING | {"epochs": 10})
        return sum(learner.nll(prompts, ["cat"] * 10))

    assert loss_on_first(AGEM()) < 0.9 * loss_on_first("seqlora")


@pytest.mark.slow
def test_the_methods_train_alike_on_two_processes(llama, tasks, tmp_path, capsys):
    def flags(cls, place, *more):
        method, out = f"handle_methods:{cls.__name__}", tmp_path / f"{cls.__name__}{place}{more}"
        return train_flags(llama, tasks, out, method, "pets,farm", "--epochs", 1, *more)

    cases = [(cls, []) for cls in METHODS]
    cases += [(AGEM, ["--base-kl", "1"]), (AGEM, ["--base-kl", "1", "--shard"])]
    (tmp_path / "all.json").write_text(json.dumps([flags(x, "two", *more) for x, more in cases]))
    torchrun(1, 2, ROOT / "tests/worker.py", tmp_path / "all.json")
    for cls, more in cases:
        run_cli(capsys, *flags(cls, "one", *more))
        names = [tmp_path / f"{cls.__name__}{place}{tuple(more)}" for place in ("one", "two")]
        one, two = map(outcome, names)
        for key in ("loss", "penalty"):
            expected = [line[key] for line in one["log"]]
            assert [line[key] for line in two["log"]] == pytest.approx(expected, abs=2e-4), names
        assert_same_state(*(load_file(f"{names[1]}.rank{rank}") for rank in (0, 1)))


def test_the_handle_agrees_with_transformers_and_autograd(model):
    reference, seen = load_reference(model), {}

    def look(lora, data):
        handle = lora.model
        examples = seen["examples"] = handle.encode(*prompts_and_answers("yard"))
        with handle.branches_off():
            seen["base logits"] = handle.logits(examples)
        with handle.using({branches.B: 0 * branches.B for branches in lora}):
            assert torch.allclose(handle.logits(examples), seen["base logits"], atol=1e-5)

        labels = torch.tensor([token for example in examples for token in example.answer])
        with torch.enable_grad():
            logits = handle.logits(examples)
            loss, weights = F.cross_entropy(logits, labels), list(lora.parameters())
            weights = [weight for weight in weights if weight.requires_grad]
            expected = torch.autograd.grad(loss, weights)
        assert not torch.allclose(logits, seen["base logits"], atol=1e-2)
        assert torch.allclose(handle.mean_loss(examples), loss)
        assert handle.mean_loss(examples + handle.generate(examples)) > 0
        found = handle.gradients(examples)
        for weight, gradient in zip(weights, expected):
            assert torch.allclose(found[weight], gradient, atol=1e-5)
            assert weight.grad is None
        seen["losses"] = handle.losses(examples).tolist()
        seen["answers"] = [handle.decode(x.answer) for x in handle.generate(examples)]

    learner = trained(model, with_hook("end_task", look), ["pets"], token_budget=40)
    prompts, answers = prompts_and_answers("yard")
    assert seen["losses"] == pytest.approx(learner.nll(prompts, answers), abs=1e-5)
    assert seen["answers"] == learner.generate(prompts)
    prompt, answer = (torch.tensor([[*ids]]) for ids in seen["examples"][0])
    if reference.config.is_encoder_decoder:
        expected = reference(input_ids=prompt, labels=answer).logits[0]
    else:
        expected = reference(torch.cat([prompt, answer], 1)).logits[0, len(prompt[0]) - 1 : -1]
    assert torch.allclose(seen["base logits"][: len(expected)], expected, atol=1e-4)
    with pytest.raises(MiniclError, match="only while a Learner trains"):
        _ = learner.adapters.lora.model


def test_backward_adds_to_the_gradient_as_a_penalty_does(model):
    examples = [Pair([5, 6, 7], [8, 9]), Pair([9, 8], [7, 6])]

    def by_backward(lora, observed):
        lora.model.backward(examples)

    def by_penalty(lora):
        return lora.model.losses(examples).mean()

    found, expected = (
        losses(model, with_hook(*hook), dropout=0.0)[1]
        for hook in (("before_step", by_backward), ("penalty", by_penalty))
    )
    assert found == pytest.approx(expected, abs=1e-4)
    assert found != pytest.approx(losses(model, "seqlora", dropout=0.0)[1], abs=1e-3)


def test_a_replaced_loss_is_the_only_one(model):
    plain = losses(model, "seqlora")[1]
    same = with_hook("replace_loss", lambda lora, batch: batch.token_losses.sum())
    half = with_hook("replace_loss", lambda lora, batch: batch.token_losses.sum() / 2)
    assert losses(model, same)[1] == plain
    assert losses(model, half)[1][0] == pytest.approx(plain[0] / 2)


def test_learned_positions_act_as_embeddings_before_the_prompt(model):
    learner, reference = trained(model, ProgressivePrompts()), load_reference(model)
    prompts, answers = prompts_and_answers("yard", 4)
    first, second = (prompt.detach() for prompt in learner.adapters.method.prompts)
    for task, rows in (("pets", first), ("farm", torch.cat([second, first]))):
        expected, texts = [], []
        for prompt, answer in encode(learner, prompts, answers):
            embed, is_t5 = reference.get_input_embeddings(), reference.config.is_encoder_decoder
            start = torch.cat([rows, embed(torch.tensor([*prompt]))])
            whole = start if is_t5 else torch.cat([start, embed(torch.tensor([*answer]))])
            labels = torch.tensor([[-100] * (0 if is_t5 else len(start)) + [*answer]])
            expected.append(reference(inputs_embeds=whole[None], labels=labels).loss.item())
            ids = reference.generate(inputs_embeds=start[None], max_new_tokens=5, do_sample=False)
            texts.append(learner.network.tokenizer.decode(ids[0, int(is_t5) :].tolist()))
        assert learner.nll(prompts, answers, task=task) == pytest.approx(expected, abs=1e-4)
        assert learner.generate(prompts, task=task, max_new_tokens=5) == texts

        choices = sorted(set(answers))
        sizes = torch.tensor([len(x.answer) for x in encode(learner, prompts[:2], choices)])
        totals = -torch.tensor(learner.nll([prompts[0]] * 2, choices, task=task)) * sizes
        found = learner.classify(prompts[:1], choices, task)[0]
        assert torch.allclose(found.log(), totals.log_softmax(0), atol=1e-3)


def test_an_earlier_task_keeps_its_prompt_and_its_scores(llama, tasks, tmp_path, capsys):
    flags = train_flags(llama, tasks, tmp_path, "handle_methods:ProgressivePrompts")
    run_cli(capsys, *flags, "--out", tmp_path / "run", "--base-kl", 1)
    found = outcome(tmp_path / "run")["results"]
    assert found["ft"] == 0
    assert all(drift > 0 for drift in found["drift"])
    with pytest.raises(MiniclError, match="modules of its own"):
        Learner.load(tmp_path / "run", method=ProgressivePrompts()).merge(tmp_path / "out", "pets")


def test_a_model_with_changed_base_weights_is_merged_whole(model, tmp_path):
    learner = trained(model, MagMax())
    learner.merge(tmp_path / "merged")
    assert_agrees(learner, load_reference(tmp_path / "merged"), make_pairs("yard", 3))
    with pytest.raises(MiniclError, match="--merge"):
        learner.export_peft(tmp_path / "peft")


@pytest.mark.parametrize(
    ("hook", "function", "message"),
    [
        ("replace_loss", lambda lora, batch: batch.token_losses, "must return a sum"),
        ("batch_loss", lambda lora, batch: lora.model.backward(batch.examples), "Only before_st"),
        ("begin_task", lambda lora, data: lora.model.backward(data.examples()), "Only before_st"),
        ("begin_task", lambda lora, data: lora.model.logits([]), "at least one Pair"),
        ("begin_task", lambda lora, data: lora.model.losses(["a"]), "at least one Pair"),
        ("begin_task", lambda lora, data: lora.model.generate(["a"]), "Pair"),
        (
            "begin_task",
            lambda lora, data: lora.model.using({torch.ones(1): 0}).__enter__(),
            "copies",
        ),
        ("prompt_embeddings", lambda task: torch.zeros(3, 5), r"\[positions, 32\]"),
        ("parameter_groups", lambda lora: [{"params": [], "momentum": 1}], "momentum"),
        ("parameter_groups", lambda lora: [{"params": [], "lr": -1}], "0 or more"),
        ("parameter_groups", lambda lora: [{"params": lora.parameters()} for _ in "ab"], "one gr"),
    ],
)
def test_a_misused_hook_gets_a_clear_error(llama, hook, function, message):
    with pytest.raises(MiniclError, match=message):
        trained(llama, with_hook(hook, function))


def test_a_users_own_loop_refuses_hooks_that_it_would_ignore():
    for hook in ("replace_loss", "prompt_embeddings", "parameter_groups"):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4))
        with pytest.raises(MiniclError, match=hook):
            Adapters(model, with_hook(hook, print), targets="0").begin_task()
