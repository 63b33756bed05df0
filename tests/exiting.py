"""Runs in several processes, and exits in the way that its argument names."""

import os
import sys
from importlib import import_module

import torch

from minicl import MiniclError, cli
from minicl.cli import running
from minicl.core.distributed import Distributed


def fail_on_second(values, dist):
    if dist.rank == 1:
        raise MiniclError("Only here.")
    dist.all_gather(None)


def exit_before_other_threads_run(last_message):
    """As on a busy machine, where gloo's threads may free a message long after it has arrived."""
    dist = Distributed(distributed=True)
    import_module(
        "torch.distributed.nn"
    )  # holds the default group for good; checkpointing and FSDP import it
    dist.all_gather(None)
    for thread in map(int, os.listdir("/proc/self/task")):
        os.sched_setaffinity(thread, {min(os.sched_getaffinity(0))})
        if thread != os.getpid():
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    sys.setswitchinterval(10)
    getattr(dist, last_message)(torch.ones(3) if last_message == "all_reduce" else list)


if sys.argv[1] == "error":
    running.train = fail_on_second
    sys.exit(cli.main(["train"]))
exit_before_other_threads_run(sys.argv[1])
