"""Trains whatever runs of docs/results.md are missing, then writes that page's tables.

    python -m benchmarks.results --data BENCHMARK_FOLDER --four-tasks FOUR_TASK_FOLDER

It can be stopped at any time: every run resumes. A run that has not finished is listed as not run.
"""

import argparse
import fnmatch
import re
import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

from benchmarks.routing import routing_rows
from minicl.evaluation.compare import read_results, summarize_runs

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "results.md"
MODEL = "google-t5/t5-small"
COMMON = f"--model {MODEL} --batch-size 16 --lr 3e-3 --lora-rank 4 --lora-alpha 32"
BUDGETS = {
    "four_tasks": f"{COMMON} --tasks task363,task1510,task875,task591 --epochs 3",
    "superni1": f"{COMMON} --order superni1 --max-train 128 --max-test 50 --epochs 3",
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
    flags: str  # the method, then any other flags
    seeds: tuple[int, ...] = (42,)

    def folder(self, runs: Path, seed: int) -> Path:
        return runs / self.suite / f"{self.flags.replace(' --', '+')}-{seed}"


ROWS = [
    *(Row("four_tasks", method) for method in ("seqlora", "inclora", "olora")),
    Row("four_tasks", "inflora", (42, 1, 2)),
    Row("four_tasks", "gainlora_olora"),
    Row("four_tasks", "gainlora_inflora", (42, 1, 2)),
    Row("four_tasks", "routed_lora"),
    Row("four_tasks", "routed_lora --warm-start"),
    *(Row("four_tasks", f"{method} --no-instruction") for method in GATED),
    *(Row("superni1", method) for method in (*PUBLISHED, "routed_lora", "separate")),
]


def is_finished(folder: Path) -> bool:
    return (folder / "results.json").exists() and read_results(folder)["complete"]


def markdown(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def suite_table(suite: str, runs: Path) -> str:
    lines, untrained, has_paper = [], None, suite == "superni1"
    for row in (row for row in ROWS if row.suite == suite):
        cells = ["not run", "", "", ""]
        if folders := [folder for seed in row.seeds if is_finished(folder := row.folder(runs, seed))]:
            (summary,) = summarize_runs(folders)
            spread = {name: summary[f"{name}_std"] for name in ("ap", "ft", "bwt")}
            cells = [f"{summary[k]:.1f}" + ("" if std is None else f" ± {std:.1f}") for k, std in spread.items()]
            cells.append(", ".join(map(str, summary["seeds"])))
            if "--no-instruction" not in row.flags:
                untrained = untrained or read_results(folders[0])["untrained"]
        lines.append([f"`{row.flags}`", *cells, *[PUBLISHED.get(row.flags, "")] * has_paper])
    if untrained:
        lines.insert(0, ["untrained", f"{sum(untrained) / len(untrained):.1f}", *[""] * (3 + has_paper)])
    head = ["method", "AP", "FT", "BWT", "seeds", *["paper, T5-large: AP / FT"] * has_paper]
    return f"    python train.py --method METHOD --seed SEED --data FOLDER {BUDGETS[suite]}\n\n{markdown(head, lines)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="holds SuperNI/ and Long_Sequence/")
    parser.add_argument("--four-tasks", type=Path, required=True, help="see docs/results.md")
    parser.add_argument("--runs", type=Path, default=ROOT / "benchmarks" / "runs", help="where the runs are kept")
    parser.add_argument("--only", default="*", help="train only these, such as 'superni1/olora-*'; '' for none")
    flags = parser.parse_args()
    for row in ROWS:
        for seed in row.seeds:
            out, data = row.folder(flags.runs, seed), flags.data if row.suite == "superni1" else flags.four_tasks
            if fnmatch.fnmatch(f"{row.suite}/{out.name}", flags.only) and not is_finished(out):
                settings = f"--method {row.flags} --seed {seed} {BUDGETS[row.suite]}".split()
                subprocess.run([sys.executable, ROOT / "train.py", *settings, "--data", data, "--out", out], check=True)
    warnings.simplefilter("ignore")
    head = ["learned", "right branch", "wrong branch", "sent to the base model", "foreign prompts given a branch"]
    tables = {suite: suite_table(suite, flags.runs) for suite in BUDGETS}
    tables["routing"] = markdown(head, routing_rows(MODEL, flags.data))
    page = PAGE.read_text(encoding="utf-8")
    for name, table in tables.items():
        page = re.sub(f"(?s)(<!-- {name} -->).*?(<!-- end -->)", f"\\1\n\n{table}\n\n\\2", page)
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
