"""Measure the CPU overhead of a training step, which is what limits a GPU.

    python -m benchmarks.host

The models have the full depth but tiny widths, and run on one thread.
"""

import random
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import peer
from benchmarks.ours import start_training, timed
from benchmarks.random_models import write_model
from minicl import Learner, Task
from minicl.core.models.tokens import Pair

T5 = {
    "d_model": 16,
    "d_kv": 8,
    "num_heads": 2,
    "d_ff": 32,
    "num_layers": 24,
    "decoder_start_token_id": 0,
}
LLAMA = {
    "hidden_size": 16,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "num_hidden_layers": 32,
}
CONFIGS: dict[str, Any] = {
    "T5, 24 + 24 layers": transformers.T5Config.from_dict(
        T5 | {"vocab_size": 256, "dropout_rate": 0.0}
    ),
    "LLaMA, 32 layers": transformers.LlamaConfig.from_dict(LLAMA | {"vocab_size": 256}),
}


class OperationCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **kwargs or {})


def operations(step: Callable[[], Any]) -> int:
    with OperationCounter() as counter:
        step()
    return counter.count


def steps(config: Any, folder: Path) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Return our step function and the peer's, each on one micro-batch of 8 examples.

    Ours is `gainlora_olora` on its second task, and the peer's is plain LoRA.
    """
    write_model(config, folder)
    rng = random.Random(0)
    pairs = []
    for _ in range(8):
        prompt = rng.choices(range(3, 256), k=rng.randint(8, 16))
        answer = rng.choices(range(3, 256), k=rng.randint(2, 4))
        pairs.append(Pair(prompt, answer))
    first = Task("first", train=[("a b", "c")])
    plain = Learner(folder, "seqlora", device="cpu")
    gated = Learner(folder, "gainlora_olora", device="cpu")
    for learner in (plain, gated):
        learner.learn(first, epochs=1)
    plain.export_peft(folder / "adapter")
    theirs = peer.Trainer(peer.load({"model": folder, "adapter": folder / "adapter"}))
    ours = start_training(gated, pairs)
    return ours.take_step, lambda: theirs.step(pairs)


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print("| model | ms a step | the peer's | ratio | operations | the peer's |")
    print("|---|---|---|---|---|---|")
    for name, config in CONFIGS.items():
        with tempfile.TemporaryDirectory() as scratch:
            sides = steps(config, Path(scratch))
            rounds = [[1000 * timed(step) for step in sides] for _ in range(33)]
            rounds = rounds[3:]  # the first are warm-up
            ours, theirs = map(median, zip(*rounds))
            counts = " | ".join(f"{operations(step):,}" for step in sides)
            ratio = median(a / b for a, b in rounds)
            print(f"| {name} | {ours:.0f} | {theirs:.0f} | {ratio:.2f} | {counts} |")


if __name__ == "__main__":
    main()
