"""Trains the runs that benchmarks/scores.json lacks, then writes the tables of docs/results.md from that file.

    python -m benchmarks.results --data BENCHMARK_FOLDER --four-tasks FOUR_TASK_FOLDER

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
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean, stdev
from threading import Lock
from typing import Any

from benchmarks.routing import HEAD, routing_rows
from minicl.evaluation.compare import read_results
from minicl.utils.files import write_file

Scores = dict[str, dict[str, Any]]  # by the flags of a run, so that a changed budget hides the old scores
ROOT = Path(__file__).parents[1]
PAGE, SCORES = ROOT / "docs" / "results.md", ROOT / "benchmarks" / "scores.json"
MODEL = "google-t5/t5-small"
ROUTERS = ("google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M")
COMMON = f"--model {MODEL} --lr 3e-3 --lora-rank 4 --lora-alpha 32"
BUDGETS = {
    "four_tasks": f"{COMMON} --tasks task363,task1510,task875,task591 --epochs 3 --batch-size 16 --precision fp32",
    "superni1": f"{COMMON} --order superni1 --max-train 64 --max-test 20 --max-source-length 256 --epochs 2 "
    "--batch-size 4 --precision fp32",
}
# AP / FT with T5-large on superni1 (Liang, Chen and Li, 2025; mean of 3 seeds).
PUBLISHED = {
    "seqlora": "7.30 / 47.60",
    "olora": "26.37 / 19.15",
    "inflora": "39.78 / 7.64",
    "gainlora_olora": "47.84 / 2.26",
    "gainlora_inflora": "46.21 / 2.40",
}
GATED = ("gainlora_olora", "gainlora_inflora", "routed_lora")


@dataclass
class Row:
    suite: str
    method: str  # and any other flags
    seeds: tuple[int, ...] = (42,)

    def name(self, seed: int) -> str:
        return f"{self.suite}/{self.method.replace(' --', '+')}-{seed}"

    def flags(self, seed: int | str) -> str:
        return f"--method {self.method} --seed {seed} {BUDGETS[self.suite]}"


ROWS = [
    *(Row("four_tasks", method) for method in ("seqlora", "replay", "ewc", "lwf", "inclora", "olora")),
    Row("four_tasks", "inflora", (42, 1, 2)),
    Row("four_tasks", "gainlora_olora"),
    Row("four_tasks", "gainlora_inflora", (42, 1, 2)),
    Row("four_tasks", "routed_lora"),
    *(Row("four_tasks", f"{method} --no-instruction") for method in GATED),
    *(Row("superni1", method) for method in (*PUBLISHED, "routed_lora", "routed_lora --warm-start", "separate")),
]


def read_scores() -> Scores:
    return json.loads(SCORES.read_text(encoding="utf-8")) if SCORES.exists() else {}


def record(flags: str, folder: Path) -> None:
    """Copies the scores of a run, if it has finished."""
    if (folder / "results.json").exists() and (run := read_results(folder))["complete"]:
        words = flags.split()
        for name, value in pairwise(words):
            saved = run["settings"].get(name.removeprefix("--").replace("-", "_"))
            if type(saved) in (int, float) and saved != float(value):
                raise SystemExit(f"{folder} was run with {name} {saved}, not {value}. Delete it.")
        kept = {key: run[key] for key in ("ap", "ft", "bwt", "untrained", "matrix")}
        scores = read_scores() | {flags: kept | {"on": "{device}, torch {torch}".format(**run["versions"])}}
        lines = (f"{json.dumps(key)}: {json.dumps(scores[key])}" for key in sorted(scores))
        write_file(SCORES, "{\n" + ",\n".join(lines) + "\n}\n")


def markdown(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def with_spread(values: list[float]) -> str:
    return f"{round(fmean(values), 1) + 0:.1f}" + (f" ± {stdev(values):.1f}" if len(values) > 1 else "")


def suite_table(suite: str, scores: Scores) -> str:
    lines, untrained, machines, has_paper = [], [], set(), suite != "four_tasks"

    def per_task(rows: list[list[float]]) -> str:
        return ", ".join(f"{fmean(column):.0f}" for column in zip(*rows))

    for row in (row for row in ROWS if row.suite == suite):
        seeds = [seed for seed in row.seeds if row.flags(seed) in scores]
        runs = [scores[row.flags(seed)] for seed in seeds]
        machines |= {run["on"].removeprefix("1 x ") for run in runs}
        cells = (
            [with_spread([run[key] for run in runs]) for key in ("ap", "ft", "bwt")] if runs else ["not run", "", ""]
        )
        last = PUBLISHED.get(row.method, "") if has_paper else per_task([run["matrix"][-1] for run in runs])
        lines.append([f"`{row.method}`", *cells, ", ".join(map(str, seeds)), last])
        if runs and not untrained and "--no-instruction" not in row.method:
            untrained = runs[0]["untrained"]
    if untrained:
        lines.insert(
            0, ["untrained", f"{fmean(untrained):.1f}", "", "", "", "" if has_paper else per_task([untrained])]
        )
    head = ["method", "AP", "FT", "BWT", "seeds", "paper, T5-large: AP / FT" if has_paper else "final scores"]
    command = f"    python train.py --data FOLDER {Row(suite, 'METHOD').flags('SEED')}"
    return f"{command}\n\n{markdown(head, lines)}\n\nRun on: {'; '.join(sorted(machines)) or 'nothing yet'}."


def write_page(data: Path) -> None:
    tables = {suite: suite_table(suite, read_scores()) for suite in BUDGETS}
    rows = [[f"`{model}`", *row] for model in ROUTERS for row in routing_rows(model, data)]
    tables["routing"] = markdown(["model", *HEAD], rows)
    page = PAGE.read_text(encoding="utf-8")
    for name, table in tables.items():
        page = re.sub(f"(?s)(<!-- {name} -->).*?(<!-- end -->)", f"\\1\n\n{table}\n\n\\2", page)
    write_file(PAGE, page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="holds SuperNI/ and Long_Sequence/")
    parser.add_argument("--four-tasks", type=Path, required=True, help="see docs/results.md")
    parser.add_argument("--runs", type=Path, default=ROOT / "benchmarks" / "runs", help="where the runs are kept")
    parser.add_argument("--only", default="*", help="train only these, such as 'superni1/olora-*'; '' for none")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time; set OMP_NUM_THREADS=1 with more than one")
    given, recording = parser.parse_args(), Lock()

    def complete(row: Row, seed: int) -> None:
        out, data = given.runs / row.name(seed), given.four_tasks if row.suite == "four_tasks" else given.data
        if fnmatch.fnmatch(row.name(seed), given.only):
            flags = [*row.flags(seed).split(), "--data", data, "--out", out]
            subprocess.run([sys.executable, ROOT / "train.py", *flags], check=True)
        with recording:
            record(row.flags(seed), out)

    known = read_scores()
    missing = [(row, seed) for row in ROWS for seed in row.seeds if row.flags(seed) not in known]
    with ThreadPoolExecutor(given.jobs) as pool:
        list(pool.map(lambda job: complete(*job), missing))
    warnings.simplefilter("ignore")
    write_page(given.data)


if __name__ == "__main__":
    main()
