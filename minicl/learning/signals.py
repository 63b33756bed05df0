"""Handling of SIGTERM, SIGUSR1 and Ctrl-C. In training, the current step is saved first."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopped(BaseException):
    """Raised when the signal `number` stops the run."""

    def __init__(self, number: int) -> None:
        self.number = number


def stop_now(number: int, frame: Any) -> None:
    raise Stopped(number)


@contextmanager
def handling(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Install `handler` temporarily. Python allows that only in the main thread."""
    previous = {}
    if threading.current_thread() is threading.main_thread():
        numbers = list(SIGNALS)
        # Clusters send SIGUSR1 before they stop a job. A program's own handler for it stays.
        usual = signal.SIG_DFL, stop_now
        if hasattr(signal, "SIGUSR1") and signal.getsignal(signal.SIGUSR1) in usual:
            numbers.append(signal.SIGUSR1)
        previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Postpone `Stopped` until the block ends, and yield the list of signals received so far.

    A second Ctrl-C stops at once. A second SIGTERM does not: torchrun and Slurm may each send one.
    """
    received: list[int] = []

    def record(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            stop_now(number, frame)
        received.append(number)

    with handling(record):
        yield received
    if received:
        raise Stopped(received[0])
