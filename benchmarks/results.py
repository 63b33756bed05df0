"""Trains the runs that benchmarks/scores.json lacks, then writes the tables of docs/results.md from that file.

    python -m benchmarks.results --data CL_Benchmark --four-tasks four_tasks --standard-cl standard_cl

It can be stopped at any time: every run resumes. To measure all again, delete scores.json and the --runs folder.
"""

import argparse
import fnmatch
import json
import re
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import fmean, stdev
from threading import Lock
from typing import Any

from benchmarks.routing import HEAD, routing_rows
from benchmarks.suites import SUITES, WATCHED, Suite
from minicl.evaluation.compare import read_results
from minicl.evaluation.plot import figure
from minicl.utils.files import read_json, write_file

Scores = dict[
    str, dict[str, Any]
]  # by the flags of a run, so that a changed budget hides the old scores
ROOT = Path(__file__).parents[1]
PAGE, SCORES = ROOT / "docs" / "results.md", ROOT / "benchmarks" / "scores.json"
ROUTERS = ("google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M")


def read_scores() -> Scores:
    return json.loads(SCORES.read_text(encoding="utf-8")) if SCORES.exists() else {}


def record(flags: str, folder: Path) -> None:
    """Copies the scores of a run, if it has finished."""
    if (folder / "results.json").exists() and (run := read_results(folder))["complete"]:
        words = flags.split()
        for name, value in dict(pairwise(words)).items():
            saved = run["settings"].get(name.removeprefix("--").replace("-", "_"))
            if type(saved) in (int, float) and saved != float(value):
                raise SystemExit(f"{folder} was run with {name} {saved}, not {value}. Delete it.")
        kept = {key: run[key] for key in ("ap", "ft", "bwt", "untrained", "matrix")}
        kept |= {"watched": run["watched"]} if "watched" in run else {}
        scores = read_scores() | {
            flags: kept | {"on": "{device}, torch {torch}".format(**run["versions"])}
        }
        lines = (f"{json.dumps(key)}: {json.dumps(scores[key])}" for key in sorted(scores))
        write_file(SCORES, "{\n" + ",\n".join(lines) + "\n}\n")


def write_watched(data: Path, folder: Path) -> None:
    """MNLI as T5 saw it in pre-training, so that the untrained model has an ability to lose."""
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        rows = []
        for example in read_json(data / "Long_Sequence" / "mnli" / f"{split}.json")["Instances"][
            :100
        ]:
            premise, hypothesis = (
                example["input"].removeprefix("sentence 1: ").split("\nsentence 2: ")
            )
            rows.append(
                {
                    "input": f"mnli hypothesis: {hypothesis} premise: {premise}",
                    "output": example["output"],
                }
            )
        write_file(folder / f"{split}.json", json.dumps(rows))


def markdown(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def with_spread(values: list[float]) -> str:
    return f"{round(fmean(values), 1) + 0:.1f}" + (
        f" ± {stdev(values):.1f}" if len(values) > 1 else ""
    )


def runs_of(suite: Suite, scores: Scores) -> dict[str, dict[int, dict[str, Any]]]:
    """By method, then by seed."""
    return {
        method: {
            seed: scores[flags]
            for seed in suite.seeds
            if (flags := suite.flags(method, seed)) in scores
        }
        for method in suite.methods
    }


def per_task(rows: list[list[float]]) -> str:
    return ", ".join(f"{fmean(column):.1f}" for column in zip(*rows))


def suite_table(suite: Suite, scores: Scores) -> str:
    found = runs_of(suite, scores)
    every = [run for runs in found.values() for run in runs.values()]
    watches = "--watch" in suite.budget
    head = ["method", "AP", "forgetting", "BWT", *["watched"] * watches, "seeds", "final scores"]
    lines = []
    if every and (untrained := every[0]["untrained"]):
        before = [f"{values[0]:.1f}" for values in every[0].get("watched", {}).values()]
        lines.append(
            ["untrained", f"{fmean(untrained):.1f}", "", "", *before, "", per_task([untrained])]
        )
    for method, by_seed in found.items():
        runs = list(by_seed.values())
        columns = [[run[key] for run in runs] for key in ("ap", "ft", "bwt")]
        columns += (
            [[values[-1] for run in runs for values in run["watched"].values()]] if watches else []
        )
        cells = [with_spread(column) if column and None not in column else "" for column in columns]
        seeds = ", ".join(map(str, by_seed)) or "not run"
        lines.append([f"`{method}`", *cells, seeds, per_task([run["matrix"][-1] for run in runs])])
    for source, (ap, ft, final) in suite.elsewhere.items():
        cells = [f"{ap:.1f}", "" if ft is None else f"{ft:.1f}", "", *[""] * watches]
        lines.append([source, *cells, "", per_task([final])])
    command = f"    python train.py --data {suite.data} {suite.flags('METHOD', 'SEED')}"
    machines = "; ".join(sorted({run["on"].removeprefix("1 x ") for run in every}))
    return f"{command}\n\n{markdown(head, lines)}" + (
        f"\n\nRun on: {machines}." if machines else ""
    )


def write_page(data: Path) -> None:
    scores = read_scores()
    tables = {name: suite_table(suite, scores) for name, suite in SUITES.items()}
    found = runs_of(SUITES["four_tasks"], scores).items()
    curves = {
        method.split()[0]: [run["matrix"] for run in runs.values()]
        for method, runs in found
        if runs
    }
    write_file(PAGE.with_name("four_tasks.svg"), figure({"": curves}))
    rows = [[f"`{model}`", *row] for model in ROUTERS for row in routing_rows(model, data)]
    tables["routing"] = markdown(["model", *HEAD], rows)
    page = PAGE.read_text(encoding="utf-8")
    for name, table in tables.items():
        page = re.sub(f"(?s)(<!-- {name} -->).*?(<!-- end -->)", f"\\1\n\n{table}\n\n\\2", page)
    write_file(PAGE, page)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--data", type=Path, default="CL_Benchmark", help="holds SuperNI/ and Long_Sequence/"
    )
    parser.add_argument("--four-tasks", type=Path, default="four_tasks", help="see docs/results.md")
    parser.add_argument(
        "--standard-cl", type=Path, default="standard_cl", help="see docs/results.md"
    )
    parser.add_argument(
        "--runs", type=Path, default=ROOT / "benchmarks" / "runs", help="where the runs are kept"
    )
    parser.add_argument(
        "--only", default="*", help="train only these, such as 'four_tasks/olora-*'; '' for none"
    )
    parser.add_argument(
        "--jobs",
        type=int,
        default=1,
        help="runs at a time; set OMP_NUM_THREADS=1 with more than one",
    )
    given, recording = parser.parse_args(), Lock()
    folders = {
        "CL_Benchmark": given.data,
        "four_tasks": given.four_tasks,
        "standard_cl": given.standard_cl,
    }

    def complete(name: str, flags: str, data: str) -> None:
        if fnmatch.fnmatch(name, given.only):
            words = [str(given.runs / word) if word == WATCHED else word for word in flags.split()]
            command = [
                sys.executable,
                ROOT / "train.py",
                *words,
                "--data",
                folders[data],
                "--out",
                given.runs / name,
            ]
            subprocess.run(command, check=True)
        with recording:
            record(flags, given.runs / name)

    write_watched(given.data, given.runs / WATCHED)
    known = read_scores()
    missing = [
        (f"{name}/{method.split()[0]}-{seed}", suite.flags(method, seed), suite.data)
        for name, suite in SUITES.items()
        for seed in suite.seeds
        for method in suite.methods
        if suite.flags(method, seed) not in known
    ]
    with ThreadPoolExecutor(given.jobs) as pool:
        list(pool.map(lambda job: complete(*job), missing))
    warnings.simplefilter("ignore")
    write_page(given.data)


if __name__ == "__main__":
    main()
