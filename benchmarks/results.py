"""Train the runs missing from benchmarks/scores.json, then write the tables of docs/results.md.

    python -m benchmarks.results --data CL_Benchmark --four-tasks FOLDER --standard-cl FOLDER

It can be stopped at any time, since every run resumes. To measure everything again, delete
scores.json and the --runs folder.
"""

import argparse
import fnmatch
import json
import re
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product
from pathlib import Path
from statistics import fmean, stdev
from threading import Lock
from typing import Any

from benchmarks.routing import HEAD, routing_rows
from benchmarks.suites import SUITES, WATCHED, Suite
from minicl.evaluation.plot import figure
from minicl.evaluation.results import read_results
from minicl.utils.files import read_json, write_file

# Keyed by a run's flags, so that old scores are ignored once the flags change.
Scores = dict[str, dict[str, Any]]
ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "results.md"
SCORES = ROOT / "benchmarks" / "scores.json"
ROUTERS = ("google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M")


def read_scores() -> Scores:
    return json.loads(SCORES.read_text(encoding="utf-8")) if SCORES.exists() else {}


def record(flags: str, folder: Path) -> None:
    """Copy a run's scores into scores.json, if the run has finished."""
    if not (folder / "results.json").exists():
        return
    run = read_results(folder)
    if not run["complete"]:
        return
    for name, value in dict(pairwise(flags.split())).items():
        saved = run["settings"].get(name.removeprefix("--").replace("-", "_"))
        if type(saved) in (int, float) and saved != float(value):
            raise SystemExit(f"{folder} was run with {name} {saved}, not {value}. Delete it.")

    entry = {key: run[key] for key in ("ap", "ft", "bwt", "untrained", "matrix")}
    if "watched" in run:
        entry["watched"] = run["watched"]
    entry["on"] = "{device}, torch {torch}".format(**run["versions"])
    scores = read_scores() | {flags: entry}
    lines = (f"{json.dumps(key)}: {json.dumps(scores[key])}" for key in sorted(scores))
    write_file(SCORES, "{\n" + ",\n".join(lines) + "\n}\n")


def write_watched(data: Path, folder: Path) -> None:
    """Write MNLI in T5's pre-training format, as a task that the base model can forget."""
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        examples = read_json(data / "Long_Sequence" / "mnli" / f"{split}.json")["Instances"]
        rows = []
        for example in examples[:100]:
            text = example["input"].removeprefix("sentence 1: ")
            premise, hypothesis = text.split("\nsentence 2: ")
            prompt = f"mnli hypothesis: {hypothesis} premise: {premise}"
            rows.append({"input": prompt, "output": example["output"]})
        write_file(folder / f"{split}.json", json.dumps(rows))


def markdown(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def with_spread(values: list[float]) -> str:
    text = f"{round(fmean(values), 1) + 0:.1f}"  # adding 0 turns -0.0 into 0.0
    if len(values) > 1:
        text += f" ± {stdev(values):.1f}"
    return text


def runs_of(suite: Suite, scores: Scores) -> dict[str, dict[int, dict[str, Any]]]:
    """Return the suite's recorded runs, by method and then by seed."""
    runs = {}
    for method in suite.methods:
        flags = {seed: suite.flags(method, seed) for seed in suite.seeds}
        runs[method] = {seed: scores[flags[seed]] for seed in flags if flags[seed] in scores}
    return runs


def per_task(rows: list[list[float]]) -> str:
    return ", ".join(f"{fmean(column):.1f}" for column in zip(*rows))


def suite_table(suite: Suite, scores: Scores) -> str:
    by_method = runs_of(suite, scores)
    all_runs = [run for runs in by_method.values() for run in runs.values()]
    watched_head = ["watched"] if "--watch" in suite.budget else []
    head = ["method", "AP", "forgetting", "BWT", *watched_head, "seeds", "final scores"]

    rows = []
    if all_runs and all_runs[0]["untrained"]:
        untrained = all_runs[0]["untrained"]
        watched = [f"{values[0]:.1f}" for values in all_runs[0].get("watched", {}).values()]
        mean = f"{fmean(untrained):.1f}"
        rows.append(["untrained", mean, "", "", *watched, "", per_task([untrained])])
    not_run = [f"`{method}`" for method, by_seed in by_method.items() if not by_seed]
    for method, by_seed in by_method.items():
        if not (runs := list(by_seed.values())):
            continue
        columns = [[run[key] for run in runs] for key in ("ap", "ft", "bwt")]
        if watched_head:
            columns.append([values[-1] for run in runs for values in run["watched"].values()])
        cells = [with_spread(column) if column and None not in column else "" for column in columns]
        seeds = ", ".join(map(str, by_seed))
        rows.append([f"`{method}`", *cells, seeds, per_task([run["matrix"][-1] for run in runs])])
    for source, (ap, ft, final) in suite.elsewhere.items():
        forgetting = "" if ft is None else f"{ft:.1f}"
        blanks = [""] * (2 + len(watched_head))  # BWT, watched and seeds
        rows.append([source, f"{ap:.1f}", forgetting, *blanks, per_task([final])])

    command = f"    python train.py --data {suite.data} {suite.flags('METHOD', 'SEED')}"
    paragraphs = [command, markdown(head, rows)] if rows else [command]
    if not_run:
        paragraphs.append(f"**Not run:** {', '.join(not_run)}.")
    machines = "; ".join(sorted({run["on"].removeprefix("1 x ") for run in all_runs}))
    if machines:
        paragraphs.append(f"Run on: {machines}.")
    return "\n\n".join(paragraphs)


def write_page(data: Path | None) -> None:
    """Rewrite the tables. With `data`, also measure the routing again."""
    scores = read_scores()
    tables = {name: suite_table(suite, scores) for name, suite in SUITES.items()}
    curves = {}
    for name in ("official", "four_tasks"):  # their training is the same
        for method, runs in runs_of(SUITES[name], scores).items():
            if runs:
                curves[method.split()[0]] = [run["matrix"] for run in runs.values()]
    write_file(PAGE.with_name("four_tasks.svg"), figure({"": curves}))
    if data:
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
    args = parser.parse_args()
    scores_lock = Lock()
    folders = {
        "CL_Benchmark": args.data,
        "four_tasks": args.four_tasks,
        "standard_cl": args.standard_cl,
    }

    def train_and_record(name: str, flags: str, data: str) -> None:
        if fnmatch.fnmatch(name, args.only):
            words = [str(args.runs / word) if word == WATCHED else word for word in flags.split()]
            paths = ["--data", folders[data], "--out", args.runs / name]
            subprocess.run([sys.executable, ROOT / "train.py", *words, *paths], check=True)
        with scores_lock:
            record(flags, args.runs / name)

    write_watched(args.data, args.runs / WATCHED)
    known = read_scores()
    missing = []
    for name, suite in SUITES.items():
        for seed, method in product(suite.seeds, suite.methods):
            flags = suite.flags(method, seed)
            if flags not in known:
                missing.append((f"{name}/{method.split()[0]}-{seed}", flags, suite.data))
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(lambda job: train_and_record(*job), missing))
    warnings.simplefilter("ignore")
    write_page(args.data)


if __name__ == "__main__":
    main()
