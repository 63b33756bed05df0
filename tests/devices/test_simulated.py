"""Tests on another device run in a process of their own.

The simulated device changes torch for good, and `conftest.py` hides the GPUs from this process.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from processes import ENVIRONMENT

HERE = Path(__file__).parent


def run_alone(path, folder, environment, *flags):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    command += ["--basetemp", folder / "temporary", *flags, path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:]
    return done.stdout


def test_everything_runs_on_a_second_device(tmp_path):
    run_alone(HERE / "on_device.py", tmp_path, ENVIRONMENT)


def test_the_kernels_in_the_interpreter(tmp_path):
    pytest.importorskip("triton")
    run_alone(HERE / "kernels.py", tmp_path, ENVIRONMENT)


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_tuned_path(marks, tmp_path):
    pytest.importorskip("triton")
    run_alone(HERE / "tuned.py", tmp_path, ENVIRONMENT, "-m", marks)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a GPU")
def test_the_cuda_tests_pass(tmp_path):
    environment = ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": os.environ["MINICL_HIDDEN_GPUS"]}
    if environment["CUDA_VISIBLE_DEVICES"] == "all":
        del environment["CUDA_VISIBLE_DEVICES"]
    if " passed" not in run_alone(HERE.parent / "test_cuda.py", tmp_path, environment):
        pytest.skip("needs a GPU")
