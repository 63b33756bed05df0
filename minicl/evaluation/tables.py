"""A comparison's rows as text, Markdown, CSV, LaTeX or JSON."""

import csv
import io
import json
import re
from collections.abc import Callable
from typing import Any

from .text import format_number, format_setting, format_table, printable

Row = dict[str, Any]
FIGURES = ("ap", "ft", "bwt")
EXTRA_FIGURES = {
    "fwt": "forward transfer",
    "watched": "change on watched tasks",
}  # where any run has them
LATEX_ESCAPES = str.maketrans(
    {c: "\\" + c for c in "&%$#_{}"}
    | {
        c: "{" + c + "}" for c in "[*"
    }  # at the start of a row, LaTeX would read these as part of the \\ before
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def cells(
    rows: list[Row], escape: Callable[[str], str] = str, plus_minus: str = "±"
) -> list[list[str]]:
    def figure(row: Row, name: str) -> str:
        spread = row[f"{name}_std"]
        return format_number(row[name], 2) + (
            "" if spread is None else f" {plus_minus} {spread:.2f}"
        )

    names = [key.removesuffix("_std") for key in rows[0] if key.endswith("_std")]
    # Papers use FT for forgetting and for forward transfer, so beside the second both are spelled out.
    spelled = EXTRA_FIGURES | ({"ft": "forgetting"} if "fwt" in names else {})
    table = [
        [
            "method",
            *(spelled.get(name, name.upper() if name in FIGURES else name) for name in names),
            "seeds",
        ]
    ]
    for row in rows:
        label, seeds = (escape(printable(format_setting(row[key]))) for key in ("label", "seeds"))
        table.append([label, *(figure(row, name) for name in names), seeds])
    return table


def as_text(rows: list[Row], notes: list[str]) -> str:
    return "\n".join([format_table(cells(rows), gap=3), *(f"Note: {note}" for note in notes)])


def as_markdown(rows: list[Row], notes: list[str]) -> str:
    def escape(text: str) -> str:
        # An underscore inside a word is plain text already.
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    head, *body = (f"| {' | '.join(line)} |" for line in cells(rows, escape))
    rule = "|---|" + "--:|" * (len(cells(rows)[0]) - 2) + "---|"
    return "\n".join([head, rule, *body, *(f"\nNote: {escape(note)}" for note in notes)])


def as_latex(rows: list[Row], notes: list[str]) -> str:
    table = cells(rows, lambda text: text.translate(LATEX_ESCAPES), r"$\pm$")
    head, *body = (re.sub(r"(?<=& )-(?=\d)", "$-$", " & ".join(line)) + r" \\" for line in table)
    lines = [
        rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 2)}l}}",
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
    writer = csv.DictWriter(
        text, [key for key in rows[0] if key != "runs"], extrasaction="ignore", lineterminator="\n"
    )
    writer.writeheader()
    for row in rows:
        seeds = " ".join(map(format_setting, row["seeds"]))
        writer.writerow(
            row
            | {"label": printable(row["label"]), "method": printable(row["method"]), "seeds": seeds}
        )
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
