"""`minicl/core/` by itself: a copy under another name, the example, and the plain checkpoint."""

import ast
import re
import shutil
import subprocess
import sys

import pytest
import torch
from processes import ENVIRONMENT, free_port
from safetensors.torch import load_file
from tiny import ROOT, assert_same_state, edit_weights, make_pairs, python_blocks, trained

from minicl.core import (
    MiniclError,
    Network,
    NetworkSettings,
    Trainer,
    Training,
    generate,
    load_checkpoint,
    save_checkpoint,
)

CORE = ROOT / "minicl" / "core"
# It stops the script as a kill would, after a number of checkpoints.
STOPPING = """
import os, runpy, sys
sys.modules["minicl"] = None
import continual

real, left = continual.save_checkpoint, int(os.environ["CHECKPOINTS"])

def save_checkpoint(*arguments):
    global left
    real(*arguments)
    left -= 1
    if left == 0:
        raise KeyboardInterrupt

continual.save_checkpoint = save_checkpoint
for folder in sys.argv[1:]:
    sys.argv = ["minimal.py", folder]
    try:
        runpy.run_path("minimal.py", run_name="__main__")
    except KeyboardInterrupt:
        print("stopped")
"""


@pytest.fixture
def project(tmp_path):
    shutil.copytree(CORE, tmp_path / "continual", ignore=shutil.ignore_patterns("__pycache__"))
    example = (ROOT / "examples/minimal.py").read_text().replace("minicl.core", "continual")
    (tmp_path / "minimal.py").write_text(example.replace("epochs=6", "epochs=3"))
    (tmp_path / "stopping.py").write_text(STOPPING)
    return tmp_path


def run_in(project, *command, checkpoints=-1):
    environment = ENVIRONMENT | {"PYTHONPATH": "", "CHECKPOINTS": str(checkpoints)}
    command = [sys.executable, *map(str, command)]
    done = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_copy_of_the_core_runs_the_example_and_resumes_it_exactly(project, t5, llama):
    twin = shutil.copytree(t5, project / "twin")
    # The third checkpoint is in the middle of the second task.
    out = run_in(project, "stopping.py", t5, t5, twin, llama, checkpoints=3)
    assert out.count("stopped") == out.count("Resuming") == 1
    assert len(re.findall(r"^(shelves|colours): [\d.]+% correct$", out, re.M)) == 6
    resumed, straight, other = (
        load_file(project / f"minimal-{folder.name}.safetensors") for folder in (t5, twin, llama)
    )
    assert_same_state(resumed, straight)
    assert int(straight["task_count"]) == int(other["task_count"]) == 2


def test_the_example_runs_under_torchrun(project, llama):
    flags = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    out = run_in(
        project, "-m", "torch.distributed.run", *flags, "stopping.py", llama, llama, checkpoints=3
    )
    assert out.count("Resuming") == 1
    assert out.count("% correct") == 2  # from one process


def test_the_core_imports_nothing_outside_itself():
    allowed = {*sys.stdlib_module_names, "torch", "triton", "jinja2"}
    allowed |= {"sentencepiece", "safetensors", "numpy", "tqdm"}
    for path in CORE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                assert node.level <= len(path.relative_to(CORE).parts), path
            elif isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [node.module]
                    if isinstance(node, ast.ImportFrom)
                    else [x.name for x in node.names]
                )
                assert {name.partition(".")[0] for name in names} <= allowed, path


def network_of(model, method="gainlora_inflora", **settings):
    return Network(model, method, NetworkSettings(**{"lora_rank": 2, "device": "cpu"} | settings))


def trainer_for(network, name, **options):
    pairs = network.vocabulary.encode(*zip(*make_pairs(name, 13)))
    return Trainer(network, pairs, Training(epochs=1, lr=1e-2, batch_size=5), name, **options)


def learn(network, name, **options):
    trainer = trainer_for(network, name, **options)
    list(trainer.steps())
    trainer.finish()
    return network


def test_the_core_learns_and_answers_as_a_learner_does(model):
    network = learn(learn(network_of(model), "pets"), "farm")
    learner = trained(model, "gainlora_inflora", max_target_length=50)
    assert_same_state(network.state_dict(), learner.network.state_dict())
    prompts = [prompt for prompt, _ in make_pairs("farm", 4)]
    answers = generate(network, [pair.prompt for pair in network.vocabulary.encode(prompts)])
    assert list(map(network.vocabulary.decode, answers)) == learner.generate(prompts)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lora_alpha": 8}, "lora_alpha"),
        ({"method": "gainlora_olora"}, "method"),
        ({}, "base model"),
    ],
)
def test_a_checkpoint_is_refused_where_it_would_mean_something_else(t5, tmp_path, changes, cause):
    save_checkpoint(tmp_path / "saved", learn(network_of(t5), "pets"))
    model = shutil.copytree(t5, tmp_path / "model")
    if not changes:
        edit_weights(model, lambda weights: weights["shared.weight"].add_(1))
    with pytest.raises(MiniclError, match=f"another {cause}"):
        load_checkpoint(tmp_path / "saved", network_of(model, **changes))


def test_a_task_cannot_be_left_half_learned_in_silence(t5, tmp_path):
    network = network_of(t5)
    trainer = trainer_for(network, "pets")
    next(trainer.steps())
    with pytest.raises(MiniclError, match="steps left"):
        trainer.finish()
    with pytest.raises(MiniclError, match="Give its trainer"):
        save_checkpoint(tmp_path / "saved", network)
    save_checkpoint(tmp_path / "saved", network, trainer)

    loaded = network_of(t5)
    saved = load_checkpoint(tmp_path / "saved", loaded)
    with pytest.raises(MiniclError, match="half learned"):
        trainer_for(loaded, "pets")
    with pytest.raises(MiniclError, match="other examples"):
        trainer_for(loaded, "farm", saved=saved)
    learn(loaded, "pets", saved=saved)
    assert_same_state(loaded.state_dict(), learn(network_of(t5), "pets").state_dict())


def test_a_file_of_another_kind_is_refused(t5):
    for name in ("model.safetensors", "config.json", "absent"):
        with pytest.raises(MiniclError, match="save_checkpoint"):
            load_checkpoint(t5 / name, network_of(t5))


def test_prompts_of_different_branches_share_a_batch(llama):
    network = learn(learn(network_of(llama, "separate"), "pets"), "farm")
    prompts = [pair.prompt for pair in network.vocabulary.encode(["the cat"] * 3)]
    alone = [generate(network, prompts[:1], task=branch)[0] for branch in (1, 0)]
    with network.adapters.switched_off(), torch.no_grad():
        alone += generate(network, prompts[:1])
    assert len(set(map(tuple, alone))) == 3
    assert generate(network, prompts, task=[1, 0, -1]) == alone
    with pytest.raises(MiniclError, match="no task 2"):
        generate(network, prompts, task=2)


def test_the_manuals_example_runs(t5, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(t5, "model")
    (block,) = python_blocks("docs/core.md")
    exec(block, names := {})
    assert names["network"].task_count == 2


def test_the_reading_list_is_as_long_as_the_manual_says():
    page = (ROOT / "docs/core.md").read_text(encoding="utf-8")
    names = re.findall(r"^\d+\. \[`(.+?)`\]", page, re.M)
    lines = sum(len((CORE / name).read_bytes().splitlines()) for name in names)
    assert lines == pytest.approx(2500, rel=0.05)


def test_generate_refuses_what_is_not_token_ids(t5):
    network = network_of(t5)
    for prompts in (["the cat"], network.vocabulary.encode(["the cat"])):
        with pytest.raises(MiniclError, match="token ids"):
            generate(network, prompts)
