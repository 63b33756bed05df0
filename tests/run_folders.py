"""Reading run folders, and interrupting the runs that write them."""

import json
from pathlib import Path

from tiny import make_pairs

from minicl import Learner
from minicl.core.training.trainer import Trainer

SAVED_RUNS = Path(__file__).parent / "saved_runs"


def before_step(monkeypatch, task, step, action):
    real = Trainer.take_step

    def take_step(self):
        if (self.name, self.at.step + 1) == (task, step):
            monkeypatch.setattr(Trainer, "take_step", real)
            action(self)
        return real(self)

    monkeypatch.setattr(Trainer, "take_step", take_step)


def sheet(path, name, columns=("input", "output"), count=20, seed=3):
    path.write_text("\n".join(",".join(row) for row in [columns, *make_pairs(name, count, seed)]))
    return path


def results(run):
    return json.loads((run / "results.json").read_text())


def state(run, **options):
    return Learner.load(run, **options).adapters.state_dict()
