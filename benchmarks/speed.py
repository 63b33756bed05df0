"""Compare minicl with transformers + peft on a CPU, in fp32. Run it on an idle machine.

    python -m benchmarks.speed --data FOLDER_WITH_THE_BENCHMARKS

Each measurement runs in a new process, to isolate its peak memory and start-up time.
"""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

Job = dict[str, Any]
TASKS = ("task363", "task1572", "amazon")
# For each family: the model, and the number of examples per task.
MODELS = {"T5": ("google/flan-t5-small", 64), "LLaMA": ("HuggingFaceTB/SmolLM2-135M", 32)}


def measure(side: str, function: str, job: Job) -> Job:
    """Call `function(job)` from ours.py or peer.py in a new process, and return its result."""
    command = [sys.executable, "-m", "benchmarks.speed", "--worker", side, function]
    root = Path(__file__).parents[1]
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as errors:
        pipes: Job = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        with subprocess.Popen(command, cwd=root, text=True, **pipes) as process:
            assert process.stdin and process.stdout
            print(json.dumps(job), file=process.stdin, flush=True)
            line = process.stdout.readline()
            seconds = time.perf_counter() - started
        if process.returncode:
            errors.seek(0)
            raise SystemExit(errors.read())
    result = json.loads(line) | {"process_seconds": seconds}
    shown = {key: round(value, 2) for key, value in result.items() if isinstance(value, float)}
    label = [side, function, job.get("label", ""), job.get("method", "")]
    print(*label, shown, file=sys.stderr, flush=True)
    return result


def work(side: str, function: str) -> None:
    """Run as the child of `measure`: read the job from stdin and print the result."""
    module = importlib.import_module(f"benchmarks.{side}")
    result = getattr(module, function)(json.loads(input()))
    status = Path("/proc/self/status").read_text().splitlines()
    peak = next(line for line in status if line.startswith("VmHWM"))
    print(json.dumps(result | {"megabytes": int(peak.split()[1]) / 1024}), flush=True)


def best_product() -> float:
    """Return the FLOP/s of the fastest fp32 matrix product, through MKL or oneDNN."""
    import torch

    from benchmarks.ours import timed
    from minicl.core.models.matmul import product

    squares = [torch.randn(size, size) for size in (512, 1024, 2048)] * 8
    rates = []
    for x in squares:
        for multiply in (torch.matmul, product):
            rates.append(2 * len(x) ** 3 / timed(partial(multiply, x, x)))
    return max(rates)


def shuffled_examples(task: str, data: Path) -> list[Any]:
    from minicl.core.utils.seeds import shuffled
    from minicl.data.loading import DataOptions, find_task, load_task

    train = load_task(find_task(task, data), DataOptions()).train
    return [train[index] for index in shuffled(len(train), "speed")]


def first_answer_ratio(job: Job) -> float:
    """Return our time from process start to first answer over the peer's, best of three each."""
    times: dict[str, list[float]] = {"ours": [], "peer": []}
    for _ in range(3):
        for side in times:
            times[side].append(measure(side, "first_answer", job)["process_seconds"])
    return min(times["ours"]) / min(times["peer"])


def scaling_ratios(job: Job, examples: list[Any]) -> Iterator[tuple[str, float]]:
    """Yield the relative cost of more branches, privacy, more examples and more steps."""
    yield "GainLoRA step, 15 branches against 1", measure("ours", "branches", job)["ratio"]
    yield "peer's step, 15 active adapters against 1", measure("peer", "branches", job)["ratio"]
    yield "private step against a plain one", measure("ours", "privacy", job)["ratio"]
    texts = [(example.prompt, example.answers[0]) for example in examples[:64]]
    few = measure("ours", "scaling", job | {"texts": texts})
    many = measure("ours", "scaling", job | {"texts": texts * 10})
    yield "ten times the examples, time", many["seconds"] / few["seconds"]
    yield "ten times the examples, peak memory", many["megabytes"] / few["megabytes"]
    longer = measure("ours", "scaling", job | {"texts": texts, "epochs": 10})
    yield "peak memory after 20 steps against 2", longer["megabytes"] / few["megabytes"]


def compare(
    family: str, tasks: Sequence[str], is_full: bool, data: Path, scratch: Path
) -> dict[str, list[float]]:
    """Return each measurement's value on each task."""
    import torch

    from minicl import Learner, Task

    model, count = MODELS[family]
    learner = Learner(model, "olora", device="cpu")
    learner.learn(Task("any", train=[("Say yes.", "yes")]), epochs=1)
    # With B = 0, the check that both sides agree would say nothing about the adapters.
    for branches in learner.adapters.lora:
        branches.B.detach().normal_(std=0.002, generator=torch.Generator().manual_seed(0))
    learner.save(scratch / "run")
    learner.export_peft(scratch / "adapter")
    paths = {
        "model": str(learner.network.files.folder),
        "run": str(scratch / "run"),
        "adapter": str(scratch / "adapter"),
    }
    from minicl.data.tokenizing import ExampleTokenizer

    tokenizer = ExampleTokenizer(learner.network.vocabulary, learner.settings.tokenization)
    methods = ["olora"] if family == "T5" else ["olora", "gainlora_olora"]
    rows: dict[str, list[float]] = {}

    def note(name: str, value: float) -> None:
        rows.setdefault(f"{family} {name}", []).append(value)

    def note_speed(name: str, ours: Job, peer: Job) -> None:
        label = f"{name}, times the peer's speed"
        note(label, peer["seconds"] / ours["seconds"])
        note(f"{label} with sorted batches", peer["sorted_seconds"] / ours["seconds"])

    examples_by_task = {name: shuffled_examples(name, data) for name in tasks}
    for name, examples in examples_by_task.items():
        pairs = [list(map(list, pair)) for pair in tokenizer.encode(examples[:count], None)]
        job: Job = paths | {"label": f"{family} {name}", "pairs": pairs}

        ours = measure("ours", "inference", job)
        peer = measure("peer", "inference", job)
        gap = max(abs(mine - theirs) for mine, theirs in zip(ours["losses"], peer["losses"]))
        peer_answers = [tokenizer.tokenizer.decode(ids) for ids in peer["ids"]]
        if gap > 1e-4 or ours["answers"] != peer_answers:
            raise SystemExit(
                f"The two sides compute different things on {job['label']}; "
                f"the losses differ by {gap}."
            )
        note_speed("generation", ours, peer)

        peer = measure("peer", "training", job)
        for method in methods:
            ours = measure("ours", "training", job | {"method": method, "count_flops": is_full})
            note_speed(f"training, {method}", ours, peer)
            if method == "olora":
                memory = ours["megabytes"] / peer["megabytes"]
                note("training, peak memory against the peer's", memory)
                if is_full:
                    rate = ours["flops"] / ours["seconds"]
                    note("training, useful FLOP/s against the best product", rate / best_product())

        if name == tasks[0] and is_full:
            job |= {"prompt": examples[0].prompt, "pairs": pairs[:32]}
            note("time to the first answer, against the peer's", first_answer_ratio(job))
            if family == "T5":
                for label, ratio in scaling_ratios(job, examples):
                    note(label, ratio)
    return rows


def print_head(tasks: Sequence[str]) -> None:
    print(f"| measure | geometric mean | {' | '.join(tasks)} |")
    print("|---" * (len(tasks) + 2) + "|", flush=True)


def print_rows(rows: dict[str, list[float]], columns: int) -> None:
    for name, values in rows.items():
        cells = [f"{value:.2f}" for value in (geometric_mean(values), *values)]
        cells += [""] * (columns - len(values))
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
            rows = compare(family, flags.tasks, not flags.quick, flags.data, Path(scratch))
            print_rows(rows, len(flags.tasks))
    print(f"\nThe best product: {best_product() / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
