"""A row that knows its place in its file, and JSON that is read as such rows."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeVar

from ...core.messages import MiniclError

MOST_DEPTH = 100
REPEATED = object()  # the value of a field that occurs twice in a record
NEXT_VALUE = re.compile(r"[^\s,]")
T = TypeVar("T")


@lru_cache(1 << 14)
def field_name(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split()).casefold())


class Number(str):
    """A JSON number, kept as the text that the file has."""


class Record(dict[str, Any]):
    """A row of a table or a JSON object.

    Keys are normalized by `field_name`. `spelled` has the names as they are in the file.
    """

    __slots__ = ("cells", "line", "spelled", "unit")

    def __init__(self, spelled: Sequence[str], cells: Sequence[Any], line: int = 1) -> None:
        self.spelled = spelled
        self.cells = cells  # a short row has fewer cells than names
        self.unit, self.line = "line", line  # the rows of a JSON list are counted in items
        for name, value in zip(map(field_name, spelled), cells):
            self[name] = REPEATED if name in self else value

    @classmethod
    def of(cls, pairs: Sequence[tuple[str, Any]], origin: "Record | None" = None) -> "Record":
        record = cls([name for name, _ in pairs], [value for _, value in pairs])
        if origin is not None:
            record.unit, record.line = origin.unit, origin.line
        return record

    @property
    def place(self) -> str:
        return f"{self.unit} {self.line}"

    def find(self, name: str) -> Any:
        """Return a field's value. `a.b` is `b` inside `a`, and `a.0` is the first item of `a`."""
        if name in self or "." not in name:
            return self.get(name)
        outer, _, inner = name.partition(".")
        value = self.get(outer)
        if isinstance(value, list):
            value = Record([str(index) for index in range(len(value))], value)
        return value.find(inner) if isinstance(value, Record) else None

    def names(self) -> Iterator[str]:
        """Yield the names of all fields, with nested ones as `outer.inner`."""
        for name, value in self.items():
            yield name
            if isinstance(value, Record):
                yield from (f"{name}.{inner}" for inner in value.names())


def names_of(records: Sequence[Record], paths: Iterable[str] = ()) -> dict[str, None]:
    """Return all field names in the file's order, and those of `paths` that lead to a value."""
    # The rows of a table share one header, which is read once.
    headers = {id(record.spelled): record.spelled for record in records}.values()
    names = dict.fromkeys(field_name(name) for header in headers for name in header)
    names |= dict.fromkeys(name for record in records for name in record.names())
    return names | {x: None for x in paths if any(row.find(x) is not None for row in records)}


def located(convert: Callable[[Record], T], records: Iterable[Record], path: Path) -> list[T]:
    """Convert each record, and add its file and place to any error."""
    results = []
    for record in records:
        try:
            results.append(convert(record))
        except MiniclError as error:
            raise MiniclError(f"{path}, {record.place}: {error}") from None
    return results


def as_json(value: Any) -> str:
    """Return a value as JSON, with names and numbers spelled as in its file."""
    if isinstance(value, Record):
        pairs = zip_longest(value.spelled, value.cells)
        return "{" + ", ".join(f"{as_json(name)}: {as_json(cell)}" for name, cell in pairs) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_json, value))}]"
    return value if isinstance(value, Number) else json.dumps(value, ensure_ascii=False)


DECODER = json.JSONDecoder(
    object_pairs_hook=Record.of,
    parse_int=Number,
    parse_float=Number,
    parse_constant=lambda _: None,  # NaN is how pandas writes a missing value
)


def parse_json(text: str, path: Path) -> list[tuple[int, Any]]:
    """Return each top-level value with its line number, for JSON and JSON Lines alike."""
    values = []
    line, start, end = 1, 0, 0
    while found := NEXT_VALUE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = DECODER.raw_decode(text, start)
            if text.count("[", start, end) + text.count("{", start, end) > MOST_DEPTH:
                require_shallow(value)
        except json.JSONDecodeError as error:
            # An unclosed object in JSON Lines only fails on the next line, so both are named.
            cause = f"not valid JSON at {text[error.pos : error.pos + 10]!r}. {error}."
            raise MiniclError(f"{path}, line {line}: {cause}") from error
        except RecursionError:
            cause = f"the JSON is nested deeper than the limit of {MOST_DEPTH}."
            raise MiniclError(f"{path}, line {line}: {cause}") from None
        values.append((line, value))
    return values


def require_shallow(value: Any, depth: int = 1) -> None:
    """Refuse nesting that the parser survives, but `as_json` and `names` might not."""
    if isinstance(value, (Record, list)):
        if depth > MOST_DEPTH:
            raise RecursionError
        for item in value.cells if isinstance(value, Record) else value:
            require_shallow(item, depth + 1)


def from_cell(value: Any) -> Any:
    """Return the list or object that a cell spells as JSON, or else the cell itself."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        ((_, parsed),) = parse_json(value, Path())
    except ValueError:
        return value
    return parsed


def as_records(value: Any, path: Path, line: int = 1) -> list[Record]:
    """Return the object on this line, or the objects of a list, each with its place."""
    places = [("line", line, value)]
    if isinstance(value, list):
        places = [("item", number, item) for number, item in enumerate(value, 1)]
    for unit, number, item in places:
        if not isinstance(item, Record):
            cause = 'this is not an object such as {"input": "...", "output": "..."}.'
            raise MiniclError(f"{path}, {unit} {number}: {cause}")
        item.unit, item.line = unit, number
    return [item for _, _, item in places]
