"""Preparing a run before it trains."""

from contextlib import ExitStack

from minicl.core.distributed import Distributed
from minicl.experiment.checking import check


def test_the_data_seed_fixes_the_part_held_out_for_selection(t5, tasks):
    def held_out(**seeds):
        with ExitStack() as stack:
            values = {
                "model": t5,
                "data": tasks,
                "tasks": ["pets"],
                "select": "best",
                "dry_run": True,
                **seeds,
            }
            return check(values, Distributed(False), stack).work[0].dev[0][1]

    assert held_out(seed=0, data_seed=1) == held_out(seed=1) != held_out(seed=0)
