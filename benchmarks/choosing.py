"""Scores settings on a part of train, which is how defaults are chosen. No test split is read into a score.

python -m benchmarks.choosing FOUR_TASK_FOLDER ewc ewc_lambda=100 ewc_lambda=10000
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

from minicl import Learner, Task
from minicl.data.loading import find_task, load_task

TASKS = ("task363", "task1510", "task875", "task591")
HELD_OUT = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("method")
    parser.add_argument("settings", nargs="+", metavar="NAME=VALUE")
    given = parser.parse_args()
    whole = [load_task(find_task(name, given.data)) for name in TASKS]
    tasks = [Task(task.name, task.train[HELD_OUT:], task.train[:HELD_OUT], metric=task.metric) for task in whole]
    for setting in given.settings:
        name, _, value = setting.partition("=")
        learner, when_learned = Learner("google-t5/t5-small", given.method, seed=42, **{name: json.loads(value)}), []
        for task in tasks:
            learner.learn(task, epochs=3, batch_size=16, lr=3e-3)
            when_learned.append(round(learner.evaluate(task), 1))
        final = [round(learner.evaluate(task), 1) for task in tasks]
        print(f"{setting}: when learned {when_learned}, final {final}, AP {fmean(final):.1f}", flush=True)


if __name__ == "__main__":
    main()
