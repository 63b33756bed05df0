"""Runs each command of a JSON list under torchrun, so that the processes start only once."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from minicl.cli.evaluating import evaluate
from minicl.cli.flags import parse
from minicl.cli.training import train
from minicl.core.distributed import Distributed
from minicl.core.training.trainer import Trainer
from minicl.learning.signals import Stopped
from minicl.privacy.trainer import PrivateTrainer

dist, finish, take_step = Distributed(distributed=True), Trainer.finish, Trainer.take_step
summed_loss = Trainer.summed_loss


def finish_and_record(trainer):
    finish(trainer)
    save_file(trainer.adapters.state_dict(), f"{values['out']}.rank{dist.rank}")
    weights = [
        weight for block in trainer.network.backbone.blocks() for weight in block.parameters()
    ]
    held = sum(getattr(weight, "_local_tensor", weight).numel() for weight in weights)
    Path(f"{values['out']}.share{dist.rank}").write_text(
        str(held / sum(weight.numel() for weight in weights))
    )


def loss_or_no_memory(trainer, pairs):
    if (
        values["out"].endswith("tight")
        and dist.rank == 1
        and hasattr(trainer, "at")
        and len(pairs) > 1
    ):
        Path(f"{values['out']}.failed").touch()
        raise torch.OutOfMemoryError
    return summed_loss(trainer, pairs)


def step_or_stop(trainer):
    position = (trainer.name, trainer.at.step, dist.rank)
    if values["out"].endswith("stopped") and position == ("farm", 1, 1):
        os.kill(os.getpid(), signal.SIGTERM)
    if isinstance(trainer, PrivateTrainer) and not trainer.at.step and trainer.task == 0:
        record_private_gradient(trainer)
    return take_step(trainer)


def record_private_gradient(trainer):
    noise, found = trainer.budget["noise_multiplier"], {}
    for name, multiplier, batch in (("clipped", 0, trainer.pairs[:7]), ("noise", noise, [])):
        trainer.budget["noise_multiplier"] = multiplier
        trainer.compute_gradient(batch)
        found[name] = trainer.optimizer.gradient.clone()
    save_file(found, f"{values['out']}.gradient{dist.rank}")


Trainer.finish, Trainer.take_step, Trainer.summed_loss = (
    finish_and_record,
    step_or_stop,
    loss_or_no_memory,
)
for flags in json.loads(Path(sys.argv[1]).read_text()):
    values = parse(flags)
    try:
        {"train": train, "eval": evaluate}[values.pop("command")](values, dist)
    except Stopped:
        print("stopped", flush=True)
