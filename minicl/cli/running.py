"""Run a command, and turn its logs, warnings and errors into output and an exit status."""

import os
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import torch

from ..core.distributed import Distributed
from ..core.messages import MiniclError
from ..core.utils.options import warn_no_effect
from ..learning.signals import Stopped, handling, stop_now
from ..own_method import USERS_FILES
from ..store.folder import RunFolder
from ..updates.release import UpdateRejected
from .console import console_logging, say
from .evaluating import evaluate, own_method
from .flags import parse
from .training import train_all

REJECTED = 3  # the exit status when --max-drop stops an update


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


def serve(values: dict[str, Any], dist: Distributed) -> None:
    from .. import serving  # a copy of the package may leave it out

    if dist.size > 1:
        raise MiniclError("serve runs in one process. To use several GPUs, give --upstream.")
    if "upstream" in values:
        idle = ("batch_size", "precision", "device", "token_budget", "cuda_graphs", "no_triton")
        warn_no_effect(values, idle, "with --upstream, which runs the model")
    (run,) = values.pop("runs")
    serving.serve(run, **values | {"method": own_method(RunFolder(run), values)})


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
