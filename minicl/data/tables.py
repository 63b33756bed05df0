"""CSV and TSV as spreadsheets save them. The `csv` module has a global cell limit and cannot say what was quoted."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from ..messages import MiniclError, warn
from .records import Record, field_name
from .text import fault

DELIMITERS = ",\t;|"
MOST_ROWS_ABOVE_HEADER = 50


class Row(NamedTuple):
    line: int  # on which it begins
    cells: list[str]
    width: int  # with its empty last cells


def read_table(text: str, path: Path, is_header: Callable[[Collection[str]], bool]) -> list[Record]:
    delimiters = DELIMITERS
    if declared := re.match(r'"?sep=(.)"?[,;\t ]*(?=\n)', text, re.IGNORECASE):
        delimiters, text = declared[1], text[declared.end() :]
    delimiter, header_line, header = find_header(text, path, delimiters, is_header)
    rows = split_tabs(text, path) if delimiter == "\t" else split_rows(text, path, delimiter)
    body = [row for row in rows if row.line > header_line and row.cells != header]  # joined files repeat the header
    records = []
    for line, cells, _ in body:
        if len(cells) > len(header):
            cause = f"{len(cells)} cells under a header of {len(header)}. Put text that holds {delimiter!r} in quotes."
            raise fault(path, line, cause)
        records.append(Record(((name, cell or None) for name, cell in zip_longest(header, cells) if name), line))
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


def find_header(
    text: str, path: Path, delimiters: str, is_header: Callable[[Collection[str]], bool]
) -> tuple[str, int, list[str]]:
    """The first row with the wanted names, under any delimiter. Else the likeliest row, for the message to show."""
    rows = []
    for delimiter in delimiters:
        with suppress(MiniclError):  # quotes look broken under the wrong delimiter
            for line, cells, _ in islice(split_rows(text, path, delimiter), MOST_ROWS_ABOVE_HEADER + 1):
                rows.append((delimiter, line, cells))
    if headers := [row for row in rows if is_header([field_name(cell) for cell in row[2]])]:
        return min(headers, key=lambda row: (row[1], -len(row[2])))
    return min(rows, key=lambda row: (len(row[2]) < 2, row[1], -len(row[2])), default=(delimiters[0], 0, []))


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
        cells.append(found["quoted"].replace('""', '"') if found["bare"] is None else found["bare"].strip())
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
    every_line_is_a_row = len({len(row.cells) for row in plain if len(row.cells) > 1}) == 1
    try:
        rows = list(split_rows(text, path, "\t"))
    except MiniclError:
        if every_line_is_a_row:
            return plain
        raise
    for line, cells, _ in rows:
        if every_line_is_a_row and any("\t" in cell and "\n" in cell for cell in cells):
            raise fault(path, line, "a quote may be text, or may open a cell of several lines. Save the file as CSV.")
    return rows
