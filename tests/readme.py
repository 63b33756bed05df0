"""Run the README's shell commands and Python examples, as if they were pasted in order."""

import os
import re
import shutil
import subprocess
import sys

from processes import free_port
from tiny import ROOT

MODEL = "google/flan-t5-small"
FENCED_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
INSTALL_LINE = re.compile(r"^(make|pip install|python3 -m venv) .*\n", re.MULTILINE)
FUNCTIONS = """
python() { "$PYTHON" "$@"; }
torchrun() { "$PYTHON" -m torch.distributed.run --standalone "$@"; }
minicl() { exec "$PYTHON" -m minicl "$@"; }
type curl > /dev/null || curl() { :; }
trap 'kill $(jobs -p) 2> /dev/null || :' EXIT
"""
# The tiny model has a vocabulary of 160 tokens, and cannot learn the tasks.
RANDOM_MODEL_WARNINGS = ("vocabulary cannot represent", "no better than always answering")


def readme_commands():
    """Return a command line for each code block of the README, in order."""
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    prose = FENCED_BLOCK.sub("", text)
    assert "\n\n    " not in prose, "An indented code block would not be run. Use a fenced one."

    commands = []
    for language, code in FENCED_BLOCK.findall(text):
        if language == "python":
            commands.append([sys.executable, "-c", code])
        else:
            assert language == "sh", f"Cannot run a block in the language {language!r}."
            script = FUNCTIONS + INSTALL_LINE.sub("", code).replace("8000", str(free_port()))
            commands.append(["bash", "-e", "-c", script])
    return commands


def run_readme(folder, **variables):
    """Run every block in `folder`, as in a fresh clone, and return the warnings."""
    for script in ("train.py", "eval.py"):
        shutil.copy(ROOT / script, folder)
    environment = {
        **os.environ,
        "PYTHON": sys.executable,
        "PYTHONPATH": str(ROOT),
        "OMP_NUM_THREADS": "1",
        **variables,
    }

    warnings = []
    for command in readme_commands():
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{command[-1]}\n{done.stderr}"
        warnings += [line for line in done.stderr.splitlines() if "warning:" in line.lower()]

    assert (folder / "saved" / "minicl.json").exists()
    assert (folder / "run" / "report.html").exists()
    assert (folder / "answers.csv").exists()
    return warnings


def run_readme_on(model, folder):
    """Run it with a tiny model in place of the default one, and return the unexpected warnings."""
    # A folder with the model's name takes precedence over the hub, so no command needs editing.
    shutil.copytree(model, folder / MODEL)
    warnings = run_readme(folder, HF_HUB_OFFLINE="1")
    return [line for line in warnings if not any(known in line for known in RANDOM_MODEL_WARNINGS)]
