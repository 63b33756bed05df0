"""Read CSV and TSV files as spreadsheets save them.

The `csv` module is not used, because it has a global cell limit and cannot say what was quoted.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ...core.messages import MiniclError, warn
from .records import Record, field_name
from .text import fault

DELIMITERS = ",\t;|"
NO_DELIMITER = "\0"  # no text holds it, so each line is one cell
MOST_ROWS_ABOVE_HEADER = 50
MOST_COLUMNS = 16_384  # as in a spreadsheet
HeaderTest = Callable[[Collection[str]], bool]


class Row(NamedTuple):
    line: int  # on which it begins
    cells: list[str]  # without empty cells at the end
    width: int  # with them

    @property
    def names(self) -> list[str]:
        return [field_name(cell) for cell in self.cells]


class HeaderRow(list[str]):
    """A table's column names, with what is needed to write it back as it came."""

    delimiter = suffix = ""
    declaration: tuple[str, ...] = ()  # Excel's `sep=` line


class Header(NamedTuple):
    line: int  # 0 if the table has no header row
    cells: list[str]
    delimiter: str
    is_found: bool = True  # if false, these are the first row's cells, for an error message


def read_table(text: str, path: Path, is_header: HeaderTest | None) -> list[Record]:
    """Read the rows below the header. Without `is_header`, the columns are named 1, 2, ..."""
    text, delimiters = declared_delimiters(text)
    header = find_header(text, path, delimiters, is_header, is_strict=False)
    if not header.is_found:
        return [Record(header.cells, [None] * len(header.cells), header.line)]
    rows = [row for row in rows_below(header, text, path) if row.cells]
    if is_header:
        rows = [row for row in rows if row.cells != header.cells]  # joined files repeat it
    return make_records(rows, header, path)


def read_every_row(
    text: str, path: Path, is_header: HeaderTest | None, may_be_lines: bool
) -> list[Record]:
    """Like `read_table`, but empty rows are kept, so that predictions line up with the input.

    With `may_be_lines`, a .txt file without tabs or a header has one text on each line.
    """
    text, delimiters = declared_delimiters(text)
    is_plain_text = path.suffix.lower() == ".txt" and "\t" not in text
    if is_plain_text and may_be_lines and not is_header:
        header = Header(0, ["1"], NO_DELIMITER)
    else:
        header = find_header(text, path, delimiters, is_header, is_strict=True)
    if not header.is_found:
        return [Record(header.cells, [None] * len(header.cells), header.line)]
    header_text = text.split("\n", header.line)[header.line - 1]
    if len(header.cells) == 1 and header.delimiter not in header_text:
        header = header._replace(delimiter=NO_DELIMITER)

    is_lines = is_plain_text and header.delimiter == NO_DELIMITER
    rows = rows_below(header, text, path, quoting=not is_lines)
    while rows and not rows[-1].cells:
        rows.pop()
    if not is_header:
        widths = Counter(row.width for row in rows if row.cells)
        if len(widths) > 1 and 1 in widths:
            line = next(row.line for row in rows if row.width > 1 and row.cells)
            advice = f"Put text that holds {header.delimiter!r} in quotes, or name the file .txt."
            raise fault(path, line, f"several cells, where other rows have one. {advice}")
    names = HeaderRow(header.cells)
    names.delimiter, names.suffix = header.delimiter, path.suffix.lower()
    names.declaration = (f"sep={delimiters}",) if delimiters == header.delimiter else ()
    return make_records(rows, header._replace(cells=names), path)


def declared_delimiters(text: str) -> tuple[str, str]:
    """Return the text without Excel's `sep=` line, and the delimiters that it may have."""
    if declared := re.match(r'"?sep=(.)"?[,;\t ]*(?=\n)', text, re.IGNORECASE):
        return text[declared.end() :], declared[1]
    return text, DELIMITERS


def find_header(
    text: str, path: Path, delimiters: str, is_header: HeaderTest | None, is_strict: bool
) -> Header:
    """Find the first row that passes `is_header`, under any of the delimiters.

    With `is_strict`, a row in the middle of the data never counts. That matters when one cell with
    the right word is enough to pass.
    """
    starts = {delimiter: first_rows(text, path, delimiter) for delimiter in delimiters}
    candidates = []
    for delimiter, rows in starts.items():
        for index, row in enumerate(rows):
            is_data = is_strict and continues_table(rows[:index], row)
            if is_header and not is_data and is_header(row.names):
                candidates.append(Header(row.line, row.cells, delimiter))
    if candidates:
        return min(candidates, key=lambda header: (header.line, -len(header.cells)))

    delimiter = max(delimiters, key=lambda each: regularity(starts[each], each, path))
    rows = starts[delimiter]
    if not rows:
        return Header(0, [], delimiter)
    first = next((row for row in rows if row.width > 1), rows[0])
    if not is_header:
        return Header(0, [str(column + 1) for column in range(first.width)], delimiter)
    if is_strict:
        first = first if 2 * sum(row.width > 1 for row in rows) > len(rows) else rows[0]
    elif first.width == 1 and len(rows) > MOST_ROWS_ABOVE_HEADER:
        later = split_rows(text, path, delimiter, quoting=False)
        if any(is_header(row.names) for row in islice(later, 10 * MOST_ROWS_ABOVE_HEADER)):
            raise MiniclError(
                f"{path} needs a header row with at most {MOST_ROWS_ABOVE_HEADER} rows above it."
            )
    return Header(first.line, first.cells, delimiter, is_found=False)


def continues_table(above: list[Row], row: Row) -> bool:
    """Return whether a row is data, because the rows above it are too full to be a title."""
    as_full = sum(len(other.cells) >= len(row.cells) for other in above)
    if not as_full:
        return False
    last_line = above[-1].line + sum(cell.count("\n") for cell in above[-1].cells)
    return row.line == last_line + 1 or as_full > 2


def rows_below(header: Header, text: str, path: Path, quoting: bool = True) -> list[Row]:
    """Return all rows after the header, empty ones included."""
    if len(header.cells) > MOST_COLUMNS:
        cause = f"{len(header.cells):,} columns, and the limit is {MOST_COLUMNS:,}."
        raise fault(path, header.line, cause)
    if header.delimiter == "\t":
        rows = split_tabs(text, path)
    else:
        rows = list(split_rows(text, path, header.delimiter, quoting))
    return [row for row in rows if row.line > header.line]


def make_records(rows: list[Row], header: Header, path: Path) -> list[Record]:
    columns, delimiter = len(header.cells), header.delimiter
    records = []
    for line, cells, _ in rows:
        if len(cells) > columns:
            advice = f"Put text that holds {delimiter!r} in quotes."
            raise fault(path, line, f"{len(cells)} cells under a header of {columns}. {advice}")
        records.append(Record(header.cells, [cell or None for cell in cells], line))
    for row in rows:
        if any(holds_rows(cell, delimiter, columns) for cell in row.cells):
            warn(
                f"{path}, line {row.line}: a quoted cell holds lines that look like rows. "
                "Is its quote just text?"
            )
            break
    if shifted := shifted_lines([row for row in rows if row.cells], columns):
        warn(
            f"{path}, line {shifted[0]}: more cells than the header and the other rows (rows like "
            f"it: {len(shifted)}). If a text there holds {delimiter!r}, put it in quotes."
        )
    return records


def shifted_lines(rows: list[Row], columns: int) -> list[int]:
    """Find rows where a delimiter in unquoted text moved the later cells into an empty column."""
    if not rows:
        return []
    (width, filled), _ = Counter((row.width, len(row.cells)) for row in rows).most_common(1)[0]
    return [row.line for row in rows if row.width > max(width, columns) and len(row.cells) > filled]


def holds_rows(cell: str, delimiter: str, columns: int) -> bool:
    if delimiter not in cell or "\n" not in cell:
        return False
    if delimiter == "\t":
        return True
    inner = cell.split("\n")[1:-1]
    return len(inner) > 1 and all(line.count(delimiter) == columns - 1 for line in inner)


def first_rows(text: str, path: Path, delimiter: str, quoting: bool = True) -> list[Row]:
    """Return the rows that could be the header."""
    rows = []
    try:
        filled = (row for row in split_rows(text, path, delimiter, quoting) if row.cells)
        for row in islice(filled, MOST_ROWS_ABOVE_HEADER + 1):
            rows.append(row)
    except MiniclError:
        # Quotes look broken under the wrong delimiter, and between tabs they may be just text.
        if delimiter == "\t" and not rows:
            return first_rows(text, path, delimiter, quoting=False)
    return rows


def regularity(rows: list[Row], delimiter: str, path: Path) -> tuple[bool, int, int]:
    """Rank a delimiter. Under the right one, many rows have the same number of cells."""
    widths = Counter(row.width for row in rows if row.width > 1).most_common(1)
    width, count = widths[0] if widths else (0, 0)
    fits_suffix = bool(count) and delimiter == "\t" and path.suffix.lower() == ".tsv"
    return fits_suffix, count, width


def split_rows(text: str, path: Path, delimiter: str, quoting: bool = True) -> Iterator[Row]:
    """Split text into rows. A cell keeps the spaces around it only if it is quoted."""
    stop = re.escape(delimiter) + r"\n"
    quoted = r' *"(?P<quoted>[^"]*(?:""[^"]*)*)" *|(?! *")' if quoting else ""
    cell_pattern = re.compile(rf"(?:{quoted}(?P<bare>[^{stop}]*))(?P<end>[{stop}]|\Z)")
    position, line, first_line = 0, 1, 1
    cells: list[str] = []
    while position < len(text) or cells:
        found = cell_pattern.match(text, position)
        if not found:
            cause = "a quoted cell is not closed, or has text after its end."
            raise fault(path, line, f'{cause} Write a quote inside a cell as "".')
        if found["bare"] is None:
            cells.append(found["quoted"].replace('""', '"'))
        else:
            cells.append(found["bare"].strip())
        position = found.end()
        line += found[0].count("\n")
        if found["end"] != delimiter:
            width = len(cells)
            while cells and not cells[-1].strip():
                cells.pop()
            yield Row(first_line, cells, width)
            first_line, cells = line, []


def split_tabs(text: str, path: Path) -> list[Row]:
    """Split a TSV file. Spreadsheets quote its cells, but for many scripts quotes are text."""
    plain = list(split_rows(text, path, "\t", quoting=False))
    filled = {len(row.cells) for row in plain if row.cells} - {1}
    widths = {row.width for row in plain if row.cells} - {1}
    every_line_is_a_row = len(filled) == 1 or len(widths) == 1
    try:
        rows = list(split_rows(text, path, "\t"))
    except MiniclError:
        if every_line_is_a_row:
            return plain
        raise
    for line, cells, _ in rows:
        if every_line_is_a_row and any("\t" in cell and "\n" in cell for cell in cells):
            cause = "a quote may be text, or may open a cell of several lines."
            raise fault(path, line, f"{cause} Save the file as CSV.")
    return rows
