"""SIGTERM and Ctrl-C. During training they wait for the step to end and be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def stop_now(number: int, frame: Any) -> None:
    raise Stopped(number)


@contextmanager
def handling(handler: Callable[[int, Any], None]) -> Iterator[None]:
    is_allowed = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, handler) for number in SIGNALS if is_allowed}
    try:
        yield
    finally:
        for number, old in earlier.items():
            signal.signal(number, old)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the signals so far. A second Ctrl-C does not wait; SIGTERM may come twice, from torchrun and Slurm."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            stop_now(number, frame)
        received.append(number)

    with handling(note):
        yield received
    if received:
        raise Stopped(received[0])
