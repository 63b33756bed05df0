"""The simulated device changes torch for good, so its tests run in a process of their own."""

import subprocess
import sys
from pathlib import Path

from processes import ENVIRONMENT


def test_everything_runs_on_a_second_device(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    command += ["--basetemp", tmp_path / "temporary", Path(__file__).with_name("on_device.py")]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:]
