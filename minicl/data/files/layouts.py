"""Find the rows of a file, whether it is a table, a list of objects or an object around them."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ...core.messages import MiniclError
from ..chat.conversations import is_messages
from ..chat.rows import WHOLE_CHATS, messages_of
from ..options import DataOptions
from .records import Record, as_records, located, parse_json
from .tables import HeaderTest, read_table
from .text import read_text

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


def read_records(
    path: Path,
    options: DataOptions,
    is_header: HeaderTest,
    every_row: bool = False,
    may_be_lines: bool = False,
) -> tuple[list[Record], Record | None]:
    """Return a file's rows, and the object around them if it is a SuperNI task's.

    `is_header` tells the reader the fields to look for. The last two arguments are `read_table`'s.
    """
    text = read_text(path, options.encoding)
    if path.suffix.lower() not in JSON_SUFFIXES:

        def has_fields(names: Collection[str]) -> bool:
            return is_header(names) or any(name in names for name in WHOLE_CHATS)

        test = None if options.no_header else has_fields
        return read_table(text, path, test, every_row, may_be_lines), None

    def as_row(item: Any) -> Any:
        """A bare list of messages is one conversation."""
        is_chat = is_messages(item) and all(each.keys() & {"role", "from"} for each in item)
        if is_chat and not is_header(list(item[0].names())):
            return Record(["messages"], [item])
        return item

    records = []
    for line, value in parse_json(text, path):
        rows = as_row(value)
        records += as_records(list(map(as_row, rows)) if type(rows) is list else rows, path, line)
    if len(records) != 1:
        return records, None
    (only,) = records
    if {"instances", "definition"} <= only.keys():
        return as_records(only["instances"], path), only
    if transposed := by_columns(only):
        return as_records(transposed, path), None
    is_row = is_header(list(only.names())) or located(messages_of, records, path)[0]
    return records if is_row else unwrap(only, path, is_header), None


def by_columns(record: Record) -> list[Record] | None:
    """Return the rows of an object with a list or an object for each column, as pandas writes."""
    columns = list(record.cells)
    if columns and all(isinstance(column, Record) for column in columns):
        keys = list(columns[0])
        if all(key.isdecimal() for key in keys) and all(list(x) == keys for x in columns):
            columns = [column.cells for column in columns]
    if not all(isinstance(x, list) and not is_messages(x) for x in columns):
        return None
    if len(set(map(len, columns))) != 1 or len(columns[0]) < 2:
        return None
    return [Record(record.spelled, cells) for cells in zip(*columns)]


def lists_in(record: Record, prefix: str = "") -> Iterator[tuple[str, list[Record]]]:
    """Yield each list of objects with its dotted name, at any depth of nested objects."""
    for name, value in record.items():
        if type(value) is Record:
            yield from lists_in(value, f"{prefix}{name}.")
        elif type(value) is list and value and type(value[0]) is Record:
            yield prefix + name, value


def unwrap(record: Record, path: Path, is_header: HeaderTest) -> list[Record]:
    """Return the rows of a file like `{"version": 2, "data": [...]}`."""
    lists = dict(lists_in(record))
    with_fields = [name for name, rows in lists.items() if is_header(list(rows[0].names()))]
    names = with_fields or [name for name in lists if name in record] or list(lists)
    if len(names) > 1:
        advice = "Name the fields of one with --input-field and --output-field."
        raise MiniclError(
            f"{path}: several lists could be the examples: {', '.join(names):.300}. "
            + ("Give each a file." if with_fields else advice)
        )
    records = as_records(lists[names[0]], path) if names else [record]
    for key in ("paragraphs", "qas"):  # SQuAD nests questions in paragraphs, and those in articles
        if records and all(isinstance(outer.get(key), list) for outer in records):
            flat = []
            for outer in records:
                for inner in as_records(outer[key], path):
                    inherited = [x for x in outer.items() if x[0] != key and x[0] not in inner]
                    flat.append(Record.of([*inherited, *inner.items()]))
            records = as_records(flat, path)
    return records
