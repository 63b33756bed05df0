"""Choose the examples on which the best weights are selected."""

from ..core.messages import MiniclError, warn
from ..core.utils.seeds import sample
from .example import Example
from .task import Task

DEV_SHARE = 0.1
MOST_DEV = 200


def choose_dev(
    task: Task, seed: int, trust_dev: bool, is_private: bool
) -> tuple[list[Example], list[Example]]:
    """Return the examples to train on, and those on which the best weights are selected."""
    if task.dev and not task.dev_copies_test:
        return task.train, task.dev
    cause = (
        f"Task {task.name!r}: {'dev is a copy of test' if task.dev else 'there is no dev split'}"
    )
    if task.dev and trust_dev:
        warn(
            f"{cause}, and the best weights are chosen on it, as in the papers. "
            "That flatters the scores."
        )
        return task.train, task.dev
    if is_private:
        raise MiniclError(
            f"{cause}, and selection on a part of train is not private. Use --select last."
        )
    if len(task.train) < 2:
        raise MiniclError(
            f"{cause}, and train is too small to spare an example. Use --select last."
        )
    count = min(MOST_DEV, max(1, round(DEV_SHARE * len(task.train))))
    held = set(sample(len(task.train), count, seed, "dev"))
    warn(f"{cause}, so the best weights are chosen on {count} examples held out of train.")
    train = [example for index, example in enumerate(task.train) if index not in held]
    return train, [task.train[index] for index in sorted(held)]
