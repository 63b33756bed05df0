"""Plain-text formatting of numbers, names and tables."""

import unicodedata
from collections.abc import Sequence
from typing import Any

MAX_NAME_WIDTH = 24  # with 15 tasks, a line of the matrix then fits in 120 columns
# Unicode categories: control characters, surrogates, and line and paragraph separators.
UNPRINTABLE = ("Cc", "Cs", "Zl", "Zp")
# Bidirectional marks, which reorder the text after them, and two code points that XML forbids.
DISRUPTIVE = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069\ufffe\uffff"


def format_number(value: float | None, digits: int = 1) -> str:
    if value is None:
        return "-"
    rounded = round(value, digits) + 0.0  # adding 0.0 turns -0.0 into 0.0
    return f"{rounded:.{digits}f}"


def format_setting(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(format_setting, value))
    return "none" if value is None else str(value)


def printable(text: str) -> str:
    """Escape control characters and lone surrogates, giving one line that is safe to print."""
    if text.isprintable():
        return text
    parts = []
    for character in text:
        if unicodedata.category(character) in UNPRINTABLE or character in DISRUPTIVE:
            character = ascii(character)[1:-1]
        parts.append(character)
    return "".join(parts)


def as_text(text: str, encoding: str | None = None) -> str:
    """Escape what a terminal would interpret or could not encode. Tabs and newlines are kept."""
    encoding = encoding or "utf-8"
    lines = ["\t".join(map(printable, line.split("\t"))) for line in text.split("\n")]
    return "\n".join(lines).encode(encoding, "backslashreplace").decode(encoding)


def display_width(text: str) -> int:
    """Return the width in terminal columns: 0 for a combining mark, 2 for a wide character."""
    if text.isascii():
        return len(text)
    spacing = [c for c in text if unicodedata.category(c) not in ("Mn", "Me", "Cf")]
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def shorten(name: str, width: int = MAX_NAME_WIDTH) -> str:
    """Shorten a name by cutting out its middle, since names often differ only at one end."""
    name = printable(name)
    if display_width(name) <= width:
        return name
    head, tail = name[:width], name[-(width // 3) :]
    while display_width(tail) > width // 3:
        tail = tail[1:]
    while display_width(f"{head}..{tail}") > width:
        head = head[:-1]
    return f"{head}..{tail}"


def format_table(rows: Sequence[Sequence[str]], gap: int = 2) -> str:
    """Align the first column left and the others right. No row may be longer than the first."""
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
