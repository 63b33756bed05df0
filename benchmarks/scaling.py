"""How the cost of long runs, large files and many labels grows.

python -m benchmarks.scaling [tasks] [predict] [classify] [read]
"""

import csv
import os
import random
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from minicl import Learner, load_task

MODEL = "google/flan-t5-small"
VOCABULARY = "card bank money lost late fee top cash pin rate wrong new change help open limit pay refund order app"
WORDS = VOCABULARY.split()


def sheet(path: Path, rows: int, words: int = 8, columns: int = 0) -> Path:
    rng = random.Random(path.name)
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label", *(f"c{number}" for number in range(columns))])
        for _ in range(rows):
            writer.writerow(
                [
                    f"{path.stem}: " + " ".join(rng.choices(WORDS, k=words)),
                    rng.choice(["yes", "no"]),
                ]
            )
    return path


def command(*flags: Any) -> tuple[float, float, int]:
    """Seconds, peak memory in MB, and the bytes that it said."""
    with tempfile.TemporaryFile() as said:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "minicl", *map(str, flags)], stderr=said)
        _, status, usage = os.wait4(process.pid, 0)
        said.seek(0)
        if status:
            raise SystemExit(said.read().decode()[-2000:])
        return time.perf_counter() - started, usage.ru_maxrss / 1024, len(said.read())


def seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def tasks(folder: Path) -> None:
    for count in (10, 100):
        out, names = (
            folder / f"run{count}",
            [str(sheet(folder / f"task{n}.csv", 40)) for n in range(count)],
        )
        flags = ["--score", "ends", "--epochs", 1, "--max-target-length", 4]
        took, _, said = command(
            "train", "--model", MODEL, "--tasks", ",".join(names), "--out", out, *flags
        )
        size, report = (
            sum(path.stat().st_size for path in out.rglob("*.*")),
            (out / "report.html").stat().st_size,
        )
        print(
            f"{count} tasks: {took:.0f} s, folder {size / 1e6:.1f} MB, report {report:,} bytes, said {said:,}"
        )


def predict(folder: Path) -> None:
    command(
        "train",
        "--model",
        MODEL,
        "--tasks",
        sheet(folder / "a.csv", 40),
        "--out",
        folder / "run",
        "--epochs",
        1,
    )
    for rows in (500, 5000):
        flags = ["--predict", sheet(folder / "a.csv", rows), "--output", folder / "out.csv"]
        took, memory, _ = command("eval", folder / "run", *flags)
        print(f"predict {rows} rows: {took:.1f} s, {memory:.0f} MB")


def classify(folder: Path) -> None:
    learner, rng = Learner(MODEL), random.Random(0)
    prompts = [" ".join(rng.choices(WORDS, k=99)) for _ in range(4)]
    labels = ["_".join(rng.sample(WORDS, 3)) for _ in range(77)]
    learner.classify(prompts[:1], labels)
    ours = seconds(lambda: learner.classify(prompts, labels))
    pairs = seconds(
        lambda: learner.nll([prompt for prompt in prompts for _ in labels], labels * len(prompts))
    )
    print(
        f"77 labels: classify {ours / 4:.2f} s a prompt, nll {pairs / 4:.2f} s, {pairs / ours:.1f} times"
    )


def read(folder: Path) -> None:
    for rows, columns in ((10_000, 0), (100_000, 0), (4000, 400), (4000, 4000)):
        path = sheet(folder / "a.csv", rows, columns=columns)
        took = seconds(lambda: load_task(path))  # noqa: B023
        tracemalloc.start()
        load_task(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"read {rows} rows, {columns + 2} columns: {took:.2f} s, {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for measure in (tasks, predict, classify, read):
        if measure.__name__ in sys.argv or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                measure(Path(scratch))
