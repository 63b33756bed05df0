"""A short run on an accelerator, to compare the fast paths with the plain ones."""

from contextlib import suppress

import pytest
from tiny import make_pairs, make_task

from minicl import Learner

KERNEL, GRAPHS = "triton_attention", "training_graphs"
PLAIN = {"cuda_graphs": False, "no_triton": True, "compile": False}
WITHOUT_GRAPHS = {"lwf", "migu", "finetune"}


class Stop(Exception):
    pass


class Run:
    """Two tasks of four steps. With `folder`, it is stopped in the second task, and resumed."""

    def __init__(self, model, method, folder=None, learn=None, tasks=("pets", "farm"), **options):
        self.make = (lambda: method) if isinstance(method, str) else method
        self.local = {"cuda_graphs": True} | options
        usual = {"precision": "fp32", "dropout": 0, "lora_rank": 2, "max_target_length": 4}
        self.learner = Learner(model, self.make(), **usual | self.local)
        self.training = {"epochs": 1, "batch_size": 2, "lr": 3e-3} | (learn or {})
        self.folder, self.losses, self.on_step = folder, [], lambda step: None
        if "base_kl" in self.training:
            self.learner.keep_base([prompt for prompt, _ in make_pairs("yard", 20)])
        self.tasks = tasks[:1] if method == "joint" else tasks

    def callback(self, event):
        if event["event"] == "step":
            self.losses += [event["loss"], event["penalty"]]
            self.on_step(event["step"])
            if self.folder and (len(self.learner.tasks), event["step"]) == (len(self.tasks) - 1, 1):
                self.learner.checkpoint(self.folder)
                raise Stop

    def train(self):
        for name in self.tasks:
            with suppress(Stop):
                self.learner.learn(make_task(name, 8), self.callback, **self.training)
        if self.folder:
            own = None if isinstance(self.make(), str) else self.make()
            self.learner = Learner.load(self.folder, resume=True, method=own, **self.local)
            self.learner.learn(make_task(name, 8), self.callback, **self.training)
        return self

    @property
    def paths(self):
        return [set(paths) for paths in self.learner.results()["fast_paths"]]

    def state(self):
        return self.learner.adapters.state_dict()


def assert_as_plain(run, model, method, learn=None, **options):
    plain = Run(model, method, learn=learn, tasks=run.tasks, **options | PLAIN).train()
    assert plain.paths == [set()] * len(run.tasks)
    assert run.losses == pytest.approx(plain.losses, abs=1e-4, rel=1e-6)
