"""Run the commands of a sweep, one after another."""

import gc
import os
import traceback
from collections.abc import Callable
from typing import Any

from ..core.distributed import Distributed
from ..core.messages import MiniclError, log
from ..experiment.setup import check_values
from ..experiment.sweep import sweep_runs
from ..memory import reset_peak_memory
from .commands import show, train

Values = dict[str, Any]


def train_all(values: Values, dist: Distributed, report: Callable[[Exception], Any]) -> None:
    """Run train.py's command, or each one of its sweep. `report` prints a run's error."""
    index = values.pop("sweep_index", None)
    runs = sweep_runs(values)
    if not runs:
        if index is not None:
            raise MiniclError("--sweep-index needs a --config file with a [sweep] table.")
        return train(values, dist)
    index = os.environ.get("SLURM_ARRAY_TASK_ID") if index is None else str(index)
    if index is not None:
        if index not in map(str, range(len(runs))):
            raise MiniclError(
                f"The sweep's runs are 0 to {len(runs) - 1}, but --sweep-index or "
                f"SLURM_ARRAY_TASK_ID is {index}."
            )
        log.info(f"Sweep index {index}: {runs[int(index)]['out']}")
        return train(runs[int(index)], dist)

    failed, have_all_failed = [], dist.meeting_point()
    for number, run in enumerate(runs):
        try:
            if run.get("dry_run"):
                show(f"{number}\t{run['out']}", dist)
                check_values(run)
                continue
            log.info(f"Sweep index {number} ({number + 1} of {len(runs)}): {run['out']}")
            gc.collect()  # the last run's model
            reset_peak_memory()
            train(run, dist)
        except Exception as error:
            if not have_all_failed():
                raise  # the others wait for this process in the middle of the run
            failed.append(str(number))
            try:
                report(error)
            except Exception:
                log.error(traceback.format_exc())
    if failed:
        raise MiniclError(
            f"{len(failed)} of the sweep's {len(runs)} runs failed. "
            f"Their indices are {', '.join(failed)}, and their errors are above."
        )
