"""Print results, log messages and warnings."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from ..core.distributed import Distributed
from ..core.messages import MiniclWarning, log
from ..evaluation.text import as_text


def show(text: str, dist: Distributed) -> None:
    if dist.is_main:
        print(as_text(text, sys.stdout.encoding))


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

    def show_warning(message: Any, *_: Any) -> None:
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
            warnings.showwarning = show_warning  # type: ignore[assignment]
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
