"""Label tasks that tiny random models can learn, and a command line for updating them."""

import json
import os
import random
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from routed_run import write
from tiny import read_lines, run_cli

from minicl import Learner

KEYWORDS = {"a": "cat", "the": "fox", "on": "dog", "over": "mat"}  # by label
# With these, a tiny model's branch learns the labels.
BRANCH = ["--epochs", 12, "--lr", 0.005, "--batch-size", 16, "--schedule", "linear"]
BRANCH += ["--targets", "all-linear"]


def rows(labels, count=20, seed=0, keywords=KEYWORDS):
    """`count` different texts for each of the labels, which are separated by spaces."""
    found = []
    for label in labels.split():
        rng, texts = random.Random(f"{label} {seed}"), {}
        while len(texts) < count:
            words = [keywords[label]] * 4 + rng.choices(["sat", "quick", "brown", "lazy"], k=3)
            texts[" ".join([*rng.sample(words, len(words)), keywords[label]])] = None
        found += [(text, label) for text in texts]
    return found


def sheet(path, content):
    return write(path, [("text", "label"), *content])


def folder(name, labels, count=20, seed=0):
    Path(name).mkdir()
    train = rows(labels, count, seed)
    sheet(f"{name}/train.csv", train)
    sheet(f"{name}/test.csv", [row for row in rows(labels, 10, seed + 100) if row not in train])
    return name


class Commands:
    """Runs train.py and eval.py on the run in `run/`."""

    def __init__(self, capsys):
        self.capsys = capsys

    def train(self, *flags, status=0, out="run"):
        return run_cli(self.capsys, "train", "--out", out, "--device", "cpu", *flags, status=status)

    def start(self, model, *flags, labels="a the", out="run"):
        if not Path("tickets").exists():
            folder("tickets", labels)
        first = ["--model", model, "--tasks", "tickets", "--max-target-length", 4]
        return self.train(*first, *flags, out=out)

    def into(self, content, *flags, status=0, name="more.csv", out="run"):
        more = ["--add", sheet(name, content), "--into", "tickets"]
        return self.train(*more, *flags, status=status, out=out)

    def eval(self, *flags, status=0, out="run"):
        return run_cli(self.capsys, "eval", out, *flags, status=status)

    def predict(self, content, *flags, out="run"):
        self.eval("--predict", sheet("new.csv", content), "--output", "out.jsonl", *flags, out=out)
        return read_lines("out.jsonl")

    def labels(self, content, *flags, out="run"):
        return [row["prediction"] for row in self.predict(content, *flags, out=out)]


@contextmanager
def copies_before_each_write(run):
    """Yield a list that gains a copy of the folder wherever a kill could have stopped the block.

    Every change to a run's folder is a rename or a removal.
    """
    copies = []

    def copying(real):
        def call(path, *arguments, **options):
            if os.path.exists(path):
                copies.append(shutil.copytree(run, Path(f"{run}.{len(copies)}")))
            return real(path, *arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", copying(os.replace))
        patch.setattr(Path, "unlink", copying(Path.unlink))
        yield copies


def results(out="run"):
    return json.loads(Path(out, "results.json").read_text())


def files(out="run"):
    return {path: path.read_bytes() for path in Path(out).rglob("*") if path.is_file()}


def stored(field="examples", out="run"):
    """The first task's stored rows, as (prompt, answer)."""
    history = Learner.load(out).run.history
    names = [getattr(delivery, field) for delivery in history.manifest.tasks[0].deliveries]
    return [(x.prompt, x.answers[0]) for name in names for x in history.store.get_examples(name)]
