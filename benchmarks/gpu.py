"""minicl against transformers + peft on one GPU with 80 GB or more, in bf16, at the paper's model sizes:

    python -m benchmarks.gpu

Nothing is downloaded. The weights are random, so nearly every answer runs to its limit of 50 tokens, and the examples
are random ids with the lengths of SuperNI's. It writes 15 GB to the temporary folder.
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
from minicl.models.packing import Pair

BATCH = 32
CONFIGS: dict[str, Any] = {
    "T5-large": transformers.T5Config(
        d_model=1024, d_ff=4096, num_layers=24, num_heads=16, decoder_start_token_id=0
    ),
    "Llama-2-7B": transformers.LlamaConfig(max_position_embeddings=4096),
}


class Shape(NamedTuple):
    """Examples in train, and in each of dev and test; then tokens, as T5 counts them."""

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
    shape, rng = SUPERNI1[task], random.Random(task)
    ids = partial(rng.choices, range(3, 256))
    prefix, lengths = (
        ids(k=shape.prefix),
        [round(rng.gauss(shape.prompt, shape.spread)) for _ in range(count)],
    )
    own = [max(1, min(length, 512) - shape.prefix) for length in lengths]
    return [
        Pair(prefix + ids(k=length), ids(k=rng.randint(1, min(50, 2 * shape.answer - 1))))
        for length in own
    ]


def seconds(work: Callable[[], Any]) -> float:
    """The better of two times, after which the first has warmed the kernels up."""
    return min(timed(work), timed(work))


def busy_share(work: Callable[[], Any], whole: float) -> float:
    """The kernels' time, of the `whole` that the work takes without the profiler."""
    if not torch.cuda.is_available():
        return float("nan")
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        timed(work)
    events = recorded.profiler.kineto_results.events()  # type: ignore[union-attr]
    return (
        sum(event.duration_ns() for event in events if event.device_type().name == "CUDA")
        / 1e9
        / whole
    )


def matrix_peak(device: str) -> float:
    """FLOP/s."""
    x = torch.randn((8192 if device == "cuda" else 256,) * 2, device=device, dtype=torch.bfloat16)
    return 20 * 2 * len(x) ** 3 / seconds(lambda: [x @ x for _ in range(20)])


def peer_step(model: Any, pairs: list[Any]) -> tuple[float, Callable[[], Any]]:
    """At its best micro-batch that fits."""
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
    gap = max(
        abs(mine / theirs - 1) for mine, theirs in zip(learner.network.nll(pairs, None), losses)
    )
    if not gap <= 0.02:  # bf16 keeps three digits, and the peer rounds its residual stream too
        raise SystemExit(f"The two sides compute different things: a loss is {gap:.1%} off.")


def answering(learner: Learner, pairs: list[Pair]) -> Callable[[], Any]:
    return partial(
        generate_ids, learner.network, pairs, None, GREEDY, learner.network.example_tokenizer
    )


def compare(folder: Path, options: dict[str, Any], count: int) -> Iterator[tuple[str, float]]:
    """Each measure's value, task after task."""
    plain, gated = (Learner(folder, method, **options) for method in ("olora", "gainlora_olora"))
    for learner in (plain, gated):
        learner.learn(Task("any", train=[("a b", "c")]), epochs=1)
    plain.export_peft(folder / "adapter")
    job = {
        "model": folder,
        "adapter": folder / "adapter",
        "device": options["device"],
        "dtype": torch.bfloat16,
    }
    other, peak = peer.load(job), matrix_peak(options["device"])
    work = {task: examples(task, count) for task in TASKS}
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
        in_order, _ = peer_step(
            other, sorted(pairs, key=lambda pair: len(pair.prompt) + len(pair.answer))
        )
        for method, trainer in trainers.items():
            trainer.pairs = pairs
            ours = seconds(trainer.take_step)
            yield f"training, {method}, examples/s", count / ours
            yield f"training, {method}, times the peer's speed", theirs / ours
            yield f"training, {method}, times the peer's speed with sorted batches", in_order / ours
            yield f"training, {method}, GPU busy", busy_share(trainer.take_step, ours)
            yield (
                f"training, {method}, useful FLOP/s against the matrix peak",
                useful_flops(trainer) / ours / peak,
            )


def paper_hours(folder: Path, options: dict[str, Any], count: int) -> float:
    """100 epochs a task. Dev is scored after every fifth, and test before the run and after each task since."""
    learner, total = Learner(folder, "gainlora_olora", **options), 0.0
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
    parser.add_argument(
        "--on", nargs="+", default=[], choices=("compile", "cuda_graphs", "flash_prefix")
    )
    parser.add_argument(
        "--tiny", action="store_true", help="tiny widths, to try this command without a GPU"
    )
    flags, started, has_gpu = parser.parse_args(), time.perf_counter(), torch.cuda.is_available()
    if not (has_gpu or flags.tiny):
        parser.error("torch sees no GPU")
    warnings.simplefilter("ignore")
    torch.backends.cuda.enable_cudnn_sdp(
        False
    )  # for the peer's sake: it compiles for each new shape
    options = {"device": "cuda" if has_gpu else "cpu", "precision": "bf16"} | dict.fromkeys(
        flags.on, True
    )
    configs, count = (
        (dict(zip(CONFIGS, host.CONFIGS.values())), 4) if flags.tiny else (CONFIGS, BATCH)
    )
    card = torch.cuda.get_device_name() if has_gpu else "no GPU"
    print(
        f"{card}, {matrix_peak(options['device']) / 1e12:.0f} TFLOP/s, torch {torch.__version__}\n"
    )
    print_head(TASKS)
    for name in [flags.only] if flags.only else CONFIGS:
        with tempfile.TemporaryDirectory() as scratch:
            write_model(configs[name], Path(scratch), options["device"], torch.bfloat16)
            rows: dict[str, list[float]] = {}
            for label, value in compare(Path(scratch), options, count):
                rows.setdefault(f"{name} {label}", []).append(value)
            if name == "T5-large":
                rows["T5-large on superni1, --preset paper, hours"] = [
                    paper_hours(Path(scratch), options, count)
                ]
            print_rows(rows, len(TASKS))
        gc.collect()
    print(f"\nThis took {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()
