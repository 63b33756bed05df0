"""From a file or a folder to a `Task`: its splits, its metric and its seeded samples."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..messages import MiniclError, warn
from ..utils.seeds import derive_seed, sample
from .benchmarks import METRIC_OF_LAYOUT, TRACE
from .options import DataOptions
from .paths import SUFFIXES, TaskNotFound, find_task, list_tasks, split_files, split_of, task_name
from .reading import read_split
from .task import Example, Task, are_labels, count_shared

__all__ = [
    "DataOptions",
    "TaskNotFound",
    "find_task",
    "list_tasks",
    "load_task",
    "task_name",
    "warn_about_overlap",
]

DEFAULTS = DataOptions()
HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 1000


def load_task(
    path: str | os.PathLike,
    options: DataOptions = DEFAULTS,
    *,
    need_train: bool = True,
    need_test: bool = True,
    name: str | None = None,
    **keywords: Any,
) -> Task:
    """A file, or a folder of splits. `keywords` are the fields of `DataOptions`.

    Without `need_train`, a folder's train file is not read, and a single file is all test. Without `need_test`,
    nothing is held out.
    """
    options = DataOptions.of(vars(options) | keywords)
    path = Path(path).expanduser()
    needed = "train" if need_train else "test"
    files = split_files(path, options.rules) if os.path.isdir(path) else {needed: path}
    if needed not in files:
        raise MiniclError(
            f"{path} has no {needed} file ({', '.join(SUFFIXES)}). "
            "Add one. If each file here is a task, give this folder as --data and the files' names as --tasks."
        )
    if not need_train:
        files.pop("train", None)
    name = name or task_name(path)
    home = (
        path.parent if path in files.values() and split_of(path) else path
    )  # one split keeps its task's layout
    first = read_split(files[needed], home, options)
    splits = {"train": [], "dev": [], "test": [], needed: first.examples}
    for split, file in files.items():
        found = first if split == needed else read_split(file, home, options, first.recipe)
        if found.lacks_answers:
            warn(
                f"{file} has no answers, so it is not scored. Label it after training, with eval.py --predict."
            )
        elif not found.examples and split != "dev":
            raise MiniclError(
                f"{file} has no examples: the {split} split of task {name!r} is empty."
            )
        elif found.examples and found.layout != first.layout:
            raise MiniclError(
                f"{file} and {files[needed]} are in different layouts, so their prompts would differ."
            )
        splits[split] = found.examples
    if not first.layout and options.rules > 1:
        splits["test"] = (
            [] if hides_labels(name, splits["train"], splits["test"]) else splits["test"]
        )
        if splits["dev"] and not splits["test"] and "test" in files:
            warn(f"Task {name!r} is scored on {files['dev'].name}, which has answers.")
            splits["test"], splits["dev"] = splits["dev"], []
    held_out = need_test and not splits["test"]
    if held_out:
        splits["train"], splits["test"] = hold_out(splits["train"], path, name, options.seed)
    metric = options.metric or METRIC_OF_LAYOUT.get(first.layout or "")
    if first.layout == "trace":
        metric = options.metric or TRACE[task_name(home)][1]
    task = Task(
        name, **splits, metric=metric, layout=first.layout, held_out=held_out, options=options
    )
    task.recipe, task.unused = asdict(first.recipe) if first.recipe else None, first.unused
    cut_down(task, options)
    return task


def hides_labels(name: str, train: list[Example], test: list[Example]) -> bool:
    """Whether the test answers are one placeholder, as GLUE's -1 is."""
    known, tested = (
        {answer for example in split for answer in example.answers} for split in (train, test)
    )
    if (
        not (known and tested)
        or known & tested
        or not (are_labels(train) or tested <= {"-1", "-1.0"})
    ):
        return False
    is_hidden = len(tested) == 1 and (len(test) > 1 or tested <= {"-1", "-1.0"})
    effect = (
        "They look like placeholders, and are not scored"
        if is_hidden
        else "Check that both spell them alike"
    )
    warn(
        f"Task {name!r}: no test label ({', '.join(sorted(tested)[:5]):.80}) occurs in train. {effect}."
    )
    return is_hidden


def hold_out(
    examples: list[Example], path: Path, name: str, seed: int
) -> tuple[list[Example], list[Example]]:
    # A repeated prompt, or a conversation, goes wholly to one side, or the test would reward remembering it.
    groups = list(dict.fromkeys(example.group for example in examples))
    if len(groups) < 2:
        raise MiniclError(
            f"{path} has one distinct prompt and no test file, so none can be held out. Add examples."
        )
    count = min(MOST_HELD_OUT, max(1, round(HELD_OUT_SHARE * len(groups))))
    held = {groups[index] for index in sample(len(groups), count, seed, "held out")}
    test = [example for example in examples if example.group in held]
    warn(
        f"Task {name!r} has no test file, so {len(test)} of its examples are held out for testing."
    )
    return [example for example in examples if example.group not in held], test


def cut_down(task: Task, options: DataOptions) -> None:
    def sampled(examples: list[Example], limit: int | None, purpose: str) -> list[Example]:
        return [examples[index] for index in sample(len(examples), limit, options.seed, purpose)]

    def with_one_reference(example: Example) -> Example:
        # Drawn by the prompt, so that it depends on neither the split nor the sample.
        index = derive_seed(options.seed, "reference", example.prompt) % len(example.answers)
        return replace(example, answers=(example.answers[index],))

    task.train = sampled(task.train, options.max_train, "train sample")
    test = sampled(task.test, options.max_test, "test sample")
    dev = sampled(task.dev, options.max_test, "test sample")
    if task.dev_copies_test and (len(test), len(dev)) != (len(task.test), len(task.dev)):
        dev = list(test)  # two samples of a reordered copy would hide that it is one
    if options.one_reference:
        test, dev = list(map(with_one_reference, test)), list(map(with_one_reference, dev))
    task.test, task.dev = test, dev


def warn_about_overlap(task: Task) -> None:
    if shared := count_shared(task.test, task.train):
        warn(
            f"Task {task.name!r}: {shared} of {len(task.test)} test prompts are also in train, which flatters scores."
        )
