"""The tables of docs/results.md agree with eval.py."""

import json
import re

from tiny import run_cli, train_flags

from benchmarks.results import read_run, read_scores
from benchmarks.suites import SUITES, sweep_key
from benchmarks.tables import versus_table
from minicl.utils.options import flag


def test_recorded_scores_give_the_interval_of_versus(t5, tasks, tmp_path, capsys):
    recorded = {"olora": {}, "seqlora": {}}
    for method, by_seed in recorded.items():
        for seed in (0, 1):
            out = tmp_path / "runs" / f"{method}-{seed}"
            more = ["--seed", seed, "--lr", 0.03, "--metric", "edit_similarity"]
            run_cli(capsys, *train_flags(t5, tasks, out, method), *more)
            by_seed[seed] = read_run(out)
    printed = run_cli(capsys, "eval", *tmp_path.glob("runs/*"), "--versus", "olora", "--json")[0]
    (row,) = (row for row in json.loads(printed)["rows"] if row["method"] == "seqlora")
    expected = f"{row['difference']:+.1f} | {row['low']:+.1f} to {row['high']:+.1f}"
    assert row["low"] < row["high"] and expected in versus_table("olora", recorded)

    del recorded["seqlora"][1]
    difference = recorded["seqlora"][0]["ap"] - recorded["olora"][0]["ap"]
    assert f"{difference:+.1f} | one seed" in versus_table("olora", recorded)


def test_the_four_task_runs_use_the_values_that_did_best_on_validation_data():
    best = {}
    for row in sorted(read_scores()[sweep_key("lambdas")], key=lambda row: sum(row["ap"])):
        method, name, value = re.fullmatch(r"(\w+) \((\w+)=(.*)\)", row["label"]).groups()
        best[method] = flag(name), float(value)
    rows = [row.split() for row in SUITES["four_tasks"].methods if row.split()[0] in best]
    assert {row[0] for row in rows} == best.keys()
    for method, name, value, *_ in rows:
        assert (name, float(value)) == best[method]
