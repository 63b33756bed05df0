"""Measure how time and memory grow with many tasks, large files and many labels.

python -m benchmarks.scaling [tasks] [predict] [classify] [read] [tiny]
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
from functools import partial
from pathlib import Path
from typing import Any

from minicl import Learner, load_task, run

MODEL = "google/flan-t5-small"
VOCABULARY = (
    "card bank money lost late fee top cash pin rate "
    "wrong new change help open limit pay refund order app"
)
WORDS = VOCABULARY.split()


def write_csv(path: Path, rows: int, words: int = 8, columns: int = 0) -> Path:
    rng = random.Random(path.name)
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label", *(f"c{number}" for number in range(columns))])
        for _ in range(rows):
            text = " ".join(rng.choices(WORDS, k=words))
            writer.writerow([f"{path.stem}: {text}", rng.choice(["yes", "no"])])
    return path


def run_minicl(*flags: Any) -> tuple[float, float, int]:
    """Run a command. Return its seconds, its peak memory in MB and the bytes on its stderr."""
    command = [sys.executable, "-m", "minicl", *map(str, flags)]
    with tempfile.TemporaryFile() as stderr:
        started = time.perf_counter()
        process = subprocess.Popen(command, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        stderr.seek(0)
        if status:
            raise SystemExit(stderr.read().decode()[-2000:])
        return time.perf_counter() - started, usage.ru_maxrss / 1024, len(stderr.read())


def seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def tasks(folder: Path) -> None:
    for count in (10, 100):
        out = folder / f"run{count}"
        names = [str(write_csv(folder / f"task{number}.csv", 40)) for number in range(count)]
        flags = ["--model", MODEL, "--tasks", ",".join(names), "--out", out]
        sizes = ["--score", "ends", "--epochs", 1, "--max-target-length", 4]
        took, _, printed = run_minicl("train", *flags, *sizes)
        size = sum(path.stat().st_size for path in out.rglob("*.*"))
        report = (out / "report.html").stat().st_size
        print(
            f"{count} tasks: {took:.0f} s, folder {size / 1e6:.1f} MB, "
            f"report {report:,} bytes, printed {printed:,}"
        )


def predict(folder: Path) -> None:
    data = write_csv(folder / "a.csv", 40)
    run_minicl("train", "--model", MODEL, "--tasks", data, "--out", folder / "run", "--epochs", 1)
    for rows in (500, 5000):
        flags = ["--predict", write_csv(folder / "a.csv", rows), "--output", folder / "out.csv"]
        took, memory, _ = run_minicl("eval", folder / "run", *flags)
        print(f"predict {rows} rows: {took:.1f} s, {memory:.0f} MB")


def classify(folder: Path) -> None:
    learner = Learner(MODEL)
    rng = random.Random(0)
    prompts = [" ".join(rng.choices(WORDS, k=99)) for _ in range(4)]
    labels = ["_".join(rng.sample(WORDS, 3)) for _ in range(77)]
    learner.classify(prompts[:1], labels)  # warm-up
    ours = seconds(lambda: learner.classify(prompts, labels))
    repeated = [prompt for prompt in prompts for _ in labels]
    pairs = seconds(lambda: learner.nll(repeated, labels * len(prompts)))
    print(
        f"77 labels: classify {ours / 4:.2f} s a prompt, "
        f"nll {pairs / 4:.2f} s, {pairs / ours:.1f} times"
    )


def tiny(folder: Path) -> None:
    """With a tiny model, nearly all the time is minicl's own."""
    from benchmarks.host import LLAMA, transformers, write_model

    sizes = LLAMA | {"num_hidden_layers": 2, "vocab_size": 256}
    write_model(transformers.LlamaConfig.from_dict(sizes), model := folder / "model")
    options: dict[str, Any] = {"model": model, "score": "ends", "epochs": 1, "max_target_length": 4}
    learner, rng = Learner(model), random.Random(0)
    prompts = [" ".join(rng.choices(WORDS, k=20)) for _ in range(64)]
    for count in (2, 10, 100):  # the first is a warm-up
        names = [write_csv(folder / f"task{number}.csv", 40) for number in range(count)]
        took = seconds(partial(run, names, out=folder / f"run{count}", **options))
        labels = list({"_".join(rng.sample(WORDS, 4)) for _ in range(3 * count)})
        ranking = seconds(partial(learner.classify, prompts, labels))
        print(f"tiny model: {count} tasks {took:.1f} s, {len(labels)} labels {ranking:.2f} s")


def read(folder: Path) -> None:
    for rows, columns in ((10_000, 0), (100_000, 0), (4000, 400), (4000, 4000)):
        path = write_csv(folder / "a.csv", rows, columns=columns)
        took = seconds(lambda: load_task(path))  # noqa: B023
        tracemalloc.start()
        load_task(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"read {rows} rows, {columns + 2} columns: {took:.2f} s, {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for measure in (tasks, predict, classify, read, tiny):
        if measure.__name__ in sys.argv or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                measure(Path(scratch))
