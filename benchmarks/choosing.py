"""Score settings on held-out training examples, to choose defaults and presets without test data.

python -m benchmarks.choosing four_tasks FOLDER ewc ewc_lambda=100 ewc_lambda=10000
python -m benchmarks.choosing long_sequence FOLDER routed_lora targets=all-linear,schedule=linear
"""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import Any

from minicl import Learner, Task
from minicl.data.loading import find_task, load_task
from minicl.settings import Training

# The model, the tasks, the number of examples held out from each, and the common settings.
SUITES: dict[str, tuple[str, str, int, dict[str, Any]]] = {
    "four_tasks": (
        "google-t5/t5-small",
        "task363 task1510 task875 task591",
        64,
        {"batch_size": 16, "lr": 3e-3},
    ),
    "long_sequence": (
        "google/flan-t5-small",
        "amazon mnli copa qqp agnews wic",
        144,
        {"precision": "bf16"},
    ),
}


def parse(setting: str) -> dict[str, Any]:
    values = {}
    for part in setting.split(","):
        name, value = part.split("=")
        values[name] = json.loads(value) if value[0].isdigit() else value
    return values


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("data", type=Path)
    parser.add_argument("method")
    parser.add_argument("settings", nargs="+", metavar="NAME=VALUE[,NAME=VALUE]")
    args = parser.parse_args()
    model, names, held_out, common = SUITES[args.suite]
    loaded = [load_task(find_task(name, args.data)) for name in names.split()]
    tasks = [
        Task(task.name, task.train[held_out:], task.train[:held_out], metric=task.metric)
        for task in loaded
    ]
    for setting in args.settings:
        values = {"seed": 42, "epochs": 3} | common | parse(setting)
        training = {name: values.pop(name) for name in vars(Training()) if name in values}
        learner = Learner(model, args.method, **values)
        for task in tasks:
            learner.learn(task, **training)
        final = [learner.evaluate(task) for task in tasks]
        rounded = [round(score, 1) for score in final]
        print(f"{setting}: {rounded}, AP {fmean(final):.1f}", flush=True)


if __name__ == "__main__":
    main()
