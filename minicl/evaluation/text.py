"""Numbers, names and tables as plain text."""

import unicodedata
from collections.abc import Sequence
from typing import Any

LONGEST_NAME = 24  # with 15 tasks, a line of the matrix then fits in 120 columns
MOST_NAMED = 3
# Marks that reorder the text after them, and the two code points that XML forbids.
DISRUPTIVE = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069\ufffe\uffff"


def format_number(value: float | None, digits: int = 1) -> str:
    return (
        "-" if value is None else f"{round(value, digits) + 0.0:.{digits}f}"
    )  # adding 0.0 turns -0.0 into 0.0


def format_setting(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(format_setting, value))
    return "none" if value is None else str(value)


def printable(text: str) -> str:
    """One line that any stream takes: control characters and lone surrogates are spelled out."""
    if text.isprintable():
        return text
    hidden = ("Cc", "Cs", "Zl", "Zp")
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in hidden or c in DISRUPTIVE else c for c in text
    )


def as_text(text: str, encoding: str | None = None) -> str:
    """Lines for a terminal, which must neither obey them nor fail to encode them."""
    lines = ("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))
    return (
        "\n".join(lines).encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")
    )


def display_width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = [c for c in text if unicodedata.category(c) not in ("Mn", "Me", "Cf")]
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def shorten(name: str, width: int = LONGEST_NAME) -> str:
    """Cuts the middle, since names often differ only at one end."""
    name = printable(name)
    if display_width(name) <= width:
        return name
    head, tail = name[:width], name[-(width // 3) :]
    while display_width(tail) > width // 3:
        tail = tail[1:]
    while display_width(f"{head}..{tail}") > width:
        head = head[:-1]
    return f"{head}..{tail}"


def some_of(items: Sequence[str], most: int = MOST_NAMED) -> str:
    named = ", ".join(items[:most])
    return named if len(items) <= most else f"{named} and {len(items) - most} more"


def format_table(rows: Sequence[Sequence[str]], gap: int = 2) -> str:
    """The first column is set to the left, the others to the right. No row is longer than the first."""
    widths = [
        max(display_width(row[i]) for row in rows if i < len(row)) for i in range(len(rows[0]))
    ]
    lines = []
    for row in rows:
        padding = [" " * (width - display_width(cell)) for cell, width in zip(row, widths)]
        cells = [row[0] + padding[0], *(pad + cell for pad, cell in zip(padding[1:], row[1:]))]
        lines.append((" " * gap).join(cells).rstrip())
    return "\n".join(lines)
