"""Read files without answers, and write their rows back with predictions."""

import csv
import io
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ...core.messages import MiniclError
from ...core.utils.files import write_file
from ..chat.conversations import is_messages
from ..chat.rows import ChatSplitter, messages_of, warn_about_lost_turns, with_parsed_cells
from ..example import Example
from ..options import DataOptions
from ..prompts import Incomplete, Recipe
from .fields import USUAL_INPUTS, has_fields, named_paths, require_fields
from .reading import located, names_of, read_records, unwrap_unless_row
from .records import Record, as_json, as_records, field_name
from .tables import NO_DELIMITER, HeaderRow, read_every_row
from .text import encode_like

OUTPUT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
FORMULA_START = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
NUMBER = re.compile(r"[-+]?[$€£]?[.,]?\d[\d.,' \xa0]*([eE][-+]?\d+)?[%$€£]?")  # in any locale


def read_unlabelled(
    path: Path, recipe: Recipe, options: DataOptions
) -> tuple[list[Record], list[Example | None]]:
    """Return every row of a file and its prompt. A row without an input has the prompt None."""
    records = read_rows(path, recipe, options)
    return records, prompts_of(records, path, recipe, options)


def prompts_of(
    records: list[Record], path: Path, recipe: Recipe, options: DataOptions
) -> list[Example | None]:
    sources, first = records, with_parsed_cells(records[0], options)
    own_input = first.find(field_name(options.input_field or recipe.input_field))
    has_plain_input = own_input is not None and not is_messages(own_input)
    is_chat_expected = recipe.conversations and not options.input_field
    if (is_chat_expected or not has_plain_input) and located(messages_of, [first], path)[0]:
        chats = ChatSplitter(options)

        def last_prompt(row: Record) -> Record:
            return row and chats.split(with_parsed_cells(row, options), keep_last_prompt=True)[0]

        sources = located(last_prompt, records, path)
    try:
        recipe = require_fields(recipe, names_of(sources, named_paths(options, recipe)), options)
    except MiniclError as error:
        advice = "" if options.no_header else " If the file has no header row, add --no-header."
        raise MiniclError(f"{path}: {error}{advice}") from None

    warn_about_lost_turns(recipe, sources, path)

    def prompt_or_none(record: Record) -> Example | None:
        try:
            return recipe.prompt(record)
        except Incomplete:
            return None

    prompts = located(prompt_or_none, sources, path)
    # A row that is entirely empty is only a gap in the sheet.
    incomplete = [row.line for row, prompt in zip(records, prompts) if row and prompt is None]
    if incomplete and not options.skip_incomplete:
        raise MiniclError(
            f"{path}, line {incomplete[0]}: the input is empty, in {len(incomplete):,} of "
            f"{len(records):,} rows. Fill them in. For a file, --skip-incomplete instead gives "
            "them no prediction."
        )
    return prompts


def read_rows(path: Path, recipe: Recipe, options: DataOptions) -> list[Record]:
    def is_header(names: Collection[str]) -> bool:
        return has_fields(recipe, names, options)

    column = field_name(options.input_field or recipe.input_field)
    is_later_column = column.isdigit() and column != "1"
    may_be_lines = len(recipe.row_fields) == 1 or not recipe.from_file
    read_table = partial(read_every_row, may_be_lines=may_be_lines and not is_later_column)
    records, is_table = read_records(path, options, is_header, read_table)
    if len(records) == 1 and not is_table:
        if "instances" in records[0]:
            records = as_records(records[0]["instances"], path, records[0].line)
        else:
            records = unwrap_unless_row(records[0], path, is_header, is_table, options)
    if not records:
        raise MiniclError(f"{path} has no rows.")
    return records


def read_prompts(path: Path, options: DataOptions) -> list[Example]:
    """Read complete prompts that belong to no task, from a field with any of the usual names."""
    recipe, options = Recipe.for_examples([]), replace(options, skip_incomplete=True)
    names, problem = dict.fromkeys([None, options.input_field, *USUAL_INPUTS]), None
    readings = [replace(options, input_field=name) for name in names]
    if path.suffix.lower() == ".txt":  # without a header, it has one prompt on each line
        readings.append(replace(options, input_field=None, no_header=True))
    for reading in readings:
        try:
            _, prompts = read_unlabelled(path, recipe, reading)
            return [prompt for prompt in prompts if prompt]
        except MiniclError as error:
            problem = problem or error
    assert problem
    raise problem


def free_names(wanted: Sequence[str], records: Sequence[Record]) -> list[str]:
    """Prefix the names that the file already uses, so that no field is overwritten."""
    taken, names = names_of(records), []
    for name in wanted:
        while name in taken:
            name = f"minicl_{name}"
        names.append(name)
    return names


def as_cell(value: Any) -> str:
    """Format a value, with an apostrophe before text that a spreadsheet would run as a formula."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else as_json(value)
    return f"'{text}" if FORMULA_START.match(text) and not NUMBER.fullmatch(text) else text


def format_rows(records: Sequence[Record], added: Mapping[str, Sequence[Any]], suffix: str) -> str:
    """Format the records with their own fields, followed by the `added` columns."""
    names = free_names(list(added), records)
    rows = list(zip(records, *added.values()))
    if suffix in (".jsonl", ".ndjson", ".json"):
        lines = []
        for record, *values in rows:
            pairs = [*zip_longest(record.spelled, record.cells), *zip(names, values)]
            lines.append(as_json(Record.of(pairs, record.line)))
        if suffix == ".json":
            return "[\n" + ",\n".join(lines) + "\n]\n"
        return "\n".join(lines) + "\n"

    header = records[0].spelled
    is_table = all(record.spelled is header for record in records)
    if not is_table:
        header = list(dict.fromkeys(name for record in records for name in record.spelled))
    text = io.StringIO()
    delimiter = "\t" if suffix == ".tsv" else ","
    if is_table and isinstance(header, HeaderRow) and suffix == header.suffix:
        delimiter = header.delimiter if header.delimiter != NO_DELIMITER else delimiter
        text.writelines(f"{line}\r\n" for line in header.declaration)
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(map(as_cell, [*header, *names]))
    for record, *values in rows:
        if is_table:  # by position, since a header may repeat a name
            cells = [*record.cells, *[None] * (len(header) - len(record.cells))]
        else:
            own = dict(zip(record.spelled, record.cells))
            cells = [own.get(name) for name in header]
        writer.writerow(map(as_cell, [*cells, *values]))
    return text.getvalue()


def write_rows(
    target: Path,
    records: list[Record],
    columns: dict[str, list[Any]],
    source: Path,
    options: DataOptions,
) -> None:
    """Write the rows that were read from `source`, with more columns."""
    text = format_rows(records, columns, target.suffix.lower())
    is_sheet = target.suffix.lower() in (".csv", ".tsv")
    content = encode_like(text, source) if is_sheet else text.encode(errors="backslashreplace")
    write_file(target, content)
