"""Runs a command again and again in forked children, which die by SIGKILL at seeded moments.

Usage: killer.py KILLS FLAGS...

A moment is a line of minicl that writes, trains or scores, counted as it runs.
"""

import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path

from minicl.cli.running import run_arguments  # loads torch once, before any fork

WATCHED = (
    "files.py",
    "folder.py",
    "saving.py",
    "loop.py",
    "history.py",
    "outputs.py",
    "trainer.py",
)


def attempt(flags, moment, file, notes):
    """The child's exit status."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        if not frame.f_code.co_filename.endswith(file):
            return None
        lines += event == "line"
        if lines == moment:
            with open(notes, "a") as stream:
                stream.write(json.dumps(frame.f_code.co_name) + "\n")
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    sys.settrace(trace if file else None)
    os.fsync = lambda descriptor: None  # a kill loses nothing that was written
    status = run_arguments(flags)
    Path(f"{notes}.{file}").write_text(str(lines))
    os._exit(status)


if __name__ == "__main__":
    kills, flags = int(sys.argv[1]), sys.argv[2:]
    out = Path(flags[flags.index("--out") + 1])
    rng, notes, lengths = random.Random(0), f"{out}.killed-in", {}
    for file in WATCHED:
        shutil.rmtree(out, ignore_errors=True)
        assert attempt(flags, -1, file, notes) == 0
        lengths[file] = int(Path(f"{notes}.{file}").read_text())
    out.rename(f"{out}.unbroken")
    for number in range(kills):
        file = WATCHED[number % len(WATCHED)]
        assert attempt(flags, rng.randint(1, lengths[file]), file, notes) == -signal.SIGKILL
        assert attempt(flags, -1, None, notes) == 0
        out.rename(f"{out}.{number}")
