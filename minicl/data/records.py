"""Records with their line numbers, and how they are read from JSON and JSON Lines."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import Any

from .text import fault

MOST_DEPTH = 100
REPEATED = object()  # stands for the value of a field that a record names twice
STRING = re.compile(r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?')
NEXT_VALUE = re.compile(r"[^\s,]")


@lru_cache(1 << 14)
def field_name(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split()).casefold())


class Number(str):
    """A JSON number, as it was written."""

    __slots__ = ()


class Record(dict[str, Any]):
    """A table's row or a JSON object. Names lose their letter case and outer spaces; `spelled` keeps them."""

    __slots__ = ("cells", "line", "spelled")

    def __init__(self, spelled: Sequence[str], cells: Sequence[Any], line: int) -> None:
        self.spelled, self.cells, self.line = (
            spelled,
            cells,
            line,
        )  # a short row has fewer cells than names
        for name, value in zip(map(field_name, spelled), cells):
            self[name] = REPEATED if name in self else value

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, Any]], line: int) -> "Record":
        pairs = list(pairs)
        return cls([name for name, _ in pairs], [value for _, value in pairs], line)

    def find(self, name: str) -> Any:
        """`a.b` is the field `b` of the object `a`, unless a field has that whole name."""
        if name in self or "." not in name:
            return self.get(name)
        outer, _, inner = name.partition(".")
        value = self.get(outer)
        return value.find(inner) if isinstance(value, Record) else None

    def names(self) -> Iterator[str]:
        """With those of nested fields."""
        for name, value in self.items():
            yield name
            if isinstance(value, Record):
                yield from (f"{name}.{inner}" for inner in value.names())


def as_json(value: Any) -> str:
    """The value as it was in its file."""
    if isinstance(value, Record):
        pairs = zip_longest(value.spelled, value.cells)
        return "{" + ", ".join(f"{as_json(name)}: {as_json(cell)}" for name, cell in pairs) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_json, value))}]"
    return value if isinstance(value, Number) else json.dumps(value, ensure_ascii=False)


def parse_json(text: str, path: Path) -> list[tuple[int, Any]]:
    """Each top-level value with its line, so JSON and JSON Lines need not be told apart. Numbers stay as written."""
    lines = iter(object_lines(text, path))
    decoder = json.JSONDecoder(
        object_pairs_hook=lambda pairs: Record.of(pairs, next(lines)),
        parse_int=Number,
        parse_float=Number,
        parse_constant=lambda _: None,  # NaN is how pandas writes a missing value
    )
    values, line, start, end = [], 1, 0, 0
    while found := NEXT_VALUE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"not valid JSON at column {error.colno}: {json_cause(error)}."
            if error.lineno > line and text.startswith(
                '{"', start
            ):  # an unclosed line fails on the next one
                cause += f" The object begins on line {line}."
            raise fault(path, error.lineno, cause) from error
        values.append((line, value))
    return values


def json_cause(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 5]
    if before.endswith(",") and after.startswith(("]", "}")):
        return "remove the comma before this closing bracket"
    if error.msg.startswith("Expecting"):
        if after.startswith(("//", "/*", "#")):
            return "remove the comment"
        if after.startswith(("'", "“")):
            return "put names and texts in straight double quotes"
        if after.startswith(("True", "False", "None")):
            return "write true, false or null"
    return error.msg.removesuffix(" at")


def object_lines(text: str, path: Path) -> list[int]:
    """The line on which each object opens, in the order in which a parser completes them."""
    line, lines, opened = 1, [], []
    for found in re.finditer(r"[][{}\n]", STRING.sub("", text)):
        if found[0] == "\n":
            line += 1
        elif found[0] in "[{":
            opened.append(line)
            if len(opened) > MOST_DEPTH:
                raise fault(
                    path,
                    line,
                    f"brackets are left open, or nested deeper than the limit of {MOST_DEPTH}.",
                )
        elif opened:
            first_line = opened.pop()
            if found[0] == "}":
                lines.append(first_line)
    return lines


def as_records(value: Any, path: Path, line: int) -> list[Record]:
    items = value if isinstance(value, list) else [value]
    for number, item in enumerate(items, 1):
        if not isinstance(item, Record):
            what = f"item {number} of the list" if items is value else "this"
            raise fault(
                path, line, f'{what} is not an object such as {{"input": "...", "output": "..."}}.'
            )
    return items


def unwrap(record: Record, path: Path) -> list[Record]:
    """The examples of a file like `{"version": 2, "data": [...]}`."""
    lists = [
        name
        for name, value in record.items()
        if isinstance(value, list) and value and type(value[0]) is Record
    ]
    if len(lists) > 1:
        raise fault(
            path,
            record.line,
            f"several lists could be the examples: {', '.join(lists)}. Give each a file.",
        )
    records = as_records(record[lists[0]], path, record.line) if lists else [record]
    for level in ("paragraphs", "qas"):  # SQuAD: each question gets its paragraph's fields
        if records and all(isinstance(each.get(level), list) for each in records):
            records = [
                Record.of(
                    [
                        *(pair for pair in outer.items() if pair[0] not in (level, *inner)),
                        *inner.items(),
                    ],
                    inner.line,
                )
                for outer in records
                for inner in as_records(outer[level], path, outer.line)
            ]
    return records
