"""Compare minicl with transformers + peft on one GPU, in bf16 and with default flags.

    python -m benchmarks.gpu

It needs 80 GB of GPU memory, and writes 15 GB to the temporary folder. Nothing is downloaded. The
weights are random, so nearly every answer reaches the limit of 50 tokens. The examples are random
token ids with the lengths of SuperNI's, and every step has a new batch. If Liger Kernel is
installed, the decoders are also compared with peft on it.

Steps are timed as part of the papers' 100 epochs on 1,000 examples, which minicl compiles. No
measurement starts after 7 minutes; use --only for a model that is left out.
"""

import argparse
import gc
import logging
import random
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import transformers
from transformers.models.llama import modeling_llama

from benchmarks import gpu_commands, host, peer
from benchmarks.ours import start_training, timed
from benchmarks.random_models import write_model
from minicl import Learner, Task
from minicl.core import Decoding
from minicl.core.generation.choices import mean_losses
from minicl.core.generation.generate import generate
from minicl.core.models.tokens import Pair

CONFIGS: dict[str, Any] = {
    "T5-large": transformers.T5Config(
        d_model=1024, d_ff=4096, num_layers=24, num_heads=16, decoder_start_token_id=0
    ),
    "Llama-2-7B": transformers.LlamaConfig(max_position_embeddings=4096),
    "Llama-3.2-1B": transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    ),
}
FIRST_STEPS, FIRST_SECONDS = 24, 4  # whichever ends first. They include the captures.
TIMED_STEPS = 7
LAST_START = 420  # seconds
FLAGS = ("compile", "cuda_graphs", "no_triton")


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


def free_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peak() -> str:
    """Return the peak memory. Only the reserved one has the unused blocks of a graph."""
    if not torch.cuda.is_available():
        return "-"
    tensors, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return f"{tensors / 2**30:.1f} GiB ({reserved / 2**30:.1f} reserved)"


def peer_step(model: Any, batches: Iterator[list[Pair]]) -> float:
    """Return the seconds of a step with the peer's fastest micro-batch size that fits."""
    first, found = next(batches), []
    for size in (8, 16, 32):
        trainer = peer.Trainer(model, size)
        try:
            timed(partial(trainer.step, first))  # to warm up
            found.append((timed(partial(trainer.step, first)), size))
        except torch.OutOfMemoryError:
            break
    model.zero_grad()
    free_memory()
    trainer = peer.Trainer(model, min(found)[1] if found else 4)
    return median(timed(partial(trainer.step, next(batches))) for _ in range(TIMED_STEPS))


class Comparison:
    """The measurements of one model. Only one side is in memory at a time."""

    def __init__(self, name: str, folder: Path, flags: argparse.Namespace) -> None:
        self.name, self.folder, self.tasks = name, folder, flags.tasks
        self.label = f"a tiny {name}" if flags.tiny else name
        self.batch_size, self.count = (2, 20) if flags.tiny else (32, 1000)
        self.examples = {task: examples(task, self.count) for task in self.tasks}
        self.options = {"device": flags.device, "precision": "bf16", "quantize": flags.quantize}
        self.options |= {name: x for name in FLAGS if (x := getattr(flags, name)) is not None}
        first, last = self.examples[self.tasks[0]], self.examples[self.tasks[-1]]
        size = self.batch_size
        self.prompts = {  # two batches of each, of which the second is timed
            f"{size} prompts of {self.tasks[0]}": [first[:size], first[size : 2 * size]],
            f"1 prompt of {self.tasks[0]}": [first[:1], first[1:2]],
            f"{size} prompts of {self.tasks[-1]}": [last[:size], last[size : 2 * size]],
        }
        self.probe = first[:4]
        self.peers: dict[str, dict[str, float]] = {}  # seconds, by work and then by peer

    def report(self, what: str, figure: str) -> None:
        print(f"| {self.label} | {what} | {figure} |", flush=True)

    def report_time(self, side: str, work: str, seconds: float) -> None:
        peers = self.peers.setdefault(work, {})
        ratios = [
            f"{theirs / seconds:.1f} times as fast as {name}" for name, theirs in peers.items()
        ]
        self.report(f"{side}: {work}", ", ".join([f"{seconds:.3f} s", peak(), *ratios]))
        if side.startswith("peft"):
            peers[side] = seconds

    def save_run(self) -> list[float]:
        """Write a run and its adapter, and return its losses on some examples."""
        learner = Learner(self.folder, "olora", **self.options)
        learner.learn(Task("any", train=[("a b", "c")]), epochs=1)
        learner.save(self.folder / "run")
        learner.export_peft(self.folder / "adapter")
        return mean_losses(learner.network, self.probe)

    def measure_peer(self, our_losses: list[float], uses_liger: bool) -> None:
        side = "peft with Liger Kernel" if uses_liger else "peft"
        job = {"model": self.folder, "adapter": self.folder / "adapter", "dtype": torch.bfloat16}
        model = peer.load(job | self.options)
        if uses_liger:
            from liger_kernel.transformers import apply_liger_kernel_to_llama

            apply_liger_kernel_to_llama(model=model.get_base_model())
        with torch.no_grad():
            losses = [peer.loss_of(model, [pair]).item() for pair in self.probe]
        gap = max(abs(ours / theirs - 1) for ours, theirs in zip(our_losses, losses))
        if not gap <= 0.02:  # bf16 keeps three digits, and the peer rounds its residual stream too
            raise SystemExit(
                f"minicl and {side} compute different things: a loss is {gap:.1%} off."
            )

        for work, batches in {} if uses_liger else self.prompts.items():
            free_memory()
            first, second = ([pair.prompt for pair in batch] for batch in batches)
            peer.answers_of(model, first, new_tokens=4)
            self.report_time(side, work, timed(partial(peer.answers_of, model, second)))
        for task, pairs in self.examples.items():
            starts = range(0, len(pairs), self.batch_size)
            batches = (sorted(pairs[x : x + self.batch_size], key=length_of) for x in starts)
            self.report_time(side, f"a step on {task}", peer_step(model, batches))

    def measure_generation(self) -> None:
        started = time.perf_counter()
        network = Learner.load(self.folder / "run", **self.options).network
        self.report("minicl: opening the run again", f"{time.perf_counter() - started:.1f} s")
        decoding = Decoding(max_new_tokens=network.settings.tokenization.longest_answer)

        def answer(pairs: list[Pair]) -> None:
            generate(network, [pair.prompt for pair in pairs], decoding)

        for work, batches in self.prompts.items():
            free_memory()
            first, second = (timed(partial(answer, batch)) for batch in batches)
            self.report(f"minicl: {work}, the first time", f"{first:.3f} s")
            self.report_time("minicl", work, second)
        self.report("minicl: fast paths in generation", paths_of(network))

    def measure_training(self, method: str) -> None:
        learner = Learner(self.folder, method, **self.options)
        for task, pairs in self.examples.items():
            learner.network.tuning.release()
            free_memory()
            started = time.perf_counter()
            trainer = start_training(learner, pairs, batch_size=self.batch_size)
            first = [timed(trainer.take_step)]  # which may compile
            while len(first) < FIRST_STEPS and sum(first[1:]) < FIRST_SECONDS:
                first.append(timed(trainer.take_step))
            work = f"setting up, and the first {len(first)} steps on {task}"
            self.report(f"{method}: {work}", f"{time.perf_counter() - started:.1f} s")
            seconds = median(timed(trainer.take_step) for _ in range(TIMED_STEPS))
            self.report_time(method, f"a step on {task}", seconds)
        self.report(f"{method}: fast paths", paths_of(learner.network))

    def measure_server(self) -> None:
        speed = gpu_commands.serving_speed(self.folder / "run", self.options)
        self.report("minicl serve, one client", f"{speed:.0f} tokens a second")

    def measure_command(self) -> None:
        rows = self.count // 4
        seconds = gpu_commands.train_seconds(self.folder, rows, self.options)
        self.report(f"train.py, gainlora_olora on two tasks of {rows} rows", f"{seconds:.0f} s")

    def measure_inflora(self) -> None:
        seconds, share = gpu_commands.decompositions(self.folder, self.count, self.options)
        figure = f"{seconds:.0f} s, of which {share:.0%} in decompositions"
        self.report(f"gainlora_inflora, one epoch on two tasks of {self.count} rows", figure)

    def measure(self, deadline: float) -> None:
        losses = self.save_run()
        parts: list[Callable[[], None]] = [partial(self.measure_peer, losses, False)]
        if find_spec("liger_kernel") and self.name != "T5-large" and torch.cuda.is_available():
            parts.append(partial(self.measure_peer, losses, True))
        parts += [self.measure_generation, partial(self.measure_training, "olora")]
        gated = partial(self.measure_training, "gainlora_olora")
        if self.name == "T5-large":
            parts += [gated, self.measure_command, self.measure_inflora]
        elif self.name == "Llama-2-7B":
            parts += [self.measure_server, gated]
        for part in parts:
            if time.perf_counter() > deadline:
                return self.report("the rest", "left out, for lack of time")
            with patch.dict(vars(modeling_llama)):  # which Liger Kernel changes
                free_memory()
                part()


def length_of(pair: Pair) -> int:
    return len(pair.prompt) + len(pair.answer)


def paths_of(network: Any) -> str:
    return ", ".join(sorted(network.tuning.fast.used)) or "none"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", choices=CONFIGS)
    parser.add_argument("--tasks", nargs="+", default=TASKS, choices=SUPERNI1)
    parser.add_argument("--quantize", choices=["nf4"], help="the baseline then uses bitsandbytes")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction)
    parser.add_argument("--cuda-graphs", action=argparse.BooleanOptionalAction)
    parser.add_argument("--no-triton", action="store_true", default=None)
    parser.add_argument(
        "--tiny", action="store_true", help="tiny models, to try this command without a GPU"
    )
    flags = parser.parse_args()
    started = time.perf_counter()
    has_gpu = torch.cuda.is_available()
    if not (has_gpu or flags.tiny):
        parser.error("torch sees no GPU")
    flags.device = "cuda" if has_gpu else "cpu"
    warnings.simplefilter("ignore")
    logging.getLogger("minicl").addHandler(logging.StreamHandler())  # for a fast path that fails
    # cuDNN's attention compiles for each new shape, which would slow the peer down.
    torch.backends.cuda.enable_cudnn_sdp(False)

    print(f"{torch.cuda.get_device_name() if has_gpu else 'No GPU'}, torch {torch.__version__}")
    print("Steps are those of a task of 100 epochs, and train.py takes its default of 6.\n")
    print("| model | work | time, and peak memory |\n|---|---|---|", flush=True)
    for name in [flags.only] if flags.only else CONFIGS:
        config = CONFIGS[name]
        if flags.tiny and config.is_encoder_decoder:
            config = transformers.T5Config(**host.T5 | {"num_layers": 2, "vocab_size": 256})
        elif flags.tiny:
            sizes = host.LLAMA | {"num_hidden_layers": 2, "vocab_size": 256}
            config = transformers.LlamaConfig(**sizes)
        free_memory()
        with tempfile.TemporaryDirectory() as scratch:
            write_model(config, Path(scratch), flags.device, torch.bfloat16)
            time.sleep(2)  # the hash of a file that was just written is not remembered
            Comparison(name, Path(scratch), flags).measure(started + LAST_START)
    print(f"\nThis took {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()
