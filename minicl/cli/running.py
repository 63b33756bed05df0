"""Run a command, and turn its logs, warnings and errors into output and an exit status."""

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

from ..core.distributed import Distributed
from ..core.messages import MiniclError, MiniclWarning, UpdateRejected, log
from ..evaluation.text import as_text
from ..experiment.signals import Stopped, handling, stop_now
from ..own_method import USERS_FILES
from .commands import evaluate, serve
from .flags import parse
from .sweeping import train_all

REJECTED = 3  # the exit status when --max-drop stops an update


def say(message: str) -> None:
    """Print to stderr, above any progress bar."""
    tqdm.write(as_text(message, sys.stderr.encoding), sys.stderr)


class TqdmHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


@contextmanager
def console_logging(is_main: bool) -> Iterator[None]:
    """Print log messages, progress and each distinct warning, on the main process only."""
    shown: set[str] = set()

    def show(message: Any, *_: Any) -> None:
        if is_main and str(message) not in shown:
            shown.add(str(message))
            say(f"warning: {message}")

    handler = TqdmHandler()
    level = log.level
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


def exit_after_peer_died() -> None:
    say(
        "error: Another process of this run has stopped. "
        "Fix the cause, and give the same command to resume."
    )
    os._exit(1)  # the main thread may be blocked in a collective, which no exception interrupts


def run_arguments(arguments: Sequence[str] | None = None) -> int:
    try:
        values = parse(arguments)
    except Exception as error:
        return report_error(error, is_main=os.environ.get("RANK", "0") == "0")
    dist = Distributed(distributed=True)
    status = run_command(values, dist)
    if dist.left_alone:
        sys.stdout.flush()
        os._exit(status)  # the heartbeat still runs, and would abort Python's own shutdown
    return status


def train(values: dict[str, Any], dist: Distributed) -> None:
    train_all(values, dist, lambda error: report_error(error, dist.is_main))


def run_command(values: dict[str, Any], dist: Distributed) -> int:
    command = {"train": train, "eval": evaluate, "serve": serve}[values.pop("command")]
    try:
        with (
            console_logging(dist.is_main),
            handling(stop_now),
            dist.heartbeat(exit_after_peer_died),
        ):
            command(values, dist)
    except Exception as error:
        where = ""
        if dist.left_alone and not dist.is_main:  # the main process does not have this error
            where = f" in process {dist.rank}"
        return report_error(error, dist.is_main, where)
    except Stopped as stop:
        if dist.is_main:
            message = "Stopped."
            if command is train:
                message += " The same command resumes from the last checkpoint."
            say(message)
        return 128 + stop.number
    return 0


def report_error(error: Exception, is_main: bool, where: str = "") -> int:
    """Print an error and return the exit status. A bug in minicl itself is raised instead.

    An error in the user's own method is printed with the traceback from the user's code onwards.
    """
    frames = traceback.extract_tb(error.__traceback__)
    in_user_code = [index for index, frame in enumerate(frames) if frame.filename in USERS_FILES]
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        say(
            "error: Out of memory. Add --grad-checkpointing or --shard, or lower --token-budget. "
            "That last one changes the dropout masks, as another seed would."
        )
    elif (in_user_code or isinstance(error, SyntaxError)) and not isinstance(error, MiniclError):
        lines = ["Traceback (most recent call last):\n"]
        location = ""
        if in_user_code:
            first, last = frames[in_user_code[0]], frames[in_user_code[-1]]
            lines += traceback.format_list(frames[in_user_code[0] :])
            location = f" in {first.name}, at {last.filename}:{last.lineno}"
        lines += traceback.format_exception_only(error)
        lines.append(f"error: Your method failed{location}. See above.")
        say("".join(lines))
    elif not isinstance(error, MiniclError | OSError):
        raise error
    elif is_main or where:
        say(f"error{where}: {error}")
    return REJECTED if isinstance(error, UpdateRejected) else 1
