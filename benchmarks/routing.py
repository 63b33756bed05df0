"""The error rates of routed_lora's router. It needs no training, so this takes a minute.

python -m benchmarks.routing BENCHMARK_FOLDER [--model ID] [--on-train]
"""

import argparse
import warnings
from functools import cache
from pathlib import Path
from statistics import fmean

import torch

from minicl import Learner
from minicl.data.benchmarks import ORDERS
from minicl.data.loading import TaskNotFound, find_task, load_task
from minicl.data.task import Example, Task
from minicl.training.passes import task_data

HEAD = [
    "learned",
    "prompts",
    "right branch",
    "wrong branch",
    "sent to the base model",
    "foreign given a branch",
]
CASES = {
    "with instructions": (False, False),
    "bare": (True, False),
    "bare, `--keep-base`": (True, True),
}


@cache
def load_order(order: str, data: Path, bare: bool, on_train: bool) -> list[Task]:
    """With `on_train`, a fifth of train stands for test, for choosing rules."""
    tasks = []
    for name in ORDERS[order]:
        try:
            task = load_task(
                find_task(name, data),
                template="{input}" if bare else None,
                max_train=500,
                max_test=200,
            )
        except TaskNotFound:
            continue  # the table says how many there were
        if on_train:
            task.train, task.test = (
                [x for place, x in enumerate(task.train) if place % 5],
                task.train[::5],
            )
        tasks.append(task)
    return tasks


def routing_row(
    model: str, data: Path, order: str, other: str, case: str, on_train: bool
) -> list[str]:
    """Learns `order`. Test prompts of `other` are foreign: all of its tasks, or those that --keep-base did not see."""
    bare, keeps_base = CASES[case]
    learner, tasks = (
        Learner(model, "routed_lora", device="cpu"),
        load_order(order, data, bare, on_train),
    )
    network, foreign = learner.network, load_order(other, data, bare, on_train)
    if keeps_base:
        learner.keep_base([example for task in foreign[::2] for example in task.train])
        foreign = foreign[1::2]
    for index, task in enumerate(tasks):
        learner.adapters.open_task(
            task_data(network, network.example_tokenizer.encode(task.train, None), index)
        )

    def routes(examples: list[Example]) -> torch.Tensor:
        gates = learner.gates(examples)
        return torch.where(gates.any(1), gates.argmax(1), -1)

    own = [routes(task.test) for task in tasks]
    shares = [
        [chosen == index for index, chosen in enumerate(own)],
        [(chosen != index) & (chosen >= 0) for index, chosen in enumerate(own)],
        [chosen < 0 for chosen in own],
        [routes(task.test) >= 0 for task in foreign],
    ]
    means = [100 * fmean(each.double().mean() for each in per_task) for per_task in shares]
    return [f"`{order}`, {len(tasks)} tasks", case, *(f"{mean:.1f}%" for mean in means)]


def routing_rows(model: str, data: Path, on_train: bool = False) -> list[list[str]]:
    pairs = (("superni1", "long3"), ("long3", "superni1"))
    return [routing_row(model, data, *pair, case, on_train) for pair in pairs for case in CASES]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--on-train", action="store_true")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    for row in (HEAD, *routing_rows(given.model, given.data, given.on_train)):
        print(f"| {' | '.join(row)} |")
