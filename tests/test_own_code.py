"""The methods on a user's own module, the manual's examples, and the package away from its checkout."""

import ast
import copy
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from tiny import PAPER_METHODS, ROOT, assert_same_state, make_task, run_cli, trained
from torch import nn
from torch.testing import assert_close

from minicl import Adapters, IncLoRA, Learner, MiniclError
from minicl.methods import METHODS

ORACLES = [
    "transformers",
    "peft",
    "tokenizers",
    "rouge_score",
    "opacus",
    "huggingface_hub",
    "requests",
    "scipy",
]


def own_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Dropout(0.1), nn.Linear(24, 12))


def mean(x):
    return x.mean(1)


@pytest.mark.parametrize("method", [*PAPER_METHODS, "routed_lora"])
def test_a_method_trains_in_the_users_loop(method):
    options = {
        "targets": ["0", "3"],
        "feature_width": 16,
        "lora_rank": 2,
        "lora_alpha": 8,
        "memory_eps": 0.9,
    }
    model = own_model()
    adapters, original = Adapters(model, method, **options), own_model().state_dict()
    for task in range(2):
        x, target = (
            torch.randn(8, 5, 16) * 0.3 + torch.randn(16),
            torch.randn(12) / 2,
        )  # [examples, positions, width]
        optimizer, losses = (
            torch.optim.Adam(adapters.begin_task([x[:3], x[3:]], features=mean), 0.02),
            [],
        )
        for _ in range(25):
            with adapters.gated(mean(x)):
                losses.append((model(x) - target).square().mean())
            optimizer.zero_grad()
            (losses[-1] + adapters.penalty()).backward()
            with adapters.constrain():
                optimizer.step()
        adapters.end_task()
        assert losses[-1] < losses[0] / 2, task
    assert model.training
    assert_same_state(model.state_dict(), original)
    twin = Adapters(own_model().eval(), method, **options)
    twin.load_state_dict(adapters.state_dict())
    with adapters.gated(mean(x)), twin.gated(mean(x)):
        assert_close(model.eval()(x), twin.model(x), atol=0, rtol=0)


def test_padding_is_left_out_of_the_statistics():
    x, found = torch.randn(6, 4, 16, generator=torch.Generator().manual_seed(0)), []
    for batch, mask in ((x[:, :3], None), (x, lambda batch: (torch.arange(4) < 3).expand(6, 4))):
        adapters = Adapters(own_model(), "inflora", targets="3")
        adapters.begin_task([batch], mask=mask)
        found.append(adapters.state_dict()["lora.3.A"])
    assert_close(*found, atol=1e-4, rtol=0)


def test_misuse_of_gates_is_refused():
    from torch.utils.checkpoint import checkpoint

    model, x = own_model(), torch.randn(4, 5, 16)
    adapters = Adapters(model, "gainlora_olora", targets="0", feature_width=16)
    with pytest.raises(MiniclError, match="not an iterator"):
        adapters.begin_task(iter([x]), features=mean)
    with pytest.raises(MiniclError, match=r"\[examples, 16\]"):
        adapters.begin_task([x], features=lambda batch: batch)
    adapters.begin_task([x], features=mean)
    with pytest.raises(MiniclError, match=r"adapters\.gated"):
        model(x)
    with adapters.gated(mean(x)):
        with pytest.raises(MiniclError, match="gates for 4 examples"):
            model(x[:2])
        with pytest.raises(MiniclError, match="checkpointing"):
            checkpoint(model, x, use_reentrant=False).sum().backward()


def test_loading_a_state_keeps_the_weights_that_an_optimiser_holds():
    model, x = own_model(), torch.ones(1, 16)
    adapters = Adapters(model, "olora", targets="0")
    weights = adapters.begin_task()
    adapters.load_state_dict(adapters.state_dict())
    model(x).sum().backward()
    assert all(weight.grad is not None for weight in weights)
    with pytest.raises(MiniclError, match="still open"):
        adapters.begin_task()
    with pytest.raises(MiniclError, match="already has adapters"):
        Adapters(model, "olora", targets="0")
    adapters.remove()
    with pytest.raises(MiniclError, match="another model's state"):
        Adapters(model, adapters.method, targets="0")
    assert Adapters(model, "olora", targets="0").begin_task()


def test_a_callback_saves_between_tasks_only(t5, tmp_path):
    learner = Learner(t5, "olora")
    with pytest.raises(MiniclError, match="half learned"):
        learner.learn(make_task(), lambda event: learner.save(tmp_path))
    learner.learn(
        make_task(), lambda event: event["event"] == "task_end" and learner.save(tmp_path), epochs=1
    )
    with torch.inference_mode():
        loaded = Learner.load(tmp_path)
    twin = copy.deepcopy(loaded)
    loaded.learn(make_task("farm"), epochs=1)
    assert twin.nll(["a"], ["dog"]) == learner.nll(["a"], ["dog"]) != loaded.nll(["a"], ["dog"])


def test_a_users_method_is_saved_and_loaded(t5, tmp_path):
    class Scaled(IncLoRA):
        def grow(self, lora, feature_width):
            super().grow(lora, feature_width)
            self.scales = nn.Parameter(torch.rand(lora.branch_count))

        def gates(self, features, task):
            return self.scales.expand(len(features), -1)

    learner = trained(t5, Scaled())
    learner.save(tmp_path)
    with pytest.raises(MiniclError, match="Scaled object"):
        Learner.load(tmp_path)
    assert Learner.load(tmp_path, method=Scaled(), device="cpu").nll(["a"], ["dog"]) == learner.nll(
        ["a"], ["dog"]
    )


@pytest.mark.filterwarnings("ignore::minicl.MiniclWarning")
@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_manuals_examples_run(page, t5, tmp_path, monkeypatch):
    """On a tiny model. tests/test_real.py runs them as they stand."""
    monkeypatch.chdir(tmp_path)
    blocks, names = python_blocks(page), {}
    for block in blocks:
        exec(block.replace("google/flan-t5-small", str(t5)), names)
    assert blocks and names["learner"].tasks


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def run(*command, cwd, **variables):
    environment = {**os.environ, "PYTHONPATH": "", "OMP_NUM_THREADS": "1", **variables}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_vendored_copy_needs_no_other_package_and_opens_the_same_runs(t5, tmp_path):
    shutil.copytree(ROOT / "minicl", tmp_path / "app" / "vendor" / "continual")
    learner = trained(t5, "gainlora_inflora")
    learner.save(tmp_path / "run")
    program = f"""
import sys
sys.modules.update(dict.fromkeys({["minicl", *ORACLES]}))
from app.vendor.continual import Learner, Task
learner = Learner.load("run", device="cpu")
print(learner.nll(["a"], ["dog"])[0])
learner.learn(Task("more", train=[("a cat", "dog")]))
learner.save("run")
"""
    assert float(run(sys.executable, "-c", program, cwd=tmp_path)) == pytest.approx(
        learner.nll(["a"], ["dog"])[0]
    )
    assert Learner.load(tmp_path / "run").tasks == ["pets", "farm", "more"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_works_outside_the_checkout(source, t5, tasks, tmp_path):
    pytest.importorskip("setuptools", "70.1")  # builds a wheel with no download
    checkout, site, pip = tmp_path / "checkout", tmp_path / "site", [sys.executable, "-m", "pip"]
    shutil.copytree(
        ROOT / "minicl", checkout / "minicl", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        run(*pip, "wheel", *offline, checkout, cwd=tmp_path)
        (target,) = tmp_path.glob("minicl-*.whl")
        (metadata,) = [
            name for name in zipfile.ZipFile(target).namelist() if name.endswith("METADATA")
        ]
        needs = re.findall(
            r"^Requires-Dist: ([\w-]+)[^;\n]*$",
            zipfile.ZipFile(target).read(metadata).decode(),
            re.M,
        )
        assert needs == ["torch", "sentencepiece", "safetensors", "numpy", "tqdm"]
    else:
        for command in (
            "init",
            "add .",
            "-c user.name=test -c user.email=test@example.org commit -m test",
        ):
            run("git", *command.split(), cwd=checkout)
        target = f"git+{checkout.as_uri()}"
    run(*pip, "install", *offline, "--target", site, target, cwd=tmp_path)
    shutil.rmtree(checkout)
    assert (site / "minicl/py.typed").exists()
    flags = ["--model", t5, "--data", tasks, "--tasks", "pets", "--max-target-length", 9]
    run(site / "bin/minicl", "train", *flags, cwd=tmp_path, PYTHONPATH=str(site))
    assert "AP" in run(
        sys.executable, "-m", "minicl", "eval", "ckpt", cwd=tmp_path, PYTHONPATH=str(site)
    )


LAYERS = "version messages utils metrics hub tokenizers models adapters methods settings data attach engine generation"
LAYERS = [
    *LAYERS.split(),
    "training",
    "evaluation",
    "checkpoint",
    "scoring",
    "learner",
    "experiment",
    "cli",
]


def test_imports_run_one_way_and_only_methods_know_a_method_by_name():
    package = ROOT / "minicl"
    for path in set(package.rglob("*.py")) - set(package.glob("__*")):
        parts = path.relative_to(package).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                assert LAYERS.index(node.module.partition(".")[0]) < LAYERS.index(parts[0]), (
                    path,
                    node.module,
                )
            # Files that others wrote, or that an earlier release did, name their methods or their layouts.
            if (
                isinstance(node, ast.Compare)
                and parts[0] != "methods"
                and parts[-1] not in ("migration", "official", "reading", "fetch")
            ):
                assert (
                    not {getattr(side, "value", None) for side in node.comparators} & METHODS.keys()
                ), path


def test_the_manual_takes_a_researcher_from_an_empty_file_to_a_matrix(
    t5, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    method, comparison = python_blocks("docs/own-method.md")
    (tmp_path / "mine.py").write_text(method)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    exec(comparison.replace("google/flan-t5-small", str(t5)), names := {})
    assert len(names["results"]["matrix"]) == 3 and "Anchor &" in capsys.readouterr().out
    flags = ["--method", "mine.py:Anchor", "--model", t5]
    sizes = ["--strength", 0.5, "--out", "short", "--epochs", 1, "--max-train", 16, "--max-test", 4]
    assert "already learned" in run_cli(capsys, "train", *flags, *sizes)[1]
    assert "AP" in run_cli(capsys, "eval", "short", *flags)[0]
