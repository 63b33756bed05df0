"""Read CSV and TSV files as spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple

from ...core.messages import MiniclError, warn
from .records import Record, field_name
from .text import MOST_BYTES

DELIMITERS = ",\t;|"
NO_DELIMITER = "\0"  # no text holds it, so each line is one cell
DECLARATION = re.compile(r'"?sep=([^"\n])"?[,;\t ]*(?=\n)', re.IGNORECASE)  # as Excel reads it
MOST_ROWS_ABOVE_HEADER = 50
STRAY_QUOTE = (
    'If its quote is text, write it as "" inside a quoted cell, or save the file as JSONL.'
)
HeaderTest = Callable[[Collection[str]], bool]  # whether these names have the wanted fields


class Row(NamedTuple):
    line: int  # on which it begins
    cells: list[str]  # without empty cells at the end
    width: int  # with them


class Header(list[str]):
    """A table's column names, with what is needed to write it back as it came."""

    delimiter = suffix = ""
    is_declared = False


def read_table(
    text: str, path: Path, is_header: HeaderTest | None, every_row: bool, may_be_lines: bool
) -> list[Record]:
    """Read the rows below the header. Without `is_header`, the columns are named 1, 2, ...

    With `every_row`, empty rows are kept, so that predictions line up with the input.
    With `may_be_lines`, a .txt file without tabs or a header has one text on each line.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MOST_BYTES))
    declared, suffix = DECLARATION.match(text), path.suffix.lower()
    lines = io.StringIO(text[declared.end() :] if declared else text).readlines()
    delimiters = declared[1] if declared else DELIMITERS
    if may_be_lines and not is_header and suffix == ".txt" and "\t" not in text:
        delimiters = NO_DELIMITER
    starts = {}
    for delimiter in delimiters:
        filled = (row for row in split_rows(lines, path, delimiter) if row.cells)
        starts[delimiter] = list(islice(filled, MOST_ROWS_ABOVE_HEADER + 1))

    if is_header and (found := find_header(starts, lines, is_header, every_row)):
        delimiter, top = found
    else:
        delimiter, top = first_full_row(starts, suffix)
        if is_header:  # the caller may still recognise these names, or else lists them in its error
            rows = starts[delimiter] or [top]
            top = next((x for x in rows if x.cells[1:]), top) if is_divided(rows) else rows[0]
            return [Record(top.cells, [None] * len(top.cells), top.line)] if top.cells else []
        top = Row(0, [str(column + 1) for column in range(top.width)], top.width)
    if top.width == 1:  # the table has one column, so any delimiter in it is text
        delimiter = NO_DELIMITER

    header = Header(top.cells)
    header.delimiter, header.suffix, header.is_declared = delimiter, suffix, bool(declared)
    rows = [row for row in all_rows(lines, path, delimiter) if row.line > top.line]
    check_cells([row for row in rows if row.cells], header, path, every_row and not is_header)
    if not every_row:  # joined files repeat their header
        rows = [row for row in rows if row.cells and not (is_header and row.cells == header)]
    while rows and not rows[-1].cells:
        rows.pop()
    return [Record(header, [cell or None for cell in row.cells], row.line) for row in rows]


def find_header(
    starts: dict[str, list[Row]], lines: list[str], is_header: HeaderTest, is_strict: bool
) -> tuple[str, Row] | None:
    """Return the first row that passes `is_header`, and the delimiter under which it does.

    With `is_strict`, a row in the middle of the data never counts. That matters when one cell with
    the right word is enough to pass.
    """
    found = []
    for delimiter, rows in starts.items():
        for index, row in enumerate(rows):
            above = [x.cells for x in rows[:index] if not x.cells[0].startswith("# ")]  # comments
            as_full = sum(len(cells) >= len(row.cells) for cells in above)
            is_data = as_full > 2 or (as_full and lines[row.line - 2].strip(f'{delimiter}" \n'))
            if not (is_strict and is_data) and is_header(list(map(field_name, row.cells))):
                found.append((delimiter, row))
    return min(found, key=lambda each: (each[1].line, -each[1].width), default=None)


def first_full_row(starts: dict[str, list[Row]], suffix: str) -> tuple[str, Row]:
    """Return the delimiter under which most rows are equally wide, and the first row with it."""

    def regularity(delimiter: str) -> tuple[bool, int, int]:
        widths = Counter(row.width for row in starts[delimiter] if row.width > 1)
        is_text = delimiter in ";|" and not is_divided(starts[delimiter])
        width, count = widths.most_common(1)[0] if widths and not is_text else (0, 0)
        return bool(count) and delimiter == "\t" and suffix == ".tsv", count, width

    delimiter = max(starts, key=regularity)
    rows = starts[delimiter] or [Row(0, [], 1)]
    return delimiter, next((row for row in rows if row.width > 1), rows[0])


def is_divided(rows: list[Row]) -> bool:
    """Return whether most rows below any title have several cells."""
    below = list(dropwhile(lambda row: row.width == 1, rows))
    count = sum(row.width > 1 for row in below)
    return 2 * count >= len(below) and count >= min(2, len(rows))


def split_rows(lines: list[str], path: Path, delimiter: str, **dialect: Any) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, **dialect)
    start = 0
    try:
        for cells in reader:
            width, bare = len(cells), [cell.strip() for cell in cells]
            if bare != cells:  # only a quoted cell keeps the spaces around it
                source = "".join(lines[start : reader.line_num]).replace('""', "\0")
                quoted = ['"' + cell.replace('"', "\0") + '"' in source for cell in cells]
                cells = [x if is_quoted else y for x, y, is_quoted in zip(cells, bare, quoted)]
            while cells and not cells[-1].strip():
                cells.pop()
            yield Row(start + 1, cells, width)
            start = reader.line_num
    except csv.Error:
        raise MiniclError(
            f"{path}, line {start + 1}: a quoted cell is not closed, or has text after its end. "
            'Write a quote inside a cell as "".'
        ) from None


def quoted_rows(lines: list[str], path: Path, delimiter: str) -> list[Row]:
    """Refuse broken quotes. `strict` also refuses spaces after one, so it checks a tidied copy."""
    padding = re.compile(f'" +(?={re.escape(delimiter)}|$)')
    tidied = [padding.sub('"', line) for line in lines]
    rows = list(split_rows(tidied, path, delimiter, strict=True))
    return rows if tidied == lines else list(split_rows(lines, path, delimiter))


def all_rows(lines: list[str], path: Path, delimiter: str) -> list[Row]:
    if delimiter == NO_DELIMITER and path.suffix.lower() == ".txt":
        return list(split_rows(lines, path, delimiter, quoting=csv.QUOTE_NONE))
    if delimiter != "\t":
        return quoted_rows(lines, path, delimiter)
    # Spreadsheets quote the cells of a TSV file, but for many scripts quotes are text.
    plain = list(split_rows(lines, path, "\t", quoting=csv.QUOTE_NONE))
    filled = {len(row.cells) for row in plain if row.cells} - {1}
    widths = {row.width for row in plain if row.cells} - {1}
    every_line_is_a_row = len(filled) == 1 or len(widths) == 1
    try:
        rows = quoted_rows(lines, path, "\t")
    except MiniclError:
        if every_line_is_a_row:
            return plain
        raise
    for line, cells, _ in rows if every_line_is_a_row else ():
        if any("\t" in cell and "\n" in cell for cell in cells):
            raise MiniclError(
                f"{path}, line {line}: a quote may be text, or may open a cell of several lines. "
                "Save the file as CSV."
            )
    return rows


def check_cells(rows: list[Row], header: Header, path: Path, may_be_one_column: bool) -> None:
    """Notice delimiters and quotes that were meant as text."""
    columns, delimiter = len(header), header.delimiter
    advice = f"Put text that holds {delimiter!r} in quotes"
    shapes = Counter((row.width, len(row.cells)) for row in rows)
    usual_width, usually_filled = shapes.most_common(1)[0][0] if rows else (0, 0)
    is_one_column = may_be_one_column and any(width == 1 for width, _ in shapes)
    values = {pair for row in rows for pair in enumerate(row.cells)}
    doubts = []
    for line, cells, width in rows:
        if len(cells) > columns:
            cause = f"{len(cells)} cells under a header of {columns}"
            raise MiniclError(f"{path}, line {line}: {cause}. {advice}.")
        if is_one_column and width > 1:
            cause = "several cells, where other rows have one"
            raise MiniclError(f"{path}, line {line}: {cause}. {advice}, or name the file .txt.")
        if width > max(usual_width, columns) and len(cells) > usually_filled:
            cause = "more cells than the header and the other rows"
            raise MiniclError(f"{path}, line {line}: {cause}. {advice}.")
        for cell in (x for x in cells if "\n" in x and holds_rows(x, delimiter, columns)):
            doubts.append(f"{path}, line {line}: a quoted cell holds lines like rows.")
            # Lines that repeat the labels of other rows are rows themselves.
            inner = [text.split(delimiter) for text in cell.split("\n")[1:-1]]
            if inner and all(values.intersection(enumerate(each)) for each in inner):
                raise MiniclError(f"{doubts[-1]} {STRAY_QUOTE}")
    if doubts:
        warn(f"{doubts[0]} {STRAY_QUOTE}")


def holds_rows(cell: str, delimiter: str, columns: int) -> bool:
    inner = cell.split("\n")[1:-1]
    are_rows = len(inner) > 1 and all(line.count(delimiter) == columns - 1 for line in inner)
    return delimiter in cell and (are_rows or delimiter == "\t")
