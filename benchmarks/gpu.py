"""Compare minicl with transformers + peft on one GPU, in bf16, at the paper's model sizes.

    python -m benchmarks.gpu

It needs 80 GB of GPU memory, and writes 15 GB to the temporary folder. Nothing is downloaded. The
weights are random, so nearly every answer reaches the limit of 50 tokens. The examples are random
token ids with the lengths of SuperNI's.
"""

import argparse
import gc
import random
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch.profiler import ProfilerActivity, profile

from benchmarks import host, peer
from benchmarks.ours import start_training, timed, useful_flops
from benchmarks.random_models import write_model
from benchmarks.speed import print_head, print_rows
from minicl import Learner, Task
from minicl.generation.generate import GREEDY, generate_ids
from minicl.models.tokens import Pair

BATCH = 32
CONFIGS: dict[str, Any] = {
    "T5-large": transformers.T5Config(
        d_model=1024, d_ff=4096, num_layers=24, num_heads=16, decoder_start_token_id=0
    ),
    "Llama-2-7B": transformers.LlamaConfig(max_position_embeddings=4096),
}


class Shape(NamedTuple):
    """A task's numbers of examples (dev is as large as test), and its lengths in T5 tokens."""

    train: int
    test: int
    prefix: int
    prompt: int
    spread: int
    answer: int


SUPERNI1 = {
    "task1572": Shape(160, 20, 71, 226, 104, 28),
    "task363": Shape(1000, 100, 61, 93, 13, 3),
    "task1290": Shape(1000, 100, 34, 392, 135, 30),
    "task181": Shape(338, 43, 192, 231, 20, 5),
    "task002": Shape(1000, 100, 64, 492, 41, 5),
    "task1510": Shape(1000, 100, 129, 141, 2, 6),
    "task639": Shape(142, 18, 43, 65, 10, 18),
    "task1729": Shape(1000, 100, 79, 247, 66, 14),
    "task073": Shape(975, 100, 119, 168, 8, 2),
    "task1590": Shape(126, 16, 92, 281, 89, 26),
    "task748": Shape(1000, 100, 107, 180, 15, 24),
    "task511": Shape(1000, 100, 66, 429, 105, 29),
    "task591": Shape(1000, 100, 26, 47, 7, 4),
    "task1687": Shape(1000, 100, 51, 78, 12, 2),
    "task875": Shape(1000, 100, 74, 103, 14, 2),
}
TASKS = ("task363", "task1572", "task1290")


def examples(task: str, count: int) -> list[Any]:
    shape = SUPERNI1[task]
    rng = random.Random(task)
    random_ids = partial(rng.choices, range(3, 256))
    prefix = random_ids(k=shape.prefix)
    lengths = [round(rng.gauss(shape.prompt, shape.spread)) for _ in range(count)]
    pairs = []
    for length in lengths:
        prompt = prefix + random_ids(k=max(1, min(length, 512) - shape.prefix))
        answer = random_ids(k=rng.randint(1, min(50, 2 * shape.answer - 1)))
        pairs.append(Pair(prompt, answer))
    return pairs


def seconds(work: Callable[[], Any]) -> float:
    """Return the shorter of two timings. The first run also warms up the kernels."""
    return min(timed(work), timed(work))


def busy_share(work: Callable[[], Any], wall_seconds: float) -> float:
    """Return the kernels' time as a fraction of `wall_seconds`, the time without the profiler."""
    if not torch.cuda.is_available():
        return float("nan")
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        timed(work)
    events = recorded.profiler.kineto_results.events()  # type: ignore[union-attr]
    kernels = [event for event in events if event.device_type().name == "CUDA"]
    return sum(kernel.duration_ns() for kernel in kernels) / 1e9 / wall_seconds


def matrix_peak(device: str) -> float:
    """Return the FLOP/s of a large bf16 matrix product."""
    size = 8192 if device == "cuda" else 256
    x = torch.randn(size, size, device=device, dtype=torch.bfloat16)
    return 20 * 2 * len(x) ** 3 / seconds(lambda: [x @ x for _ in range(20)])


def peer_step(model: Any, pairs: list[Any]) -> tuple[float, Callable[[], Any]]:
    """Return the time and the step function of the peer's fastest micro-batch size that fits."""
    steps = []
    for size in (4, 8, 16, 32):
        step = partial(peer.Trainer(model, size).step, pairs)
        try:
            steps.append((seconds(step), step))
        except torch.OutOfMemoryError:
            break
    model.zero_grad()
    gc.collect()
    return min(steps, key=lambda found: found[0])


def check_agreement(learner: Learner, other: Any, pairs: list[Any]) -> None:
    with torch.no_grad():
        losses = [peer.loss_of(other, [pair]).item() for pair in pairs]
    our_losses = learner.network.nll(pairs, None)
    gap = max(abs(ours / theirs - 1) for ours, theirs in zip(our_losses, losses))
    if not gap <= 0.02:  # bf16 keeps three digits, and the peer rounds its residual stream too
        raise SystemExit(f"The two sides compute different things: a loss is {gap:.1%} off.")


def answering(learner: Learner, pairs: list[Pair]) -> Callable[[], Any]:
    network = learner.network
    return partial(generate_ids, network, pairs, None, GREEDY, network.example_tokenizer)


def compare(
    folder: Path, options: dict[str, Any], tasks: list[str], count: int
) -> Iterator[tuple[str, float]]:
    """Yield the name and value of each measurement, for one task after another."""
    plain = Learner(folder, "olora", **options)
    gated = Learner(folder, "gainlora_olora", **options)
    for learner in (plain, gated):
        learner.learn(Task("any", train=[("a b", "c")]), epochs=1)
    plain.export_peft(folder / "adapter")
    job = {
        "model": folder,
        "adapter": folder / "adapter",
        "device": options["device"],
        "dtype": torch.bfloat16,
        "quantize": options.get("quantize"),
    }
    other = peer.load(job)
    peak = matrix_peak(options["device"])
    work = {task: examples(task, count) for task in tasks}
    for pairs in work.values():
        check_agreement(plain, other, pairs[:4])
        ours = seconds(answering(plain, pairs))
        theirs = seconds(partial(peer.answers_of, other, [pair.prompt for pair in pairs]))
        yield "generation, times the peer's speed", theirs / ours
        yield "generation, GPU busy", busy_share(answering(plain, pairs), ours)
    trainers = {
        "olora": start_training(plain, pairs),
        "gainlora_olora": start_training(gated, pairs),
    }
    for pairs in work.values():
        theirs, step = peer_step(other, pairs)
        yield "training, the peer, GPU busy", busy_share(step, theirs)
        by_length = sorted(pairs, key=lambda pair: len(pair.prompt) + len(pair.answer))
        in_order, _ = peer_step(other, by_length)
        for method, trainer in trainers.items():
            trainer.pairs = pairs
            ours = seconds(trainer.take_step)
            yield f"training, {method}, examples/s", count / ours
            yield f"training, {method}, times the peer's speed", theirs / ours
            yield f"training, {method}, times the peer's speed with sorted batches", in_order / ours
            yield f"training, {method}, GPU busy", busy_share(trainer.take_step, ours)
            utilisation = useful_flops(trainer) / ours / peak
            yield f"training, {method}, useful FLOP/s against the matrix peak", utilisation


def paper_hours(folder: Path, options: dict[str, Any], count: int) -> float:
    """Estimate the hours that the paper's protocol takes, with 100 epochs per task.

    A task's dev split is scored after every fifth epoch. Its test split is scored before the run,
    after the task itself and after each later task.
    """
    learner = Learner(folder, "gainlora_olora", **options)
    total = 0.0
    for number, (task, shape) in enumerate(SUPERNI1.items()):
        trainer = start_training(learner, examples(task, count))
        total += 100 * shape.train / count * seconds(trainer.take_step)
        scoring = timed(answering(learner, examples(task, shape.test * count // BATCH)))
        total += (20 + 1 + len(SUPERNI1) - number) * scoring
    return total / 3600


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", choices=CONFIGS)
    parser.add_argument("--tasks", nargs="+", default=TASKS, choices=SUPERNI1)
    parser.add_argument("--quantize", choices=["nf4"], help="the baseline then uses bitsandbytes")
    parser.add_argument(
        "--on", nargs="+", default=[], choices=("compile", "cuda_graphs", "flash_prefix")
    )
    parser.add_argument(
        "--tiny", action="store_true", help="tiny widths, to try this command without a GPU"
    )
    flags = parser.parse_args()
    started = time.perf_counter()
    has_gpu = torch.cuda.is_available()
    if not (has_gpu or flags.tiny):
        parser.error("torch sees no GPU")
    warnings.simplefilter("ignore")
    # cuDNN's attention compiles for each new shape, which would slow the peer down.
    torch.backends.cuda.enable_cudnn_sdp(False)
    device = "cuda" if has_gpu else "cpu"
    options = {"device": device, "precision": "bf16", "quantize": flags.quantize}
    options |= dict.fromkeys(flags.on, True)
    configs, count = CONFIGS, BATCH
    if flags.tiny:
        configs, count = dict(zip(CONFIGS, host.CONFIGS.values())), 4

    card = torch.cuda.get_device_name() if has_gpu else "no GPU"
    print(f"{card}, {matrix_peak(device) / 1e12:.0f} TFLOP/s, torch {torch.__version__}\n")
    print_head(flags.tasks)
    for name in [flags.only] if flags.only else CONFIGS:
        with tempfile.TemporaryDirectory() as scratch:
            write_model(configs[name], Path(scratch), device, torch.bfloat16)
            rows: dict[str, list[float]] = {}
            for label, value in compare(Path(scratch), options, flags.tasks, count):
                rows.setdefault(f"{name} {label}", []).append(value)
            if name == "T5-large":
                hours = paper_hours(Path(scratch), options, count)
                rows["T5-large on superni1, --preset paper, hours"] = [hours]
            print_rows(rows, len(flags.tasks))
        gc.collect()
    print(f"\nThis took {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()
