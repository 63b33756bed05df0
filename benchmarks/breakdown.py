"""Break down the time of a training step by kind of operation.

python -m benchmarks.breakdown --data FOLDER_WITH_THE_BENCHMARKS
"""

import argparse
import warnings
from collections import defaultdict
from pathlib import Path

from torch.profiler import profile

from benchmarks.ours import start_training, timed
from benchmarks.speed import MODELS, TASKS, shuffled_examples
from minicl import Learner
from minicl.data.tokenizing import ExampleTokenizer

# An operation belongs to the first kind that lists a substring of its name.
KINDS = {
    "the weights' and branches' products": ("mkldnn::", "aten::mm", "aten::addmm"),
    "attention's products or fused kernel": ("aten::bmm", "flash_attention"),
    "drawing dropout masks": ("_Dropout", "_DroppedAttention"),
    "copies, casts, padding": ("copy_", "aten::cat", "index", "fill_", "roll"),
    "softmax, norms, activations, sums": ("aten::",),
}
REST = "Python, autograd, allocation"


def kind_of(operation: str) -> str:
    if operation.endswith("Backward"):
        return REST
    for kind, substrings in KINDS.items():
        if any(substring in operation for substring in substrings):
            return kind
    return REST


def shares(model: str, task: str, data: Path) -> dict[str, float]:
    """Profile one step, and return the fraction of its time spent in each kind of operation."""
    learner = Learner(model, "olora", device="cpu")
    pairs = ExampleTokenizer(learner.network.vocabulary, learner.settings.tokenization).encode(
        shuffled_examples(task, data)[:32], None
    )
    trainer = start_training(learner, pairs)
    trainer.compute_gradient(pairs[:8])  # warm-up
    with profile() as recorded:
        seconds = timed(trainer.take_step)
    times: dict[str, float] = defaultdict(float)
    for event in recorded.key_averages():
        times[kind_of(event.key)] += event.self_cpu_time_total / 1e6
    fractions = {kind: times[kind] / seconds for kind in KINDS}
    return fractions | {REST: 1 - sum(fractions.values())}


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
    print(f"| share of a step | {' | '.join(columns)} |")
    print("|---" * (len(columns) + 1) + "|")
    for kind in (*KINDS, REST):
        cells = [f"{column[kind]:.0%}" for column in columns.values()]
        print(f"| {kind} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
