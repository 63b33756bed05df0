"""Find the rows of a file that is not simply a list of them, and the split that each belongs to."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..chat.conversations import is_messages
from .paths import split_named
from .records import Record, as_records
from .tables import HeaderTest
from .text import fault

SPLIT_FIELDS = ("split", "subset", "set", "partition")


def json_rows(value: Any, path: Path, line: int, is_header: HeaderTest) -> list[Record]:
    """Return the rows in a top-level value. A bare list of messages is one conversation."""

    def as_row(item: Any) -> Any:
        is_chat = is_messages(item) and all(each.keys() & {"role", "from"} for each in item)
        if is_chat and not is_header(list(item[0].names())):
            return Record(["messages"], [item], item[0].line)
        return item

    value = as_row(value)
    return as_records(list(map(as_row, value)) if isinstance(value, list) else value, path, line)


def by_columns(record: Record, is_header: HeaderTest) -> list[Record] | None:
    """Return the rows of an object with a list or an object for each column, as pandas writes."""
    columns = list(record.cells)
    if isinstance(record.get("columns"), list) and isinstance(record.get("data"), list):
        names = list(map(str, record["columns"]))
        is_table = all(isinstance(row, list) for row in record["data"])
        return [Record(names, row, record.line) for row in record["data"]] if is_table else None
    if columns and all(isinstance(column, Record) for column in columns):
        if not is_header(list(record)):
            return columns if is_header(list(columns[0].names())) else None  # rows by their keys
        keys = list(columns[0])
        if not all(key.isdecimal() for key in keys) or any(list(x) != keys for x in columns):
            return None
        columns = [column.cells for column in columns]
    if not all(isinstance(x, list) and not is_messages(x) for x in columns):
        return None
    if len(set(map(len, columns))) != 1 or len(columns[0]) < 2:
        return None
    return [Record(record.spelled, cells, record.line) for cells in zip(*columns)]


def split_field(records: list[Record], unused: Collection[str]) -> str | None:
    """Return the field that says which split each row belongs to, if there is one."""
    for name in SPLIT_FIELDS:
        cells = {str(record.get(name)) for record in records} if name in unused else set()
        # The other names also have other uses, so "blood test" there is no split.
        if any(split_named(x) and (name == "split" or x.strip().isalpha()) for x in cells):
            return name
    return None


def by_split(records: list[Record], name: str, path: Path) -> dict[str, list[Record]]:
    splits = defaultdict(list)
    for record in records:
        split = split_named(str(record.get(name)))
        if split is None:
            cause = f"the field {name!r} is {record.get(name)!r:.40}"
            raise fault(path, record.line, f"{cause}. Write train, dev or test there.")
        splits[split].append(record)
    return splits
