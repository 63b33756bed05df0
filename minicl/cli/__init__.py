"""The command line: the only part of minicl that prints or exits."""

import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from tqdm import tqdm

from ..engine.distributed import Distributed
from ..evaluation.text import as_text
from ..experiment.signals import Stopped, handling, stop_now
from ..messages import MiniclError, MiniclWarning, log
from ..methods.loading import USERS_FILES
from .commands import evaluate, train
from .flags import parse


def say(message: str) -> None:
    tqdm.write(as_text(message, sys.stderr.encoding), sys.stderr)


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
    say(
        "error: Another process of this run has stopped. Mend that, and give the same command to resume."
    )
    os._exit(1)  # the main thread may be waiting for it, where no exception reaches


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        values = parse(arguments)
    except Exception as error:
        return report(error, is_main=os.environ.get("RANK", "0") == "0")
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
    except Exception as error:
        return report(
            error,
            dist.is_main,
            f" in process {dist.rank}" if dist.left_alone and not dist.is_main else "",
        )
    except Stopped as stop:
        if dist.is_main:
            say(
                "Stopped."
                + " The same command resumes from the last checkpoint." * (command is train)
            )
        return 128 + stop.number
    return 0


def report(error: Exception, is_main: bool, where: str = "") -> int:
    """A fault in a user's own method is shown with its traceback. One in minicl is raised."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [index for index, frame in enumerate(frames) if frame.filename in USERS_FILES]
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        say(
            "error: Out of memory. Add --grad-checkpointing or --shard, or lower --token-budget. "
            "That last one changes the dropout masks, as another seed would."
        )
    elif (own or isinstance(error, SyntaxError)) and not isinstance(error, MiniclError):
        lines = traceback.format_list(
            frames[own[0] :] if own else []
        ) + traceback.format_exception_only(error)
        place = (
            f" in {frames[own[0]].name}, at {frames[own[-1]].filename}:{frames[own[-1]].lineno}"
            if own
            else ""
        )
        say(
            f"Traceback (most recent call last):\n{''.join(lines)}error: Your method failed{place}. See above."
        )
    elif not isinstance(error, MiniclError | OSError):
        raise error
    elif is_main or where:
        say(f"error{where}: {error}")
    return 1
