"""CSV and TSV as spreadsheets save them. The `csv` module has a global cell limit and cannot say what was quoted."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..messages import MiniclError, warn
from .records import Record, field_name
from .text import fault

DELIMITERS = ",\t;|"
MOST_ROWS_ABOVE_HEADER = 50
MOST_COLUMNS = 16_384  # as in a spreadsheet


class Row(NamedTuple):
    line: int  # on which it begins
    cells: list[str]
    width: int  # with its empty last cells


def read_table(
    text: str,
    path: Path,
    is_header: Callable[[Collection[str]], bool] | None,
    lone_column: bool = False,
) -> list[Record]:
    """Without `is_header` the table has none, and its columns are 1, 2, ... If no row is one, only names are read.

    With `lone_column`, a header of one name makes each line one cell, whatever it holds.
    """
    delimiters = DELIMITERS
    if declared := re.match(r'"?sep=(.)"?[,;\t ]*(?=\n)', text, re.IGNORECASE):
        delimiters, text = declared[1], text[declared.end() :]
    starts = {delimiter: first_rows(text, path, delimiter) for delimiter in delimiters}
    headers = [
        (row.line, -len(row.cells), delimiters.index(delimiter), row.cells)
        for delimiter, rows in starts.items()
        for row in rows
        if is_header and is_header([field_name(cell) for cell in row.cells])
    ]
    if headers:
        header_line, _, place, header = min(headers)
        delimiter = delimiters[place]
    else:
        delimiter = max(delimiters, key=lambda each: regularity(starts[each], each, path))
        first = next(
            (row for row in starts[delimiter] if row.width > 1), next(iter(starts[delimiter]), None)
        )
        if (
            first
            and is_header
            and first.width == 1
            and len(starts[delimiter]) > MOST_ROWS_ABOVE_HEADER
        ):
            later = islice(
                split_rows(text, path, delimiter, quoting=False), 10 * MOST_ROWS_ABOVE_HEADER
            )
            if any(is_header([field_name(cell) for cell in row.cells]) for row in later):
                raise MiniclError(
                    f"{path} needs a header row with at most {MOST_ROWS_ABOVE_HEADER} rows above it."
                )
        if first and is_header:
            return [
                Record(first.cells, [None] * len(first.cells), first.line)
            ]  # for the message to show
        header_line, header = 0, [str(column + 1) for column in range(first.width if first else 0)]
    if (
        lone_column
        and len(header) == 1
        and delimiter not in text.split("\n", header_line)[header_line - 1]
    ):
        delimiter = "\0"  # which no text holds
    if len(header) > MOST_COLUMNS:
        raise fault(
            path, header_line, f"{len(header):,} columns, and the limit is {MOST_COLUMNS:,}."
        )
    rows = split_tabs(text, path) if delimiter == "\t" else split_rows(text, path, delimiter)
    body = [row for row in rows if row.line > header_line]
    if is_header:
        body = [row for row in body if row.cells != header]  # joined files repeat the header
    records = []
    for line, cells, _ in body:
        if len(cells) > len(header):
            cause = f"{len(cells)} cells under a header of {len(header)}. Put text that holds {delimiter!r} in quotes."
            raise fault(path, line, cause)
        records.append(Record(header, [cell or None for cell in cells], line))
    if swallowing := [
        row.line
        for row in body
        if any(holds_rows(cell, delimiter, len(header)) for cell in row.cells)
    ]:
        warn(
            f"{path}, line {swallowing[0]}: a quoted cell holds lines that look like rows. Is its quote just text?"
        )
    if shifted := shifted_lines(body, len(header)):
        warn(
            f"{path}, line {shifted[0]}: more cells than the header and the other rows (rows like it: {len(shifted)}). "
            f"If a text there holds {delimiter!r}, put it in quotes."
        )
    return records


def shifted_lines(rows: list[Row], columns: int) -> list[int]:
    """A delimiter in unquoted text moves the later cells to the right, which an empty last column would hide."""
    if not rows:
        return []
    (width, filled), _ = Counter((row.width, len(row.cells)) for row in rows).most_common(1)[0]
    return [row.line for row in rows if row.width > max(width, columns) and len(row.cells) > filled]


def holds_rows(cell: str, delimiter: str, columns: int) -> bool:
    if delimiter not in cell or "\n" not in cell:
        return False
    inner = cell.split("\n")[1:-1]
    return delimiter == "\t" or (
        len(inner) > 1 and all(line.count(delimiter) == columns - 1 for line in inner)
    )


def first_rows(text: str, path: Path, delimiter: str, quoting: bool = True) -> list[Row]:
    rows = []
    try:
        for row in islice(split_rows(text, path, delimiter, quoting), MOST_ROWS_ABOVE_HEADER + 1):
            rows.append(row)
    except (
        MiniclError
    ):  # quotes look broken under the wrong delimiter, and between tabs they may be just text
        return (
            first_rows(text, path, delimiter, quoting=False)
            if delimiter == "\t" and not rows
            else rows
        )
    return rows


def regularity(rows: list[Row], delimiter: str, path: Path) -> tuple[bool, int, int]:
    """Under the right delimiter, many rows have the same number of cells."""
    widths = Counter(row.width for row in rows if row.width > 1).most_common(1)
    width, count = widths[0] if widths else (0, 0)
    return bool(count) and delimiter == "\t" and path.suffix.lower() == ".tsv", count, width


def split_rows(text: str, path: Path, delimiter: str, quoting: bool = True) -> Iterator[Row]:
    """Rows that are not empty, without their empty last cells. Only quotes keep the spaces around a cell."""
    stop = re.escape(delimiter) + r"\n"
    quoted = r' *"(?P<quoted>[^"]*(?:""[^"]*)*)" *|(?! *")' if quoting else ""
    cell_pattern = re.compile(rf"(?:{quoted}(?P<bare>[^{stop}]*))(?P<end>[{stop}]|\Z)")
    position, line, first_line = 0, 1, 1
    cells: list[str] = []
    while position < len(text) or cells:
        found = cell_pattern.match(text, position)
        if not found:
            cause = 'a quoted cell is not closed, or has text after its end. Write a quote inside a cell as "".'
            raise fault(path, line, cause)
        cells.append(
            found["quoted"].replace('""', '"') if found["bare"] is None else found["bare"].strip()
        )
        position, line = found.end(), line + found[0].count("\n")
        if found["end"] != delimiter:
            width = len(cells)
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield Row(first_line, cells, width)
            first_line, cells = line, []


def split_tabs(text: str, path: Path) -> list[Row]:
    """Spreadsheets quote the cells of a TSV file. Many scripts do not, and their quotes are just text."""
    plain = list(split_rows(text, path, "\t", quoting=False))
    filled, widths = {len(row.cells) for row in plain} - {1}, {row.width for row in plain} - {1}
    every_line_is_a_row = len(filled) == 1 or len(widths) == 1
    try:
        rows = list(split_rows(text, path, "\t"))
    except MiniclError:
        if every_line_is_a_row:
            return plain
        raise
    for line, cells, _ in rows:
        if every_line_is_a_row and any("\t" in cell and "\n" in cell for cell in cells):
            raise fault(
                path,
                line,
                "a quote may be text, or may open a cell of several lines. Save the file as CSV.",
            )
    return rows
