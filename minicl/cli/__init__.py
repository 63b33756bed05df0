"""The command line: the only part of minicl that prints, exits or changes global settings."""

import os
import sys
from collections.abc import Sequence

# OpenMP's idle threads spin for milliseconds by default. If other programs use the cores, they
# take the time that the thread which they wait for needs.
SHORT_WAITS = {"GOMP_SPINCOUNT": "4000", "KMP_BLOCKTIME": "0"}


def main(arguments: Sequence[str] | None = None) -> int:
    is_chosen = os.environ.keys() & {"OMP_WAIT_POLICY", *SHORT_WAITS}
    if "torch" not in sys.modules and not is_chosen:  # OpenMP reads these only when it is loaded
        os.environ.update(SHORT_WAITS)
    from .running import run_arguments

    return run_arguments(arguments)
