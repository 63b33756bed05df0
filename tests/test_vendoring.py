"""`Adapters` from a partial copy of the package, and the lazy imports that allow it."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from tiny import ROOT

import minicl

# What a user of `Adapters` copies.
FILES = ["__init__.py", "attach.py", "messages.py", "version.py"]
FOLDERS = ["adapters", "methods", "models", "utils"]
MOST_LINES = 3600

PROGRAM = """
import json, sys
from pathlib import Path
sys.modules.update(dict.fromkeys(["minicl", "sentencepiece", "safetensors"]))

import torch
from continual import Adapters

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 24), torch.nn.Tanh(), torch.nn.Linear(24, 4))
adapters = Adapters(
    model, "gainlora_inflora", targets=["0", "2"], feature_width=16, lora_rank=2, memory_eps=0.9
)
report = {"losses": []}
for task in range(2):
    x = torch.randn(16) + 0.3 * torch.randn(32, 16)
    target = torch.randn(4)
    optimizer = torch.optim.Adam(adapters.begin_task([x], features=lambda batch: batch), 0.02)
    losses = []
    for step in range(30):
        with adapters.gated(x):
            loss = (model(x) - target).square().mean()
        optimizer.zero_grad()
        (loss + adapters.penalty()).backward()
        with adapters.constrain():
            optimizer.step()
        losses.append(loss.item())
    adapters.end_task()
    report["losses"].append(losses)
report["branches"] = adapters.gates(x).shape[1]
report["lines"] = {
    name: len(Path(module.__file__).read_bytes().splitlines())
    for name, module in sys.modules.items()
    if name.split(".")[0] == "continual"
}
try:
    from continual import Learner
except ImportError as error:
    report["error"] = str(error)
print(json.dumps(report))
"""


def run_python(program, path):
    environment = os.environ | {"PYTHONPATH": str(path), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    copy = tmp_path_factory.mktemp("project") / "continual"
    for name in FOLDERS:
        shutil.copytree(ROOT / "minicl" / name, copy / name)
    for name in FILES:
        shutil.copy(ROOT / "minicl" / name, copy)
    return json.loads(run_python(PROGRAM, copy.parent))


def test_a_partial_copy_trains_two_tasks(report):
    assert report["branches"] == 2
    first, second = report["losses"]
    assert first[-1] < first[0] / 2
    assert second[-1] < second[0] / 2


def test_adapters_loads_only_what_it_needs(report):
    assert sum(report["lines"].values()) <= MOST_LINES
    models = {name.split(".")[2] for name in report["lines"] if ".models." in name}
    assert models == {"kernels", "matmul", "tokens"}


def test_a_partial_copy_says_why_it_has_no_learner(report):
    assert report["error"].startswith("Learner needs the module continual.")
    assert "Copy the complete package" in report["error"]


def test_submodules_are_attributes_without_an_import():
    program = """
import minicl
assert set(minicl.__all__) <= set(dir(minicl))
assert "olora" in minicl.methods.METHODS
assert minicl.models.t5.__name__ == "minicl.models.t5"  # the line above loaded only its package
assert callable(minicl.evaluation.compare.compare_runs)
assert callable(minicl.cli.main)
from minicl import *
print(Learner.__name__, run.__name__)
"""
    assert run_python(program, ROOT).split() == ["Learner", "run"]


def test_an_unknown_name_is_an_attribute_error():
    for package in (minicl, minicl.models):
        with pytest.raises(AttributeError, match="has no attribute 'nothing'"):
            _ = package.nothing
