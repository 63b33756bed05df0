"""minicl against transformers + peft on a CPU, in fp32. Run it on an idle machine:

    python -m benchmarks.speed --data FOLDER_WITH_THE_BENCHMARKS

Each measurement has its own process, so that its peak memory and its start are its own.
"""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

Job = dict[str, Any]
TASKS = ("task363", "task1572", "amazon")
MODELS = {
    "T5": ("google/flan-t5-small", 64),
    "LLaMA": ("HuggingFaceTB/SmolLM2-135M", 32),
}  # and examples a task


def measure(side: str, function: str, job: Job) -> Job:
    started, command = (
        time.perf_counter(),
        [sys.executable, "-m", "benchmarks.speed", "--worker", side, function],
    )
    with tempfile.TemporaryFile("w+") as errors:
        pipes: Job = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        with subprocess.Popen(
            command, cwd=Path(__file__).parents[1], text=True, **pipes
        ) as process:
            assert process.stdin and process.stdout
            print(json.dumps(job), file=process.stdin, flush=True)
            line, seconds = process.stdout.readline(), time.perf_counter() - started
        if process.returncode:
            errors.seek(0)
            raise SystemExit(errors.read())
    found = json.loads(line) | {"process_seconds": seconds}
    shown = {key: round(value, 2) for key, value in found.items() if isinstance(value, float)}
    print(
        side,
        function,
        job.get("label", ""),
        job.get("method", ""),
        shown,
        file=sys.stderr,
        flush=True,
    )
    return found


def work(side: str, function: str) -> None:
    found = getattr(importlib.import_module(f"benchmarks.{side}"), function)(json.loads(input()))
    peak = next(
        line
        for line in Path("/proc/self/status").read_text().splitlines()
        if line.startswith("VmHWM")
    )
    print(json.dumps(found | {"megabytes": int(peak.split()[1]) / 1024}), flush=True)


def best_product() -> float:
    """FLOP/s of the fastest fp32 product, through MKL or oneDNN."""
    import torch

    from benchmarks.ours import timed
    from minicl.models.matmul import product

    squares = [torch.randn(size, size) for size in (512, 1024, 2048)] * 8
    return max(
        2 * len(x) ** 3 / timed(partial(each, x, x))
        for x in squares
        for each in (torch.matmul, product)
    )


def shuffled_examples(task: str, data: Path) -> list[Any]:
    from minicl.data.loading import DataOptions, find_task, load_task
    from minicl.utils.seeds import shuffled

    train = load_task(find_task(task, data), DataOptions()).train
    return [train[index] for index in shuffled(len(train), "speed")]


def compare(
    family: str, tasks: Sequence[str], is_whole: bool, data: Path, scratch: Path
) -> dict[str, list[float]]:
    """Each measure's value on each task."""
    import torch

    from minicl import Learner, Task

    model, count = MODELS[family]
    learner, rows = Learner(model, "olora", device="cpu"), dict[str, list[float]]()
    learner.learn(Task("any", train=[("Say yes.", "yes")]), epochs=1)
    for (
        branches
    ) in learner.adapters.lora:  # with B = 0, the check would say nothing about the adapters
        branches.B.detach().normal_(std=0.002, generator=torch.Generator().manual_seed(0))
    learner.save(scratch / "run")
    learner.export_peft(scratch / "adapter")
    base = {"model": str(learner.network.files.folder)}
    base |= {"run": str(scratch / "run"), "adapter": str(scratch / "adapter")}

    def note(name: str, value: float) -> None:
        rows.setdefault(f"{family} {name}", []).append(value)

    def note_speed(name: str, ours: Job, peer: Job) -> None:
        note(f"{name}, times the peer's speed", peer["seconds"] / ours["seconds"])
        note(
            f"{name}, times the peer's speed with sorted batches",
            peer["sorted_seconds"] / ours["seconds"],
        )

    for name, examples in {name: shuffled_examples(name, data) for name in tasks}.items():
        pairs = learner.network.example_tokenizer.encode(examples[:count], None)
        job = base | {
            "label": f"{family} {name}",
            "pairs": [list(map(list, pair)) for pair in pairs],
        }
        ours, peer = (measure(side, "inference", job) for side in ("ours", "peer"))
        gap = max(abs(mine - theirs) for mine, theirs in zip(ours["losses"], peer["losses"]))
        if gap > 1e-4 or ours["answers"] != list(
            map(learner.network.example_tokenizer.tokenizer.decode, peer["ids"])
        ):
            raise SystemExit(
                f"The two sides compute different things on {job['label']}; the losses differ by {gap}."
            )
        note_speed("generation", ours, peer)
        peer = measure("peer", "training", job)
        for method in ("olora",) if family == "T5" else ("olora", "gainlora_olora"):
            ours = measure("ours", "training", job | {"method": method, "counts": is_whole})
            note_speed(f"training, {method}", ours, peer)
            if method == "olora":
                note(
                    "training, peak memory against the peer's",
                    ours["megabytes"] / peer["megabytes"],
                )
                if is_whole:
                    rate = ours["flops"] / ours["seconds"]
                    note("training, useful FLOP/s against the best product", rate / best_product())
        if name == tasks[0] and is_whole:
            job |= {"prompt": examples[0].prompt, "pairs": job["pairs"][:32]}
            starts = [
                [measure(side, "first_answer", job) for side in ("ours", "peer")] for _ in range(3)
            ]
            mine, theirs = (
                min(start["process_seconds"] for start in side) for side in zip(*starts)
            )
            note("time to the first answer, against the peer's", mine / theirs)
        if name == tasks[0] and is_whole and family == "T5":
            note("GainLoRA step, 15 branches against 1", measure("ours", "branches", job)["ratio"])
            note(
                "peer's step, 15 active adapters against 1",
                measure("peer", "branches", job)["ratio"],
            )
            note("private step against a plain one", measure("ours", "privacy", job)["ratio"])
            texts = [(example.prompt, example.answers[0]) for example in examples[:64]]
            few, many = (
                measure("ours", "scaling", job | {"texts": texts * times}) for times in (1, 10)
            )
            note("ten times the examples, time", many["seconds"] / few["seconds"])
            note("ten times the examples, peak memory", many["megabytes"] / few["megabytes"])
            as_long = measure("ours", "scaling", job | {"texts": texts, "epochs": 10})
            note("peak memory after 20 steps against 2", as_long["megabytes"] / few["megabytes"])
    return rows


def print_head(tasks: Sequence[str]) -> None:
    print(
        f"| measure | geometric mean | {' | '.join(tasks)} |\n{'|---' * (len(tasks) + 2)}|",
        flush=True,
    )


def print_rows(rows: dict[str, list[float]], columns: int) -> None:
    for name, values in rows.items():
        cells = [f"{value:.2f}" for value in (geometric_mean(values), *values)] + [""] * (
            columns - len(values)
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="holds SuperNI/ and Long_Sequence/")
    parser.add_argument("--only", choices=MODELS)
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument(
        "--quick", action="store_true", help="only the speeds against the peer, and memory"
    )
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    if flags.worker:
        return work(*flags.worker)
    if not flags.data:
        parser.error("--data is needed")
    print_head(flags.tasks)
    for family in [flags.only] if flags.only else MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            print_rows(
                compare(family, flags.tasks, not flags.quick, flags.data, Path(scratch)),
                len(flags.tasks),
            )
    print(f"\nThe best product: {best_product() / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
