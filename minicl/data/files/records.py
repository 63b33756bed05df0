"""Records that know their line number, and a parser for JSON and JSON Lines that yields them."""

import ast
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ...core.messages import MiniclError
from .text import fault

MOST_DEPTH = 100
REPEATED = object()  # the value of a field that occurs twice in a record
STRING = re.compile(r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?')
NEXT_VALUE = re.compile(r"[^\s,]")


@lru_cache(1 << 14)
def field_name(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split()).casefold())


class Number(str):
    """A JSON number, kept as the text that the file has."""

    __slots__ = ()


class Record(dict[str, Any]):
    """A row of a table or a JSON object.

    Keys are normalized by `field_name`. `spelled` has the names as they are in the file.
    """

    __slots__ = ("cells", "line", "spelled")

    def __init__(self, spelled: Sequence[str], cells: Sequence[Any], line: int) -> None:
        self.spelled = spelled
        self.cells = cells  # a short row has fewer cells than names
        self.line = line
        for name, value in zip(map(field_name, spelled), cells):
            self[name] = REPEATED if name in self else value

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, Any]], line: int) -> "Record":
        pairs = list(pairs)
        return cls([name for name, _ in pairs], [value for _, value in pairs], line)

    def find(self, name: str) -> Any:
        """Returns a field's value. `a.b` is `b` inside `a`, and `a.0` is the first item of `a`."""
        if name in self or "." not in name:
            return self.get(name)
        outer, _, inner = name.partition(".")
        value = self.get(outer)
        if isinstance(value, list):
            value = Record([str(index) for index in range(len(value))], value, self.line)
        return value.find(inner) if isinstance(value, Record) else None

    def names(self) -> Iterator[str]:
        """Yields the names of all fields, with nested ones as `outer.inner`."""
        for name, value in self.items():
            yield name
            if isinstance(value, Record):
                yield from (f"{name}.{inner}" for inner in value.names())


def as_json(value: Any) -> str:
    """Returns a value as JSON, with names and numbers spelled as in its file."""
    if isinstance(value, Record):
        pairs = zip_longest(value.spelled, value.cells)
        return "{" + ", ".join(f"{as_json(name)}: {as_json(cell)}" for name, cell in pairs) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_json, value))}]"
    if isinstance(value, Number):
        return value
    return json.dumps(value, ensure_ascii=False)


def parse_json(text: str, path: Path) -> list[tuple[int, Any]]:
    """Returns each top-level value with its line number, for JSON and JSON Lines alike."""
    lines = iter(object_lines(text, path))
    decoder = json.JSONDecoder(
        object_pairs_hook=lambda pairs: Record.of(pairs, next(lines)),
        parse_int=Number,
        parse_float=Number,
        parse_constant=lambda _: None,  # NaN is how pandas writes a missing value
    )
    values = []
    line = 1
    start = end = 0
    while found := NEXT_VALUE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"not valid JSON at column {error.colno}: {json_cause(error)}."
            # An unclosed object in JSON Lines only fails on the next line.
            if error.lineno > line and text.startswith('{"', start):
                cause += f" The object begins on line {line}."
            raise fault(path, error.lineno, cause) from error
        values.append((line, value))
    return values


def from_cell(value: Any) -> Any:
    """Returns the list or object that a cell spells as JSON or Python, or else the cell itself."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    for as_json_text in (str, lambda text: json.dumps(ast.literal_eval(text.strip()))):
        with suppress(MiniclError, ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            ((_, parsed),) = parse_json(as_json_text(value), Path())
            return parsed
    return value


def json_cause(error: json.JSONDecodeError) -> str:
    """Returns advice for common JSON mistakes, or else the parser's own message."""
    before = error.doc[: error.pos].rstrip()
    after = error.doc[error.pos : error.pos + 5]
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
    """Returns the line on which each object opens, in the order in which the objects close."""
    line = 1
    lines = []
    opened = []  # the line of each open bracket
    for found in re.finditer(r"[][{}\n]", STRING.sub("", text)):
        if found[0] == "\n":
            line += 1
        elif found[0] in "[{":
            opened.append(line)
            if len(opened) > MOST_DEPTH:
                cause = f"brackets are left open, or nested deeper than the limit of {MOST_DEPTH}."
                raise fault(path, line, cause)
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
            cause = f'{what} is not an object such as {{"input": "...", "output": "..."}}.'
            raise fault(path, line, cause)
    return items


def unwrap(record: Record, path: Path) -> list[Record]:
    """Returns the examples of a file like `{"version": 2, "data": [...]}`."""
    lists = [
        name
        for name, value in record.items()
        if isinstance(value, list) and value and type(value[0]) is Record
    ]
    if len(lists) > 1:
        cause = f"several lists could be the examples: {', '.join(lists)}. Give each a file."
        raise fault(path, record.line, cause)
    records = [record]
    if lists:
        records = as_records(record[lists[0]], path, record.line)
    for key in ("paragraphs", "qas"):  # SQuAD nests questions in paragraphs, and those in articles
        if records and all(isinstance(outer.get(key), list) for outer in records):
            records = flatten(records, key, path)
    return records


def flatten(records: list[Record], key: str, path: Path) -> list[Record]:
    """Returns the records nested under `key`. Each inherits the other fields of its parent."""
    flat = []
    for outer in records:
        for inner in as_records(outer[key], path, outer.line):
            inherited = [
                (name, value) for name, value in outer.items() if name != key and name not in inner
            ]
            flat.append(Record.of([*inherited, *inner.items()], inner.line))
    return flat
