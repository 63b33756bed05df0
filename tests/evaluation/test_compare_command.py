"""Comparing runs across task orders, seeds and releases."""

import json
from xml.etree import ElementTree

from run_folders import results
from tiny import (
    run_cli,
    train_flags,
)

from minicl.data.benchmarks.orders import ORDERS
from minicl.evaluation.compare import compare_runs


def test_orders_and_seeds_become_a_table_and_a_figure(tmp_path, capsys):
    folders = []
    for method, level in (("a<b", 10), ("olora", 50)):
        for number, tasks in enumerate((["x", "y"], ["y", "x"])):
            for seed in (0, 2):
                ap = level + 10 * number + seed
                run = {
                    "method": method,
                    "model": "m",
                    "tasks": tasks,
                    "matrix": [[90], [ap, ap]],
                    "ap": ap,
                    "ft": 1,
                }
                run |= {
                    "bwt": -1,
                    "fwt": 3,
                    "watched": {"w": [50, 45, 40]},
                    "settings": {"seed": seed},
                }
                run["settings"] |= (
                    {"lambda1": 5, "method": method} if method == "olora" else {"strength": 2}
                )
                run["task_settings"] = {
                    tasks[0]: {"lr": 1e-3}
                }  # as --preset olora gives a decoder's first task
                folders.append(tmp_path / f"{level}-{number}-{seed}")
                folders[-1].mkdir()
                (folders[-1] / "results.json").write_text(json.dumps(run))
    out, _ = run_cli(
        capsys, "eval", *folders, "--by-order", "--format", "latex", "--plot", tmp_path / "a.svg"
    )
    cells = (rf"{ap}.00 $\pm$ 1.41 & 1.00 $\pm$ 0.00" for ap in (51, 61, 56))
    assert f"olora & {' & '.join(cells)} & 0,2" in out
    assert [line for line in out.splitlines() if "Note" in line] == [
        "% Note: order 1 is x, y.",
        "% Note: order 2 is y, x.",
    ]
    (tmp_path / "results.json").write_text(json.dumps(run | {"tasks": ["x"], "complete": False}))
    with_unfinished = run_cli(
        capsys, "eval", *folders, tmp_path, "--by-order", "--format", "latex"
    )[0]
    assert (
        set(out.splitlines()) < set(with_unfinished.splitlines()) and "left out" in with_unfinished
    )
    figure = ElementTree.parse(tmp_path / "a.svg")
    assert len(figure.findall("{*}polygon")) == 4 and "a<b" in [
        text.text for text in figure.findall("{*}text")
    ]
    head, _, row = run_cli(capsys, "eval", *folders[:2], "--format", "markdown")[0].splitlines()
    assert (
        "| forgetting | BWT | forward transfer | change on watched tasks |" in head
        and "| -10.00 ± 0.00 |" in row
    )
    for change, note in (
        ({"strength": 3}, "a<b (strength=3)"),
        ({"data_seed": 1}, "different settings (data_seed: none / 1)"),
    ):
        run = json.loads((folders[0] / "results.json").read_text())
        (tmp_path / "results.json").write_text(
            json.dumps(run | {"settings": run["settings"] | change})
        )
        first = folders[0] if "strength" in change else folders[4]
        assert note in run_cli(capsys, "eval", first, tmp_path)[0]


def test_two_spellings_of_a_published_order_both_keep_their_runs(tmp_path, capsys):
    for ap, tasks in (
        (11, ORDERS["superni1"]),
        (22, [f"{task}_full_name" for task in ORDERS["superni1"]]),
    ):
        run = {
            "method": "olora",
            "model": "m",
            "tasks": tasks,
            "matrix": [[ap]] * 15,
            "ap": ap,
            "ft": 0,
            "bwt": 0,
        }
        (tmp_path / str(ap)).mkdir()
        (tmp_path / str(ap) / "results.json").write_text(json.dumps(run))
    out, _ = run_cli(
        capsys, "eval", tmp_path / "11", tmp_path / "22", "--by-order", "--format", "markdown"
    )
    assert "| superni1 FT | order 2 AP |" in out and "| 11.00 | 0.00 | 22.00 |" in out


def test_a_setting_that_an_older_run_lacks_is_its_default(t5, tasks, tmp_path, capsys):
    for name, seed in (("old", 7), ("new", 8)):
        run_cli(capsys, *train_flags(t5, tasks, tmp_path / name, "olora", "pets", "--seed", seed))
    found = results(tmp_path / "old")
    del found["settings"]["replay_share"], found["task_settings"]
    (tmp_path / "old/results.json").write_text(json.dumps(found))
    assert "Note" not in compare_runs([tmp_path / "old", tmp_path / "new"])
