"""A task made ready for training: checked, tokenised, and with a dev split that selection may use."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from ..data.task import Example, Task
from ..data.tokenizing import ExampleTokenizer
from ..messages import MiniclError, warn
from ..models.packing import Pair
from ..settings import Training
from ..utils.seeds import sample

DEV_SHARE = 0.1
MOST_DEV = 200


@dataclass
class PreparedTask:
    name: str
    tasks: list[Task]  # only `joint` has several
    training: Training
    tokenizer: ExampleTokenizer  # with the task's own settings
    train: list[Pair]
    dev: list[Pair]  # empty unless the best weights are selected
    dev_examples: list[tuple[Task, Example]]
    is_more: bool = False  # more data for a task that was learned
    data: str | None = None  # what tells that data from other data

    def dev_score(self, answers: Sequence[str]) -> float:
        return fmean(
            task.score(example, answer)
            for (task, example), answer in zip(self.dev_examples, answers)
        )


def prepare(task: Task, training: Training, tokenizer: ExampleTokenizer) -> PreparedTask:
    task = tokenizer.scorable(task)
    train, dev = task.require("train"), list[Example]()
    is_private = training.dp_epsilon is not None
    if is_private and task.held_out:
        raise MiniclError(
            f"Task {task.name!r} has no test file, and a held-out part of private data would be scored and saved "
            "outside the privacy budget. Give it a test file that is not private."
        )
    is_bare = tokenizer.context_length and not task.layout and not tokenizer.turns_of(train[0])
    if is_bare and not is_private and all(example.prompt.endswith(" ") for example in train):
        warn(
            f"Task {task.name!r}: the prompts end in a space, which this model reads as a token of its own, where it "
            "expects the space to begin the answer. End the template without it."
        )
    if training.select == "best":
        train, dev = choose_dev(
            task, training, tokenizer.settings.seed if task.data_seed is None else task.data_seed
        )
    pairs = tokenizer.encode(train, None if is_private else f"Task {task.name!r}, train")
    dev_pairs = tokenizer.encode(dev, f"Task {task.name!r}, dev", answers=False)
    return PreparedTask(
        task.name,
        [task],
        training,
        tokenizer,
        pairs,
        dev_pairs,
        [(task, example) for example in dev],
    )


def choose_dev(task: Task, training: Training, seed: int) -> tuple[list[Example], list[Example]]:
    if task.dev and not task.dev_copies_test:
        return task.train, task.dev
    cause = f"Task {task.name!r}: " + (
        "dev is a copy of test" if task.dev else "there is no dev split"
    )
    if task.dev and training.trust_dev:
        warn(
            f"{cause}, and the best weights are chosen on it, as in the papers. That flatters the scores."
        )
        return task.train, task.dev
    if training.dp_epsilon is not None:
        raise MiniclError(
            f"{cause}, and selection on a part of train is not private. Use --select last."
        )
    if len(task.train) < 2:
        raise MiniclError(
            f"{cause}, and train is too small to spare an example. Use --select last."
        )
    count = min(MOST_DEV, max(1, round(DEV_SHARE * len(task.train))))
    held = sample(len(task.train), count, seed, "dev")
    warn(f"{cause}, so the best weights are chosen on {count} examples held out of train.")
    return [task.train[i] for i in sorted(set(range(len(task.train))) - set(held))], [
        task.train[i] for i in held
    ]


def join(parts: Sequence[PreparedTask]) -> PreparedTask:
    """All tasks as one."""
    joint = PreparedTask("joint", [], parts[0].training, parts[0].tokenizer, [], [], [])
    for part in parts:
        joint.tasks += part.tasks
        joint.train += part.train
        joint.dev += part.dev
        joint.dev_examples += part.dev_examples
    return joint
