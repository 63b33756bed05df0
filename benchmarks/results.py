"""Train the runs missing from benchmarks/scores.json, then write the tables of docs/results.md.

    python -m benchmarks.results --data CL_Benchmark --four-tasks FOLDER --standard-cl FOLDER \\
        --feature-data FOLDER

It can be stopped at any time, since finished runs are kept and training resumes. A run that fails
does not stop the others. To measure everything again, delete scores.json and the --runs folder.
"""

import argparse
import fnmatch
import json
import subprocess
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import product
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from benchmarks.features import FEATURES
from benchmarks.suites import (
    AMAZON,
    GENERAL,
    SUITES,
    SWEEPS,
    WATCHED,
    short_name,
    sweep_file,
    sweep_key,
)
from benchmarks.t5_prompts import write_general, write_watched
from benchmarks.tables import write_page
from minicl.core.utils.files import read_json, write_file
from minicl.evaluation.compare import compare
from minicl.evaluation.intervals import read_examples
from minicl.evaluation.results import read_results
from minicl.experiment.sweep import sweep_runs

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "results.md"
SCORES = ROOT / "benchmarks" / "scores.json"
TABLES = ", ".join([*SWEEPS, "amazon", *SUITES, *FEATURES])
FLAGS = {
    "CL_Benchmark": "--data",
    "four_tasks": "--four-tasks",
    "standard_cl": "--standard-cl",
    "DATA": "--feature-data",
    "intents": "--feature-data",
}

DATA_PARTS = ["CL_Benchmark", "intents", "general/arc_easy.jsonl"]


class Job(NamedTuple):
    name: str  # of its folder
    key: str  # in scores.json: a run's flags, so that old scores are ignored once the flags change
    command: list[Any]
    read: Callable[[Path], Any] | None  # makes the entry; None if the command prints its entry

    def run(self, runs: Path) -> Any:
        command = [sys.executable, *self.command]
        if self.read is None:
            printed = subprocess.check_output(command)
            return [json.loads(line) for line in printed.splitlines()]
        # train.py refuses a folder with other settings, so its success vouches for the scores.
        subprocess.run(command, check=True)
        return self.read(runs / self.name)


def read_scores() -> dict[str, Any]:
    return read_json(SCORES) if SCORES.exists() else {}


def record(key: str, entry: Any) -> None:
    scores = read_scores() | {key: entry}
    lines = [json.dumps({key: scores[key]}, separators=(",", ":"))[1:-1] for key in sorted(scores)]
    write_file(SCORES, "{\n" + ",\n".join(lines) + "\n}\n")


def read_run(folder: Path) -> dict[str, Any]:
    run = read_results(folder)
    kept = ("ap", "ft", "bwt", "untrained", "matrix", "watched", "cost")
    entry = {key: run[key] for key in kept if key in run}
    entry["on"] = "{device}, torch {torch}".format(**run["versions"])
    entry["examples"] = {}  # for intervals: each task's scores, grouped by prompt
    for task, rows in read_examples(str(folder)).items():
        by_prompt = defaultdict(list)
        for prompt, _, score in rows:
            by_prompt[prompt].append(round(score, 1) if score % 1 else int(score))
        entry["examples"][task] = list(by_prompt.values())
    return entry


def read_sweep(name: str, folder: Path) -> list[dict[str, Any]]:
    commands = sweep_runs({"config": sweep_file(name), "out": folder})
    summaries, notes = compare([Path(command["out"]) for command in commands])
    if notes:
        raise ValueError(f"{folder}: {notes[0]}")
    rows = []
    for row in summaries:
        runs = [read_results(Path(path)) for path in row["runs"]]
        figures = {name: [run[name] for run in runs] for name in ("ap", "bwt")}
        rows.append({"label": row["label"], "seeds": row["seeds"], **figures})
    return rows


def read_curves(folder: Path) -> Any:
    return read_json(folder / "results.json")


def all_jobs(folders: dict[str, Path], runs: Path) -> Iterator[Job]:
    train = ROOT / "train.py"
    for name, data in SWEEPS.items():
        command = [train, "--config", sweep_file(name), "--data", folders[data]]
        command += ["--out", runs / name]
        yield Job(name, sweep_key(name), command, partial(read_sweep, name))
    for seed, flags in AMAZON.items():
        name = f"amazon/{seed}"
        command = ["-m", "benchmarks.amazon", *flags.split(), folders["standard_cl"], runs / name]
        yield Job(name, f"amazon {flags}", command, read_curves)
    for suite_name, suite in SUITES.items():
        for seed, method in product(suite.seeds, suite.methods):
            name, flags = f"{suite_name}/{short_name(method)}-{seed}", suite.flags(method, seed)
            words = [runs / word if word in (WATCHED, GENERAL) else word for word in flags.split()]
            command = [train, *words, "--data", folders[suite.data], "--out", runs / name]
            yield Job(name, flags, command, read_run)
    for feature_name, feature in FEATURES.items():
        for number, command in enumerate(feature.commands, 1):
            name = f"{feature_name}/{number}"
            paths = folders | {"OUT": runs / name}
            module, *words = [paths.get(word, word) for word in command.split()]
            yield Job(name, command, ["-m", f"benchmarks.{module}", *words], None)


def matching(jobs: list[Job], only: str) -> list[Job]:
    patterns = (only, f"{only}/*")
    found = [job for job in jobs if any(fnmatch.fnmatch(job.name, x) for x in patterns)]
    if only and not found:
        raise SystemExit(f"--only {only} matches no run. The tables are {TABLES}.")
    return found


def check_folders(jobs: list[Job], folders: dict[str, Path]) -> None:
    for job, (name, folder) in product(jobs, folders.items()):
        parts = DATA_PARTS if name == "DATA" and "DATA" in job.key else [""]
        for path in [folder / part for part in parts]:
            if folder in job.command and not path.exists():
                raise SystemExit(f"{job.name} needs {path}, which is missing. Check {FLAGS[name]}.")


def run_and_record(jobs: list[Job], runs: Path, at_a_time: int) -> None:
    """Record each run as it ends, and keep the page in step with the scores."""
    lock, failed = Lock(), []

    def run(job: Job) -> None:
        try:
            entry = job.run(runs)
            with lock:
                record(job.key, entry)
                write_page(PAGE, read_scores())
        except Exception as error:
            print(f"{job.name} failed. {type(error).__name__}: {error}", file=sys.stderr)
            failed.append(job.name)

    write_page(PAGE, read_scores())
    pool = ThreadPoolExecutor(at_a_time)
    futures = [pool.submit(run, job) for job in jobs]
    try:
        wait(futures)
    finally:
        pool.shutdown(cancel_futures=True)  # or the next run would start after Ctrl-C
    if failed:
        raise SystemExit(f"These runs failed, with the errors above: {', '.join(failed)}.")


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
        "--feature-data",
        type=Path,
        default=".",
        help="holds CL_Benchmark/, intents/ and general/arc_easy.jsonl",
    )
    parser.add_argument(
        "--runs", type=Path, default=ROOT / "benchmarks" / "runs", help="where the runs are kept"
    )
    parser.add_argument(
        "--only",
        default="*",
        help=f"one table, a pattern such as '*/olora-*', or '' for none; the tables are\n{TABLES}",
    )
    parser.add_argument(
        "--jobs",
        type=int,
        default=1,
        help="runs at a time; set OMP_NUM_THREADS=1 with more than one",
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    folders = {
        "CL_Benchmark": args.data,
        "four_tasks": args.four_tasks,
        "standard_cl": args.standard_cl,
        "DATA": args.feature_data,
        "intents": args.feature_data / "intents",
    }

    known = read_scores()
    wanted = matching(list(all_jobs(folders, args.runs)), args.only)
    missing = [job for job in wanted if job.key not in known]
    check_folders(missing, folders)
    if any(WATCHED in job.key for job in missing):
        write_watched(args.data, args.runs / WATCHED)
        write_general(args.data, args.runs / GENERAL)
    run_and_record(missing, args.runs, args.jobs)


if __name__ == "__main__":
    main()
