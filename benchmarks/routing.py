"""Measure the error rates of routed_lora's router. It needs no training.

python -m benchmarks.routing BENCHMARK_FOLDER [--model ID] [--on-train]

Each case prints one line of JSON.
"""

import argparse
import json
import warnings
from functools import cache
from pathlib import Path
from statistics import fmean

import torch

from minicl import Learner
from minicl.core.training.passes import task_data
from minicl.data.benchmarks.orders import ORDERS
from minicl.data.files.paths import TaskNotFound, find_task
from minicl.data.loading import load_task
from minicl.data.task import Example, Task
from minicl.data.tokenizing import ExampleTokenizer
from minicl.inference.router import choose_branches

from .features import ROUTES

# For each case: whether prompts have no instruction, and whether --keep-base is used.
CASES = {
    "with instructions": (False, False),
    "bare": (True, False),
    "bare, `--keep-base`": (True, True),
}


@cache
def load_order(order: str, data: Path, bare: bool, on_train: bool) -> list[Task]:
    """Load an order's tasks. With `on_train`, a fifth of train replaces test, for tuning."""
    template = "{input}" if bare else None
    tasks = []
    for name in ORDERS[order]:
        try:
            task = load_task(find_task(name, data), template=template, max_train=500, max_test=200)
        except TaskNotFound:
            continue  # the table shows how many tasks were found
        if on_train:
            task.test = task.train[::5]
            task.train = [example for index, example in enumerate(task.train) if index % 5]
        tasks.append(task)
    return tasks


def measure(model: str, data: Path, order: str, other: str, case: str, on_train: bool) -> dict:
    """Fit the router to the tasks of `order`, and return its error rates.

    The tasks of `other` supply the foreign prompts. With --keep-base, half of those tasks are
    shown to the router, and only the rest are tested.
    """
    bare, keeps_base = CASES[case]
    learner = Learner(model, "routed_lora", device="cpu")
    network = learner.network
    tokenizer = ExampleTokenizer(learner.network.vocabulary, learner.settings.tokenization)
    tasks = load_order(order, data, bare, on_train)
    foreign = load_order(other, data, bare, on_train)
    if keeps_base:
        learner.keep_base([example for task in foreign[::2] for example in task.train])
        foreign = foreign[1::2]
    for index, task in enumerate(tasks):
        pairs = tokenizer.encode(task.train, None)
        learner.adapters.open_task(task_data(network, pairs, index))

    def routes(examples: list[Example]) -> torch.Tensor:
        """Return each example's branch, or -1 for the base model."""
        pairs = tokenizer.encode(examples, None, answers=False)
        return torch.tensor(choose_branches(learner.run, [pair.prompt for pair in pairs]))

    own = [routes(task.test) for task in tasks]
    shares = [
        [chosen == index for index, chosen in enumerate(own)],
        [(chosen != index) & (chosen >= 0) for index, chosen in enumerate(own)],
        [chosen < 0 for chosen in own],
        [routes(task.test) >= 0 for task in foreign],
    ]
    means = [100 * fmean(each.double().mean() for each in per_task) for per_task in shares]
    figures = {"model": model, "order": order, "tasks": len(tasks), "case": case}
    return figures | dict(zip(ROUTES, means))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--on-train", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for orders in (("superni1", "long3"), ("long3", "superni1")):
        for case in CASES:
            figures = measure(args.model, args.data, *orders, case, args.on_train)
            print(json.dumps(figures), flush=True)
