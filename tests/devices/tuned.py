"""Training on the simulated device, with the interpreted kernels and replayed graphs."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from handle_methods import AGEM, ProgressivePrompts
from short_run import GRAPHS, KERNEL, PLAIN, WITHOUT_GRAPHS, Run, assert_as_plain
from simulated import DEVICE, device, limits, state, waits  # noqa: F401
from tiny import assert_same_state, make_model, make_pairs, run_cli

from minicl import Learner, OLoRA, SeqLoRA, Task
from minicl.core import graphs
from minicl.core.methods import METHODS
from minicl.core.models.fast_paths import FastPaths
from minicl.core.models.llama import LLaMA
from minicl.learner import DEFAULT_MODEL

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings(
    "error::minicl.MiniclWarning",
    "ignore:.*answers were cut to 4 tokens",
    "ignore:Out of memory. Repeating",
    "ignore:--cuda-graphs does not work with this method",
    "ignore:.*no effect under the method finetune",
)
slow = pytest.mark.slow


# The interpreter takes milliseconds for each head of each sequence in each layer.
@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("t5"), "t5", num_layers=1, num_heads=1, d_kv=32)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    return make_model(tmp_path_factory.mktemp("llama"), "llama", **sizes)


def test_the_main_commands_with_no_optional_flag(model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("minicl.data.benchmarks.builtin.TRAIN_SIZE", 1)
    monkeypatch.setattr("minicl.data.benchmarks.builtin.TEST_SIZE", 1)
    monkeypatch.setattr("minicl.core.training.tuned.STEPS_TO_CAPTURE", 3)
    monkeypatch.setattr("minicl.preparing.MOST_DAMAGED", 1)  # the tiny T5 has no capitals
    shutil.copytree(model, DEFAULT_MODEL)  # a folder takes precedence over the hub
    assert "takes over" not in run_cli(capsys, "train", "--method", "gainlora_olora")[1]
    paths = json.loads(Path("ckpt/results.json").read_text())["fast_paths"]
    assert paths == [["decoding_graphs", GRAPHS, KERNEL]] * 3
    out, err = run_cli(capsys, "eval", "ckpt/")
    assert "AP" in out
    assert "takes over" not in err


VARIANTS = {
    "usual": {},
    "checkpointing": {"grad_checkpointing": True},
    "nf4": {"quantize": "nf4"},
    "base_kl": {"learn": {"base_kl": 1.0}},
    "out of memory": {},
}
# One method for each way of using a pass: with a penalty, trained gates, fixed gates, a loss hook,
# a layer hook, and a trained backbone. The slow tests take all methods.
TYPICAL = ["olora", "gainlora_olora", "routed_lora", "lwf", "migu", "finetune"]
# The default tests take each of them, and each backbone and variant, at least once.
QUICK = [(name, "llama", "usual") for name in TYPICAL]
QUICK += [("gainlora_inflora", "t5", "checkpointing"), ("routed_lora", "t5", "out of memory")]
QUICK += [("olora", "llama", "nf4"), ("gainlora_inflora", "llama", "base_kl")]
MATRIX = [(x, y, z) for x in METHODS for y in ("t5", "llama") for z in VARIANTS]
MATRIX = [x for x in MATRIX if x[::2] != ("finetune", "nf4")]  # which is refused


@pytest.mark.parametrize(
    ("method", "family", "variant"),
    [case if case in QUICK else pytest.param(*case, marks=slow) for case in MATRIX],
)
def test_a_resumed_run_has_the_plain_losses(method, family, variant, request, tmp_path, caplog):
    model, options = request.getfixturevalue(family), VARIANTS[variant]
    run = Run(model, method, tmp_path, **options)
    if variant == "out of memory":
        run.on_step = lambda step: step == 2 and fail_once(run.learner.network.tuning)
    run.train()
    assert_as_plain(run, model, method, **options)
    expected = {KERNEL} if method in WITHOUT_GRAPHS else {KERNEL, GRAPHS}
    assert run.paths[-1] >= expected
    assert (GRAPHS in run.paths[-1]) == (GRAPHS in expected)
    assert caplog.messages == []


def fail_once(tuning):
    """Make the next step run out of memory, until something is done about it."""

    def make_room():
        limits.elements = None
        del tuning.make_room
        return tuning.make_room()

    limits.elements, tuning.make_room = 1, make_room


@pytest.mark.parametrize("checkpointing", [pytest.param(False, marks=slow), True])
def test_the_same_seed_gives_the_same_bits(model, checkpointing, tmp_path):
    options = {"dropout": 0.2, "lora_dropout": 0.1, "grad_checkpointing": checkpointing}
    options |= {"precision": "auto", "tasks": ["pets"]}
    eager = Run(model, "gainlora_olora", cuda_graphs=False, **options).train()
    resumed = Run(model, "gainlora_olora", tmp_path, **options).train()
    assert (eager.paths, resumed.paths) == ([{KERNEL}], [{KERNEL, GRAPHS}])
    assert_same_state(resumed.state(), eager.state())
    assert resumed.losses == eager.losses


def test_a_step_of_several_replayed_passes_gives_the_same_bits(llama):
    options = {"dropout": 0.2, "token_budget": 1, "tasks": ["pets"]}
    eager, replayed = (Run(llama, "olora", cuda_graphs=x, **options).train() for x in (False, True))
    assert GRAPHS in replayed.paths[0]
    assert_same_state(replayed.state(), eager.state())


@pytest.mark.parametrize("method", ["gainlora_olora", "finetune"])
def test_the_plain_path_gives_the_same_bits_too(model, method):
    options = {"dropout": 0.2, "learn": {"batch_size": 8, "epochs": 2}, "tasks": ["pets"]}
    assert_same_state(*(Run(model, method, **options | PLAIN).train().state() for _ in range(2)))


@pytest.fixture
def short(llama):
    """Return a function that makes a run of one task."""
    return lambda method="olora", **options: Run(llama, method, tasks=["pets"], **options)


def test_a_replayed_step_waits_once_and_runs_no_python_of_the_model(short, monkeypatch):
    run, passes, counts, real = short("gainlora_olora"), [], [], LLaMA.states
    monkeypatch.setattr(LLaMA, "states", lambda *x: passes.append(len(counts)) or real(*x))
    run.on_step = lambda step: counts.append(waits.total())
    run.train()
    assert counts[1:] == [counts[1], counts[1] + 1, counts[1] + 2]
    assert set(passes) == {0, 1, 4}  # the last is the check after the task


def test_a_short_task_captures_nothing_by_default(short):
    assert short(cuda_graphs=None).train().paths == [{KERNEL}]


def test_the_paths_before_a_stop_are_recorded_too(short, tmp_path):
    run = short(folder=tmp_path)
    run.local["no_triton"] = True  # for the resumed part
    assert run.train().paths == [{KERNEL}]


def test_a_large_pass_is_not_padded_for_a_graph(short, monkeypatch):
    monkeypatch.setattr("minicl.core.training.tuned.MOST_WORK_IN_A_GRAPH", 1000)
    assert short().train().paths == [{KERNEL}]


def frozen(inputs):
    return 1 + inputs.tokens.count / 10  # a Python number that differs between batches


def hidden_wait(inputs):
    return 1 + 0 * inputs.wanted.sum().item() if state.capture else 1


def too_large(inputs):
    if state.capture:
        raise torch.OutOfMemoryError
    return 1


# A factor for the states, what the log then says, and how many captures are tried.
PLANTED = {
    "a frozen number": (frozen, "gives other values", 1),
    "a wait": (lambda inputs: 1 + 0 * inputs.wanted.sum().item(), "would wait", 0),
    "a wait that is not noted": (hidden_wait, "fails (RuntimeError", 2),
    "a copy": (lambda x: torch.ones(1).to(x.wanted.device, non_blocking=True), "the host", 2),
    "no memory": (too_large, "does not fit in memory", 2),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_pass_that_cannot_be_replayed_goes_on_without_a_graph(fault, short, monkeypatch, caplog):
    (factor, cause, captures), real = PLANTED[fault], LLaMA.states
    monkeypatch.setattr(LLaMA, "states", lambda x, inputs, *y: real(x, inputs, *y) * factor(inputs))
    state.captures = 0
    run = short(dropout=0.2).train()
    (line,) = caplog.messages
    assert cause in line
    assert (run.paths, state.captures) == ([{KERNEL}], captures)
    assert run.losses == short(dropout=0.2, cuda_graphs=False).train().losses


def test_graphs_give_way_before_the_batches_do(short, caplog):
    run = short(learn={"epochs": 2})
    network = run.learner.network
    budget, run.on_step = network.token_budget, lambda x: x in (2, 5) and fail_once(network.tuning)
    assert run.train().losses == short(learn={"epochs": 2}).train().losses
    assert network.token_budget == budget
    assert ["does not fit in memory" in line for line in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("limit", "value", "sizes"),
    [
        ("MOST_GRAPHS", 24, [4, 2, 8, 3]),
        ("MOST_GRAPHS", 2, [4, 2]),
        ("MOST_MEMORY", 0.09, [4, 2]),  # the last is small, but the graphs hold twice the limit
        ("MOST_MEMORY", 0.19, [4, 2, 3]),
    ],
)
def test_the_graphs_are_bounded(limit, value, sizes, monkeypatch):
    monkeypatch.setattr(graphs, limit, value)
    tenth = torch.cuda.get_device_properties(DEVICE).total_memory // 10  # for each capture
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda *x: 0 if state.capture else tenth)
    kept = graphs.Graphs(GRAPHS, FastPaths([GRAPHS]), DEVICE, 0)
    for number, size in enumerate([4, 4, 2, 2, 8, 8, 3, 3, 4]):
        x = torch.full((size,), number, device=DEVICE)
        assert kept.run(size, lambda x=x: [x + 1], [x])[0].tolist() == [number + 1] * size
    assert [size for size, shape in kept.shapes.items() if shape.graph] == sizes


def test_batches_of_other_lengths_and_rows_share_a_graph(t5):
    rows = [("the cat " * count, "a dog") for count in (2, 3, 4, 5)] + [("a " * 130, "dog")]
    keys, state.captures = set(), 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "minicl.core.models.packing.filled",
            lambda count, sizes, *x: 512 if sizes == "fixed" else count,
        )
        learner = Learner(t5, "gainlora_olora", cuda_graphs=True)
        learner.learn(
            Task("a", rows),
            lambda _: keys.update(learner.network.tuning.training.shapes),
            epochs=1,
            batch_size=2,
        )
    assert (len(keys), state.captures) == (1, 1)


def test_a_weight_that_is_replaced_between_steps_is_seen(llama):
    def train(**options):
        run = Run(llama, "inclora", **options)

        def on_step(step):
            for branches in run.learner.adapters.lora if step == 2 else ():
                branches.old_B = 30 * branches.old_B

        run.on_step = on_step
        return run.train()

    assert train().losses == pytest.approx(train(**PLAIN).losses, abs=1e-4)


class LayerHook(SeqLoRA):
    """From the third step on, a hook of torch's scales a layer by a number that changes."""

    transient = ("steps",)
    steps = 0

    def before_step(self, lora, observed):
        self.steps += 1
        if self.steps == 2:
            self.attach(lora)

    def attach(self, lora):
        *_, layer = lora.projections.values()
        layer.register_forward_hook(lambda layer, inputs, y: y * self.steps)


class GradientHook(LayerHook):
    def attach(self, lora):
        *_, branches = lora
        branches.B.register_hook(lambda grad: grad * (-1) ** self.steps)


class OwnGates(OLoRA):
    transient = ("steps",)
    steps = 1

    def gates(self, features, task):
        return features.new_full((len(features), 1), self.steps)

    def before_step(self, lora, observed):
        self.steps += 1


@pytest.mark.parametrize("method", [LayerHook, GradientHook, OwnGates, ProgressivePrompts, AGEM])
def test_a_users_hooks_mean_what_they_do_on_the_plain_path(method, llama):
    tasks = ["pets", "farm"] if method is AGEM else ["pets"]
    run = Run(llama, method, tasks=tasks, learn={"epochs": 1 + (method is GradientHook)}).train()
    assert_as_plain(run, llama, method, learn=run.training)
    assert (GRAPHS in run.paths[0]) == (method is not ProgressivePrompts)


def test_a_long_task_is_compiled_by_default(short, monkeypatch):
    monkeypatch.setattr("minicl.core.models.compiling.compiled", lambda part: part)
    monkeypatch.setattr("minicl.core.training.tuned.can_trace", lambda: True)
    assert "compile" not in short().train().paths[0]
    monkeypatch.setattr("minicl.core.training.tuned.WORK_TO_COMPILE", 1000)
    assert short().train().paths == [{KERNEL, GRAPHS, "compile"}]
    assert "compile" not in short(compile=False).train().paths[0]


def test_scores_agree_with_the_plain_path(model):
    prompts, answers = zip(*make_pairs("pets", 3))
    fast, plain = (Learner(model, precision="fp32", no_triton=x) for x in (False, True))
    for work in (
        lambda x: x.nll(prompts, answers),
        lambda x: x.classify(prompts, ["a dog", "a cat", "fox"]).flatten().tolist(),
        lambda x: x.generate(prompts, max_new_tokens=6),
    ):
        fast.network.tuning.fast.used.clear()
        assert work(fast) == pytest.approx(work(plain), abs=1e-4)
        assert KERNEL in fast.network.tuning.fast.used
    assert copy.deepcopy(fast).generate(prompts, max_new_tokens=6) == work(plain)
