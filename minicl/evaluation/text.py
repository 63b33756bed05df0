"""Numbers, names and tables as plain text."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

Cell = str | float | None  # text, a score, or a score that was not measured
Table = Sequence[Sequence[Cell]]  # the first row has the headings, and no row is longer

# Control characters, line separators, bidirectional marks (which reorder the text after them),
# lone surrogates, and two code points that XML forbids.
UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def format_cell(value: Cell, digits: int = 1) -> str:
    if isinstance(value, str):
        return value
    return "-" if value is None else f"{value:z.{digits}f}"  # z drops the sign of -0.0


def format_setting(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(format_setting, value))
    return "none" if value is None else str(value)


def printable(text: str, keep: str = "") -> str:
    """Escape the characters that are unsafe to show, except for those in `keep`."""
    return UNSAFE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def as_text(text: str, encoding: str | None = None) -> str:
    """Escape what a terminal would interpret or could not encode. Tabs and newlines are kept."""
    encoding = encoding or "utf-8"
    return printable(text, keep="\t\n").encode(encoding, "backslashreplace").decode(encoding)


def display_width(text: str) -> int:
    """Return the width in terminal columns: 0 for a combining mark, 2 for a wide character."""
    spacing = [c for c in text if unicodedata.category(c) not in ("Mn", "Me", "Cf")]
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def shorten(name: str, width: int) -> str:
    """Shorten a name by cutting out its middle, since names often differ only at one end."""
    name = printable(name)
    if display_width(name) <= width:
        return name
    head, tail = name[:width], name[-(width // 3) :]
    while display_width(f"{head}..{tail}") > width:
        head = head[:-1]
    return f"{head}..{tail}"


def format_table(table: Table, digits: int = 1, gap: int = 2) -> str:
    """Align the first column left and the others right."""
    rows = [[printable(format_cell(cell, digits)) for cell in row] for row in table]
    widths = []
    for column in range(len(rows[0])):
        widths.append(max(display_width(row[column]) for row in rows if column < len(row)))
    lines = []
    for row in rows:
        padding = [" " * (width - display_width(cell)) for cell, width in zip(row, widths)]
        cells = [row[0] + padding[0]]
        cells += [pad + cell for pad, cell in zip(padding[1:], row[1:])]
        lines.append((" " * gap).join(cells).rstrip())
    return "\n".join(lines)
