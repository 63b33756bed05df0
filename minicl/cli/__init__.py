"""The command line: the only part of minicl that prints or exits."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from tqdm import tqdm

from ..engine.distributed import Distributed
from ..experiment.stopping import Stopped, handling, stop_now
from ..messages import MiniclError, MiniclWarning, log
from .commands import evaluate, train
from .flags import make_parser


def say(message: str) -> None:
    tqdm.write(message, sys.stderr)


class AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


@contextmanager
def speaking(is_main: bool) -> Iterator[None]:
    """Only the first process shows progress and warnings."""
    said: set[str] = set()

    def show(message: Any, *_: Any) -> None:
        if is_main and str(message) not in said:
            said.add(str(message))
            say(f"warning: {message}")

    handler, level = AboveBars(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO if is_main else logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", MiniclWarning)
            warnings.showwarning = show  # type: ignore[assignment]
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def leave_dead_run() -> None:
    say("error: Another process of this run has stopped. Mend that, and give the same command to resume.")
    os._exit(1)  # the main thread may be waiting for it, where no exception reaches


def main(arguments: Sequence[str] | None = None) -> int:
    values = vars(make_parser().parse_args(arguments))
    dist = Distributed(distributed=True)
    status = run_command(values, dist)
    if dist.left_alone:
        sys.stdout.flush()
        os._exit(status)  # the heartbeat still runs, and would abort Python's own shutdown
    return status


def run_command(values: dict[str, Any], dist: Distributed) -> int:
    command = {"train": train, "eval": evaluate}[values.pop("command")]
    try:
        with speaking(dist.is_main), handling(stop_now), dist.heartbeat(leave_dead_run):
            command(values, dist)
    except (MiniclError, OSError) as error:
        if dist.is_main or dist.left_alone:
            say(f"error: {error}" if dist.is_main else f"error in process {dist.rank}: {error}")
        return 1
    except (torch.OutOfMemoryError, MemoryError):
        say("error: Out of memory. Lower --token-budget, or add --grad-checkpointing or --shard. No result changes.")
        return 1
    except Stopped as stop:
        if dist.is_main:
            say("Stopped." + " The same command resumes from the last checkpoint." * (command is train))
        return 128 + stop.number
    return 0
