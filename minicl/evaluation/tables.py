"""Format a comparison of runs as text, Markdown, CSV, LaTeX or JSON."""

import csv
import io
import json
import re
from collections.abc import Callable
from typing import Any

from .text import format_number, format_setting, format_table, printable

Row = dict[str, Any]
FIGURES = ("ap", "ft", "bwt")
# These columns are shown only if some run has them.
EXTRA_FIGURES = {"fwt": "forward transfer", "watched": "change on watched tasks"}
# Each cost's heading, its unit, and its number of decimals.
COSTS = {
    "trained_parameters": ("trained parameters", 1, 0),
    "stored_parameters": ("stored parameters", 1, 0),
    "seconds": ("seconds", 1, 0),
    "peak_bytes": ("peak GiB", 2**30, 2),
}
LATEX_ESCAPES = str.maketrans(
    {c: "\\" + c for c in "&%$#_{}"}
    # At the start of a row, LaTeX would read these two as part of the preceding \\.
    | {"[": "{[}", "*": "{*}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def cells(
    rows: list[Row], escape: Callable[[str], str] = str, plus_minus: str = "±"
) -> list[list[str]]:
    """Return the table as strings, with the header first."""
    names = [key.removesuffix("_std") for key in rows[0] if key.endswith("_std")]
    headings = {name: name.upper() for name in FIGURES} | EXTRA_FIGURES
    headings |= {name: f"{name} AP" for name in names if f"{name} FT" in names}
    if "fwt" in names:
        # Papers use FT for both forgetting and forward transfer, so spell both out.
        headings["ft"] = "forgetting"

    def text(value: Any) -> str:
        return escape(printable(format_setting(value)))

    def figure(row: Row, name: str) -> str:
        mean = format_number(row[name], 2)
        spread = row[f"{name}_std"]
        return mean if spread is None else f"{mean} {plus_minus} {spread:.2f}"

    columns = [["method", *(text(row["label"]) for row in rows)]]
    if "split" in rows[0]:
        columns.append(["split", *(row["split"].replace("dev", "validation") for row in rows)])
    columns += [[headings.get(x, x), *(figure(row, x) for row in rows)] for x in names]
    if "versus" in rows[0]:
        columns.append([text(f"AP minus {rows[0]['versus']}"), *map(signed_difference, rows)])
        columns.append([text("95% interval"), *map(interval, rows)])
    for name, (heading, unit, decimals) in COSTS.items():
        if name in rows[0]:
            costs = ("-" if x[name] is None else f"{x[name] / unit:,.{decimals}f}" for x in rows)
            columns.append([heading, *costs])
    columns.append(["seeds", *(text(row["seeds"]) for row in rows)])
    return [list(line) for line in zip(*columns)]


def signed_difference(row: Row) -> str:
    return "-" if row["difference"] is None else f"{row['difference']:+.2f}"


def interval(row: Row) -> str:
    return "-" if row["low"] is None else f"{row['low']:+.2f} to {row['high']:+.2f}"


def as_text(rows: list[Row], notes: list[str]) -> str:
    return "\n".join([format_table(cells(rows), gap=3), *(f"Note: {note}" for note in notes)])


def as_markdown(rows: list[Row], notes: list[str]) -> str:
    def escape(text: str) -> str:
        # An underscore inside a word needs no escape.
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    table = cells(rows, escape)
    head, *body = (f"| {' | '.join(line)} |" for line in table)
    rule = "|---|" + "--:|" * (len(table[0]) - 2) + "---|"
    return "\n".join([head, rule, *body, *(f"\nNote: {escape(note)}" for note in notes)])


def as_latex(rows: list[Row], notes: list[str]) -> str:
    table = cells(rows, lambda text: text.translate(LATEX_ESCAPES), r"$\pm$")
    minus_sign = re.compile(r"(?:(?<=& )|(?<=\d to ))-(?=\d)")
    head, *body = (minus_sign.sub("$-$", " & ".join(line)) + r" \\" for line in table)
    alignment = "l" + "r" * (len(table[0]) - 2) + "l"
    lines = [
        r"\begin{tabular}{" + alignment + "}",
        r"\hline",
        head,
        r"\hline",
        *body,
        r"\hline",
        r"\end{tabular}",
    ]
    return "\n".join([*(f"% Note: {note}" for note in notes), *lines])


def as_csv(rows: list[Row], notes: list[str]) -> str:
    text = io.StringIO()
    columns = [key for key in rows[0] if key != "runs"]
    writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for row in rows:
        formatted = {
            "label": printable(row["label"]),
            "method": printable(row["method"]),
            "seeds": " ".join(map(format_setting, row["seeds"])),
        }
        if "versus" in row:
            formatted["versus"] = printable(row["versus"])
        writer.writerow(row | formatted)
    return text.getvalue().rstrip("\n")


def as_json(rows: list[Row], notes: list[str]) -> str:
    return json.dumps({"rows": rows, "notes": notes}, indent=1)


FORMATS = {
    "text": as_text,
    "markdown": as_markdown,
    "csv": as_csv,
    "latex": as_latex,
    "json": as_json,
}
