"""Time a training step with the commands' OpenMP settings: idle, and beside four busy processes.

python -m benchmarks.busy

OpenMP reads its settings once, so each has a process of its own. They take steps in turn.
"""

import os
import random
import subprocess
import sys
from contextlib import ExitStack
from statistics import median
from typing import Any

from minicl.cli import SHORT_WAITS

SETTINGS = {"minicl": SHORT_WAITS, "OpenMP's default": {}, "one thread": {"OMP_NUM_THREADS": "1"}}


def work() -> None:
    from benchmarks.ours import Learner, Pair, start_training, timed

    rng = random.Random(0)
    pairs = [Pair(rng.choices(range(5, 999), k=55), [5, 1]) for _ in range(8)]
    trainer = start_training(Learner("google/flan-t5-small", "olora", device="cpu"), pairs)
    for _ in sys.stdin:
        print(timed(trainer.take_step), flush=True)


def main(stack: ExitStack) -> None:
    def start(*arguments: str, **options: Any) -> Any:
        process = subprocess.Popen([sys.executable, *arguments], **options)
        stack.callback(process.kill)
        return process

    def step(worker: Any) -> float:
        print(file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    def report(state: str, count: int) -> None:
        rounds = [list(map(step, workers)) for _ in range(count + 1)][1:]
        for name, times in zip(SETTINGS, zip(*rounds)):
            print(f"{state}, {name}: {median(times):.3f} s", flush=True)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = "-m", "benchmarks.busy", "--worker"
    workers = [start(*command, env=os.environ | own, **pipes) for own in SETTINGS.values()]
    report("idle", 15)
    for _ in range(4):
        start("-c", "while True: pass")
    report("busy", 3)


if __name__ == "__main__":
    with ExitStack() as processes:
        work() if "--worker" in sys.argv else main(processes)
