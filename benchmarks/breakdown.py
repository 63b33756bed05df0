"""Where the time of a training step goes, by kind of operation:

python -m benchmarks.breakdown --data FOLDER_WITH_THE_BENCHMARKS
"""

import argparse
import warnings
from collections import Counter
from pathlib import Path

from torch.profiler import profile

from benchmarks.ours import start_training, timed
from benchmarks.speed import MODELS, TASKS, shuffled_examples
from minicl import Learner

# An operation's own time goes to the first kind that names a part of its name.
KINDS = {
    "the weights' and branches' products": ("mkldnn::", "aten::mm", "aten::addmm"),
    "attention's products or fused kernel": ("aten::bmm", "flash_attention"),
    "drawing dropout masks": ("_Dropout", "_DroppedAttention"),
    "copies, casts, padding": ("copy_", "aten::cat", "index", "fill_", "roll"),
    "softmax, norms, activations, sums": ("aten::",),
}
REST = "Python, autograd, allocation"


def shares(model: str, task: str, data: Path) -> dict[str, float]:
    learner = Learner(model, "olora", device="cpu")
    pairs = learner.network.example_tokenizer.encode(shuffled_examples(task, data)[:32], None)
    trainer, times = start_training(learner, pairs), Counter[str]()
    trainer.compute_gradient(pairs[:8])  # warm-up
    with profile() as recorded:
        seconds = timed(trainer.take_step)
    for event in recorded.key_averages():
        kind = next(
            (kind for kind, parts in KINDS.items() if any(part in event.key for part in parts)),
            REST,
        )
        times[REST if event.key.endswith("Backward") else kind] += event.self_cpu_time_total / 1e6
    found = {kind: times[kind] / seconds for kind in KINDS}
    return found | {REST: 1 - sum(found.values())}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    warnings.simplefilter("ignore")
    columns = {
        f"{name}, {task}": shares(MODELS[name][0], task, data)
        for name in MODELS
        for task in TASKS[:2]
    }
    print(f"| share of a step | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for kind in (*KINDS, REST):
        print(f"| {kind} | {' | '.join(f'{column[kind]:.0%}' for column in columns.values())} |")


if __name__ == "__main__":
    main()
