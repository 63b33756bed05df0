"""The score matrix: its summary figures, and its tables for the terminal."""

import unicodedata
from collections.abc import Sequence
from statistics import fmean

# Row j holds the scores on tasks 0..j after learning task j. None: not scored.
Matrix = Sequence[Sequence[float | None]]
FIGURES = ("ap", "ft", "bwt")
LONGEST_NAME = 24  # with 15 tasks, a line then fits in 120 columns


def summarize(matrix: Matrix) -> dict[str, float | None]:
    """Average performance, forgetting and backward transfer; None for one that needs an absent score."""

    def mean_of_all(values: Sequence[float | None]) -> float | None:
        present = [value for value in values if value is not None]
        return fmean(present) if present and len(present) == len(values) else None

    final = matrix[-1] if matrix else []
    forgetting: list[float | None] = []
    transfer: list[float | None] = []
    for task, last in enumerate(final[:-1]):
        earlier = [row[task] for row in matrix[task:-1]]
        scored = [value for value in earlier if value is not None]
        forgetting.append(None if last is None or len(scored) < len(earlier) else max(scored) - last)
        transfer.append(None if last is None or earlier[0] is None else last - earlier[0])
    return {"ap": mean_of_all(final), "ft": mean_of_all(forgetting), "bwt": mean_of_all(transfer)}


def format_number(value: float | None, digits: int = 1) -> str:
    return "-" if value is None else f"{round(value, digits) + 0.0:.{digits}f}"  # adding 0.0 turns -0.0 into 0.0


def printable(text: str) -> str:
    """One line that any stream takes: control characters and lone surrogates are spelled out."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") else c for c in text)


def shorten(name: str, length: int = LONGEST_NAME) -> str:
    """Cuts the middle, since names often differ only at one end."""
    name, tail = printable(name), length // 3
    return name if len(name) <= length else f"{name[: length - tail - 2]}..{name[-tail:]}"


def display_width(text: str) -> int:
    return sum(0 if unicodedata.category(c) == "Mn" else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def format_table(rows: Sequence[Sequence[str]], gap: int = 2) -> str:
    """The first column is set to the left, the others to the right. No row is longer than the first."""
    widths = [max(display_width(row[i]) for row in rows if i < len(row)) for i in range(len(rows[0]))]
    lines = []
    for row in rows:
        padding = [" " * (width - display_width(cell)) for cell, width in zip(row, widths)]
        cells = [row[0] + padding[0], *(pad + cell for pad, cell in zip(padding[1:], row[1:]))]
        lines.append((" " * gap).join(cells).rstrip())
    return "\n".join(lines)


def format_matrix(tasks: Sequence[str], matrix: Matrix, untrained: Sequence[float | None] | None = None) -> str:
    """Rows carry the tasks' names and numbers, columns the numbers alone, so that long sequences fit."""
    count = len(matrix)
    rows = [["after \\ score on", *(f"{number:5}" for number in range(1, count + 1))]]
    if untrained:
        rows.append(["   untrained", *map(format_number, untrained[:count])])
    for number, (task, row) in enumerate(zip(tasks, matrix), 1):
        rows.append([f"{number:2} {shorten(task)}", *map(format_number, row)])
    figures = "   ".join(f"{name.upper()} {format_number(value, 2)}" for name, value in summarize(matrix).items())
    return f"{format_table(rows, gap=1)}\n{figures}"


def format_scores(scores: dict[str, float]) -> str:
    rows = [[printable(task), format_number(value, 2)] for task, value in scores.items()]
    average = fmean(scores.values()) if scores else None
    return format_table([["task", "score"], *rows, ["AP", format_number(average, 2)]])
