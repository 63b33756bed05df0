"""How the library speaks: errors, warnings, log lines and progress bars. It never prints or exits."""

import logging
import sys
import warnings
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__package__)


class MiniclError(ValueError):
    """A problem that the user can mend. The message names the cause and the mend."""


class MiniclWarning(UserWarning):
    """Work goes on, but perhaps not as the user meant."""


def warn(message: str) -> None:
    warnings.warn(message, MiniclWarning, stacklevel=2)


def progress(items: Iterable[Any] | None = None, description: str = "", **options: Any) -> tqdm:
    """A bar on standard error, shown when the package's logger is at INFO, as the command line sets it."""
    interval = 0.2 if sys.stderr.isatty() else 30  # a log file needs few updates
    hidden = not log.isEnabledFor(logging.INFO)
    description = description if description.isprintable() else ascii(description)
    return tqdm(
        items,
        description,
        leave=False,
        disable=hidden,
        mininterval=interval,
        maxinterval=30,
        **options,
    )
