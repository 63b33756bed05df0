"""Methods that use the batch, the layers and the gradients: ours against naive versions, and a researcher's own."""

import collections
import copy
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from own_methods import Anchor, Mixture, Noisy
from tiny import (
    ROOT,
    assert_same_state,
    make_pairs,
    make_task,
    outcome,
    run_cli,
    train_flags,
    trained,
)
from torch import nn

import minicl
from minicl import (
    Adapters,
    GainLoRA,
    InfLoRA,
    Learner,
    Method,
    MiniclError,
    MiniclWarning,
    OLoRA,
    RoutedLoRA,
    SeqLoRA,
)
from minicl.adapters.subspace import Memory
from minicl.training.privacy import make_trainer

OWN = Path(__file__).parent / "own_methods.py"


def logits_of(network, pair):
    return network.states([pair], None, all_tokens=True) @ network.backbone.head.T


def second_task_gradient(learner, edit=True):
    """A trainer on a second task, some way from where the first ended, with its gradient on that whole task."""
    trainer = make_trainer(learner.network, learner.prepare(make_task("farm")))
    for weight in trainer.weights.values() if edit else ():
        weight.detach().add_(
            0.04 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
        )
    loss, penalty, _ = trainer.compute_gradient(trainer.prepared.train)
    return trainer, loss + penalty, trainer.optimizer.gradient.clone()


def task_loss(network, pairs):
    losses = [
        F.cross_entropy(logits_of(network, x), torch.tensor(x.answer).long(), reduction="sum")
        for x in pairs
    ]
    return sum(losses) / sum(len(pair.answer) for pair in pairs)


def assert_gradient(loss, weights, found_loss, found):
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights)])
    assert found_loss == pytest.approx(loss.item(), rel=1e-4)
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("checkpointing", [False, True])
def test_ewc_against_a_naive_version(model, checkpointing):
    learner = trained(
        model,
        "ewc",
        [],
        dropout=0,
        ewc_lambda=30,
        token_budget=60,
        grad_checkpointing=checkpointing,
    )
    network, fisher = learner.network, collections.Counter()
    for name in ("pets", "yard"):
        learner.learn(make_task(name), epochs=1, lr=1e-2)
        weights = list(learner.adapters.lora.parameters())
        for pair in (pairs := network.example_tokenizer.encode(make_task(name).train, None)):
            for index, gradient in enumerate(
                torch.autograd.grad(task_loss(network, [pair]), weights)
            ):
                fisher[index] += gradient.square() / len(pairs)
    anchors = [weight.detach().clone() for weight in weights]
    trainer, loss, gradient = second_task_gradient(learner)
    penalty = 15 * sum(
        (fisher[i] * (weights[i] - anchors[i]) ** 2).sum() for i in range(len(weights))
    )
    assert penalty > 0.01
    assert_gradient(task_loss(network, trainer.pairs) + penalty, weights, loss, gradient)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lwf_against_a_naive_version(model, checkpointing):
    learner = trained(
        model,
        "lwf",
        ["pets"],
        dropout=0,
        lwf_weight=3,
        token_budget=60,
        grad_checkpointing=checkpointing,
    )
    teacher = copy.deepcopy(learner).network
    trainer, loss, gradient = second_task_gradient(learner)
    p = torch.cat([logits_of(teacher, pair).detach() for pair in trainer.pairs]).div(2).softmax(-1)
    q = torch.cat([logits_of(learner.network, pair) for pair in trainer.pairs]).div(2).softmax(-1)
    distance = (p * (p / q).log()).sum(-1).mean()
    assert distance > 1e-3
    expected = task_loss(learner.network, trainer.pairs) + 3 * distance
    assert_gradient(expected, list(trainer.weights.values()), loss, gradient)


def test_the_teacher_has_no_dropout(t5):
    seen = []

    class Looking(SeqLoRA):
        def batch_loss(self, lora, batch):
            seen.append([batch.logits_with({}), batch.logits_with({}), batch.logits])

    trained(t5, Looking(), ["pets"], dropout=0.5)
    assert all(one.equal(two) and not one.equal(student) for one, two, student in seen) and seen


def test_replay_against_a_naive_version(model):
    learner = trained(model, "replay", ["pets"], replay_share=0.25)
    pairs = learner.network.example_tokenizer.encode(make_task("pets").train, None)
    kept = [make_task("pets").train[pairs.index(pair)] for pair in learner.adapters.method.kept]
    assert len(kept) == 3 and len(trained(model, "replay", ["pets"]).adapters.method.kept) == 1
    naive = trained(model, "seqlora", ["pets"])
    learner.learn(make_task("farm"), epochs=2)
    naive.learn(minicl.Task("farm", make_task("farm").train + kept), epochs=2)
    assert_same_state(learner.adapters.lora.state_dict(), naive.adapters.lora.state_dict())
    assert len(learner.adapters.method.kept) == 6  # none of them twice, by way of the second task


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


def test_migu_against_a_naive_version(model):
    learner = trained(model, "migu", ["pets"], dropout=0, token_budget=60, lora_rank=4)
    plain = trained(
        model, "seqlora", ["pets"], dropout=0, token_budget=60, lora_rank=4
    ).adapters.state_dict()
    assert all(
        x.allclose(plain[name], atol=1e-4) for name, x in learner.adapters.state_dict().items()
    )
    trainer, _, _ = second_task_gradient(learner)
    lora, seen = learner.adapters.lora, collections.defaultdict(list)
    whole = {weight: weight.grad.clone() for weight in lora.parameters()}
    learner.adapters.before_step()
    for layer in lora.projections.values():
        layer.register_forward_hook(lambda layer, inputs, y: seen[layer].append((inputs[0], y)))
    task_loss(learner.network, trainer.pairs)
    for layer, part in zip(lora.projections.values(), lora):
        x, y = map(torch.cat, zip(*seen[layer]))
        for weight, outputs in ((part.A, x @ part.A.T), (part.B, y)):
            sizes = outputs.abs().sum(0)
            kept = sizes >= sizes.quantile(0.7)
            assert (
                weight.grad[kept].equal(whole[weight][kept])
                and not weight.grad[~kept].any()
                and not kept.all()
            )


@pytest.mark.parametrize("method", ["replay", "ewc", "lwf", "migu"])
def test_methods_that_keep_data_are_not_private(t5, method):
    with pytest.raises(MiniclError, match="outside the privacy accounting"):
        Learner(t5, method).learn(make_task(), dp_epsilon=8)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_step_observes_each_real_token_once(model, checkpointing):
    counts = []

    class Counting(SeqLoRA):
        def observe_layer(self, name, x, y):
            return torch.tensor(float(len(x)))

        def before_step(self, lora, observed):
            counts.append({int(count) for count in observed.values()})

    learner = trained(
        model,
        Counting(),
        ["pets"],
        {"batch_size": 13},
        token_budget=60,
        grad_checkpointing=checkpointing,
    )
    pairs = learner.network.example_tokenizer.encode(make_task().train, None)
    prompts, answers = (sum(len(pair[side]) for pair in pairs) for side in (0, 1))
    assert counts == [
        {prompts, answers}
        if learner.network.backbone.is_encoder_decoder
        else {prompts + answers - 13}
    ]


def test_gradients_of_a_methods_own_weights(t5):
    class Asking(Mixture):
        def end_task(self, lora, data):
            found.update(data.gradients(lambda gradient: gradient))

    found = {}
    learner = trained(t5, Asking(), ["pets"])
    pairs = learner.network.example_tokenizer.encode(make_task().train, None)
    loss = sum(task_loss(learner.network, [pair]) for pair in pairs) / len(pairs)
    assert_gradient(
        loss, list(found), loss.item(), torch.cat([x.flatten() for x in found.values()])
    )


def test_every_hook_is_seeded(t5):
    states = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        states.append(trained(t5, Noisy()).adapters.state_dict())
        assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(seed))
    assert_same_state(*states)


def test_learners_in_two_threads_learn_as_they_do_alone(t5):
    learners = [Learner(t5, "olora", seed=seed) for seed in (0, 1, 0, 1)]
    threads = [threading.Thread(target=each.learn, args=(make_task(),)) for each in learners[:2]]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    for threaded, alone in zip(learners, learners[2:]):
        alone.learn(make_task())
        assert_same_state(threaded.adapters.state_dict(), alone.adapters.state_dict())


def test_a_gate_is_in_test_mode_at_test_time(t5):
    class Dropping(Method):
        def grow(self, lora, feature_width):
            lora.add_branch()
            self.drop = nn.Dropout(0.5)

        def gates(self, features, task):
            modes.append(self.drop.training)
            return 1 + self.drop(features)[:, :1]

    modes = []
    learner = trained(t5, Dropping(), ["pets"])
    assert True in modes
    modes.clear()
    learner.nll(["a dog"], ["a"])
    assert modes and True not in modes


def test_state_made_at_any_time_is_saved(t5, tmp_path):
    class Keeping(SeqLoRA):
        def __init__(self):
            super().__init__()
            self.seen, self.same = [], collections.deque([1])

        def end_task(self, lora, data):
            self.register_buffer(f"mean{lora.task_count}", data.features().mean(0))
            self.seen.append({3: (data.features()[0], "text", None)})

    learner = trained(t5, Keeping())
    learner.save(tmp_path)
    saved, loaded = (
        learner.adapters.method,
        Learner.load(tmp_path, method=Keeping()).adapters.method,
    )
    assert loaded.mean2.equal(saved.mean2) and loaded.seen[1][3][0].equal(saved.seen[1][3][0])
    assert loaded.seen[1][3][1:] == ("text", None)
    assert not hasattr(
        Learner.load(tmp_path, method=Keeping(), after="pets").adapters.method, "mean2"
    )
    saved.same.append(2)
    with pytest.warns(MiniclWarning, match="same holds a deque, which cannot be saved"):
        learner.save(tmp_path)


def test_options_beside_a_method_object_are_refused_or_true(t5, llama):
    with pytest.raises(MiniclError, match="lambda1=50 contradicts"):
        Learner(t5, OLoRA(), lambda1=50)
    assert Learner(t5, GainLoRA(OLoRA(7))).settings.lambda1 == 7
    widths = [
        len(trained(llama, method, ["pets"], **options).adapters.method.task_gates[0].G1)
        for method, options in [
            ("gainlora_olora", {}),
            (GainLoRA(OLoRA()), {}),
            (GainLoRA(OLoRA()), {"gate_hidden": 9}),
        ]
    ]
    assert widths == [50, 50, 9]


@pytest.mark.parametrize("inner", [SeqLoRA, RoutedLoRA])
def test_gainlora_refuses_what_it_cannot_wrap(inner):
    with pytest.raises(MiniclError, match=f"cannot wrap {inner.__name__}"):
        GainLoRA(inner())


def small_adapters(method, **options):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
    return Adapters(model, method, targets=["0", "2"], feature_width=8, lora_rank=1, **options)


@pytest.mark.parametrize(
    ("method", "options"), [("routed_lora", {"warm_start": True}), ("lwf", {}), ("replay", {})]
)
def test_your_own_loop_refuses_what_it_cannot_do(method, options):
    with pytest.raises(MiniclError, match="Use a Learner"):
        small_adapters(method, **options).begin_task([torch.randn(4, 8)], features=lambda x: x)


@pytest.mark.parametrize("width", [8, 4096])  # the wide one goes through oneDNN
def test_a_second_derivative_is_right(width, monkeypatch):
    monkeypatch.setattr("minicl.models.matmul.IS_INTEL", False)
    layer, x = nn.Linear(width, width // 8, bias=False), torch.randn(4, width)
    A, B = Adapters(
        nn.Sequential(layer), "inclora", targets=["0"], lora_rank=4, lora_alpha=4
    ).begin_task()
    nn.init.normal_(B)
    found = []
    for y in (layer(x), x @ layer.weight.T + x @ A.T @ B.T):
        (gradient,) = torch.autograd.grad(y.square().mean(), A, create_graph=True)
        found.append(torch.autograd.grad(gradient.square().sum(), [A, B]))
    for ours, plain in zip(*found):
        assert (ours - plain).norm() < 1e-5 * plain.norm()


def test_a_refused_state_changes_nothing():
    source, adapters = small_adapters("routed_lora"), small_adapters("inclora")
    for _ in range(2):
        source.begin_task([torch.randn(4, 8)], features=lambda x: x)
        source.end_task()
    weights, before = adapters.begin_task(), adapters.state_dict()
    with pytest.raises(MiniclError, match="no place here"):
        adapters.load_state_dict(source.state_dict())
    assert_same_state(before, adapters.state_dict())
    assert all(old is new for old, new in zip(weights, adapters.trainable().values()))


def test_new_directions_are_those_that_the_data_uses_most():
    C = torch.diag(torch.tensor([1.0, 9.0, 2.0, 5.0], dtype=torch.float64))
    assert (
        Memory(4, "")
        .new_directions(C, 2, torch.Generator())
        .allclose(torch.eye(4).double()[[1, 3]])
    )


def test_a_gates_key_starts_as_long_as_a_uniform_one(t5):
    learner = Learner(t5, GainLoRA(InfLoRA()))
    make_trainer(learner.network, learner.prepare(make_task()))
    assert learner.adapters.method.task_gates[0].key.norm().item() == pytest.approx((32 / 3) ** 0.5)


def test_the_routers_radius(t5):
    learner = trained(t5, "routed_lora", ["pets"])
    features = learner.network.features(
        [pair.prompt for pair in learner._encode(dict(make_pairs("pets", 13)))]
    )
    assert len(features) == 13
    far = torch.cdist(features, features.mean(0, keepdim=True)).quantile(0.99)
    assert learner.adapters.method.radii.item() == pytest.approx(far.item() * 17 / 12, rel=1e-4)


def test_keywords_are_flags_and_are_recorded(t5, tasks, tmp_path, capsys):
    flags = train_flags(
        t5, tasks, tmp_path / "run", f"{OWN}:Anchor", "pets,farm", "--strength", 5, "--norm", "l1"
    )
    run_cli(capsys, *flags)
    found = outcome(tmp_path / "run")
    assert {"strength": 5, "norm": "l1", "on": True}.items() <= found["results"]["settings"].items()
    assert found["log"][-1]["penalty"] > 0 and found["results"]["method"] == "Anchor"
    assert (
        "--strength was 5.0, and is now 6.0"
        in run_cli(capsys, *flags, "--strength", 6, status=1)[1]
    )
    assert "--on was True" in run_cli(capsys, *flags, "--no-on", status=1)[1]
    assert "--method FILE.py:Anchor" in run_cli(capsys, "eval", tmp_path / "run", status=1)[1]
    out, _ = run_cli(capsys, "eval", tmp_path / "run", "--method", "own_methods:Anchor", "--json")
    assert json.loads(out)["ap"] == found["results"]["ap"]

    sizes = {
        "epochs": 2,
        "batch_size": 5,
        "lr": 0.003,
        "lora_rank": 2,
        "max_target_length": 12,
        "metric": "rouge_l",
    }
    sheets = [minicl.load_task(tasks / "pets", metric="rouge_l"), tasks / "farm"]
    for _ in range(2):
        results = minicl.run(
            sheets, Anchor(5.0, "l1"), model=t5, out=tmp_path / "python", device="cpu", **sizes
        )
        assert outcome(tmp_path / "python") == found and results == found["results"]
    run_cli(
        capsys,
        "train",
        "--out",
        tmp_path / "python",
        "--method",
        f"{OWN}:Anchor",
        "--add",
        tasks / "yard",
    )
    assert outcome(tmp_path / "python")["results"]["settings"]["strength"] == 5


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("absent.py:Anchor", "absent.py does not exist"),
        (str(OWN), "names no class"),
        (f"{OWN}:Ankor", "has no class Ankor. Its methods are: Mixture, Anchor"),
        (f"{OWN}:Plain", "subclass of minicl.Method"),
        (f"{OWN}:Clashing", "lr of Clashing clashes with minicl's --lr"),
        (f"{OWN}:Needy", "Needy needs --size"),
        ("no.such.module:Anchor", "no module no.such.module"),
        ("anchor", "must be one of seqlora"),
    ],
)
def test_a_wrong_method_is_named(t5, tasks, tmp_path, capsys, method, message):
    err = run_cli(capsys, *train_flags(t5, tasks, tmp_path / "run", method), status=1)[1]
    assert message in err and "Traceback" not in err and not (tmp_path / "run").exists()


def test_an_unknown_keyword_is_named(t5, tasks, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run_cli(capsys, *train_flags(t5, tasks, tmp_path, f"{OWN}:Anchor", "pets", "--strenght", 1))
    assert "--strenght" in capsys.readouterr().err
    with pytest.raises(MiniclError, match="Did you mean epochs"):
        minicl.run([tasks / "pets"], model=t5, out=tmp_path / "run", epoch=1)


def test_an_exception_in_a_hook_shows_the_users_own_traceback(t5, tasks, tmp_path, capsys):
    err = run_cli(
        capsys,
        *train_flags(t5, tasks, tmp_path / "run", f"{OWN}:Anchor", "pets", "--fail"),
        status=1,
    )[1]
    assert "return 1 / 0" in err and "ZeroDivisionError" in err and "failed in penalty" in err
    assert "trainer.py" not in err


def test_a_mixture_of_experts_trains_resumes_and_is_scored_on_two_processes(
    llama, tasks, tmp_path, capsys
):
    def flags(name):
        more = [
            "--experts",
            2,
            "--save-every",
            2,
            "--grad-checkpointing",
            "--epochs",
            8,
            "--lr",
            0.003,
            "--targets",
            "all-linear",
            "--scale",
            16,
        ]
        return train_flags(llama, tasks, tmp_path / name, f"{OWN}:Mixture", "pets,farm", *more)

    def start(*arguments, **variables):
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
        return subprocess.run(
            [sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True
        )

    run_cli(capsys, *flags("whole"))
    assert start(ROOT / "train.py", *flags("killed")[1:], DIE_AT_STEP="28").returncode == -9
    assert "Resuming after step 2" in run_cli(capsys, *flags("killed"))[1]
    whole = outcome(tmp_path / "whole")
    assert (
        outcome(tmp_path / "killed") == whole
        and whole["log"][23]["loss"] < 0.8 * whole["log"][0]["loss"]
    )
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        2,
        ROOT / "eval.py",
    ]
    done = start(
        *torchrun, tmp_path / "killed", "--method", f"{OWN}:Mixture", "--json", "--device", "cpu"
    )
    assert list(json.loads(done.stdout)["scores"].values()) == whole["results"]["matrix"][-1], (
        done.stderr
    )
    assert whole["results"]["ap"] > 0
    with pytest.raises(MiniclError, match="modules of its own"):
        Learner.load(tmp_path / "whole", method=Mixture(2)).export_peft(tmp_path / "peft")
