"""What a training step costs the host, which is what limits a GPU: T5-large's depth with tiny widths, on one thread.

python -m benchmarks.host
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
from minicl.models.packing import Pair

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


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **kwargs or {})


def operations(step: Callable[[], Any]) -> int:
    with Counting() as counting:
        step()
    return counting.count


def steps(config: Any, folder: Path) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Ours is `gainlora_olora` on its second task, and the peer's is plain LoRA. Each is one micro-batch of 8."""
    write_model(config, folder)
    rng, first = random.Random(0), Task("first", train=[("a b", "c")])
    pairs = [
        [rng.choices(range(3, 256), k=rng.randint(*span)) for span in ((8, 16), (2, 4))]
        for _ in range(8)
    ]
    plain, gated = (
        Learner(folder, method, device="cpu") for method in ("seqlora", "gainlora_olora")
    )
    for learner in (plain, gated):
        learner.learn(first, epochs=1)
    plain.export_peft(folder / "adapter")
    other = peer.Trainer(peer.load({"model": folder, "adapter": folder / "adapter"}))
    return start_training(gated, [Pair(*pair) for pair in pairs]).take_step, lambda: other.step(
        pairs
    )


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(
        "| model | ms a step | the peer's | ratio | operations | the peer's |\n|---|---|---|---|---|---|"
    )
    for name, config in CONFIGS.items():
        with tempfile.TemporaryDirectory() as scratch:
            sides = steps(config, Path(scratch))
            rounds = [[1000 * timed(step) for step in sides] for _ in range(33)][3:]
            ours, theirs = map(median, zip(*rounds))
            counts = " | ".join(f"{operations(step):,}" for step in sides)
            print(
                f"| {name} | {ours:.0f} | {theirs:.0f} | {median(a / b for a, b in rounds):.2f} | {counts} |"
            )


if __name__ == "__main__":
    main()
