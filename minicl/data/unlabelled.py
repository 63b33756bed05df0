"""Files and texts without answers, read as a task's training file was, and written back with predictions."""

import csv
import io
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ..messages import MiniclError
from .conversations import messages_of
from .fields import USUAL_INPUTS, parse_template
from .options import DataOptions
from .prompts import Recipe
from .reading import located, names_of, read_records, split_chat
from .records import Record, as_json, as_records, field_name, unwrap
from .task import Example, Task

OUTPUT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
FORMULA_START = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?%?")


def recipe_of(task: Task) -> Recipe:
    """For a task that did not come from a file, or whose run did not record it, it follows from what is known."""
    if task.recipe:
        recipe = Recipe(**task.recipe)
        return replace(
            recipe, template=tuple(recipe.template), parts=tuple(recipe.parts)
        )  # JSON has lists
    options, source = task.options, field_name(task.options.input_field or "input")
    if task.layout and task.test:
        prompt, (start, end) = (
            task.test[0].prompt,
            task.test[0].input_span or (0, len(task.test[0].prompt)),
        )
        return Recipe("input", "output", (prompt[:start], "input", prompt[end:]), benchmark=True)
    template = parse_template(options.template or "{input}")
    template[1::2] = [source if name == "input" else name for name in template[1::2]]
    template[0] = f"{options.instruction}\n\n{template[0]}" if options.instruction else template[0]
    parts = () if options.template or options.input_field else ("instruction", "input")
    return Recipe(template[1], "", tuple(template), parts, no_instruction=options.no_instruction)


def fitted(recipe: Recipe, names: Collection[str], input_field: str | None) -> Recipe | None:
    """The recipe for a file with these fields, or None. A lone input may go by any usual name."""
    needed = [recipe.source] if recipe.parts else list(recipe.template[1::2])
    if not input_field and (
        set(needed) <= set(names) or ("instruction" in recipe.parts and "instruction" in names)
    ):
        return recipe
    others = (
        [field_name(input_field)]
        if input_field
        else [name for name in USUAL_INPUTS if name in names]
    )
    if len(others) != 1 or others[0] not in names or (len(set(needed)) > 1 and not input_field):
        return None

    def renamed(name: str) -> str:
        return others[0] if name == recipe.source else name

    template = tuple(
        renamed(part) if place % 2 else part for place, part in enumerate(recipe.template)
    )
    if not set(template[1::2]) <= set(names):
        return None
    return replace(
        recipe,
        source=others[0],
        template=template,
        parts=tuple(dict.fromkeys(map(renamed, recipe.parts))),
    )


def read_unlabelled(
    path: Path, recipe: Recipe, options: DataOptions, input_field: str | None = None
) -> tuple[list[Record], list[Example | None]]:
    """Each row, and its prompt. With `skip_incomplete`, a row without an input has None."""
    records, _ = read_records(
        path, options, lambda names: bool(fitted(recipe, names, input_field)), lone_column=True
    )
    if len(records) == 1 and "instances" in records[0]:
        records = as_records(records[0]["instances"], path, records[0].line)
    elif len(records) == 1 and not fitted(recipe, list(records[0].names()), input_field):
        records = records if located(messages_of, records, path)[0] else unwrap(records[0], path)
    if not records:
        raise MiniclError(f"{path} has no rows.")
    sources = records
    if not input_field and located(messages_of, records[:1], path)[0]:
        sources = located(
            lambda record: split_chat(record, keep_last_prompt=True)[0], records, path
        )
        recipe = replace(recipe, is_chat=recipe.is_chat or recipe.template[::2] == ("", ""))
    names = names_of(sources)
    found = fitted(recipe, names, input_field)
    if found is None:
        wanted = (
            [input_field]
            if input_field
            else [name for name in recipe.template[1::2] if name not in names]
        )
        raise MiniclError(
            f"{path} has no field {wanted[0]!r}, which the task's prompt needs. Its fields are "
            f"{', '.join(map(repr, names)):.300}. Rename one, or name it with --input-field."
        )
    prompts, incomplete = [], []
    for record, example in zip(records, located(found.prompt_or_none, sources, path)):
        prompts.append(example)
        incomplete += [record.line] if example is None else []
    if incomplete and not options.skip_incomplete:
        raise MiniclError(
            f"{path}, line {incomplete[0]}: the input is empty, in {len(incomplete):,} of {len(records):,} rows. "
            "Fill them in, or add --skip-incomplete to give them no prediction."
        )
    return records, prompts


def prompt_of(text: str, recipe: Recipe) -> Example:
    if not recipe.parts and len(set(recipe.template[1::2])) > 1:
        fields = ", ".join(dict.fromkeys(recipe.template[1::2]))
        raise MiniclError(
            f"The task's template has several fields ({fields}). Use --predict, or --prompt."
        )
    return recipe.prompt(Record([recipe.source if recipe.parts else recipe.template[1]], [text], 1))


def free_names(wanted: Sequence[str], records: Sequence[Record]) -> list[str]:
    """A field of the file is never overwritten."""
    taken, names = names_of(records), []
    for name in wanted:
        while name in taken:
            name = f"minicl_{name}"
        names.append(name)
    return names


def as_cell(value: Any) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe."""
    text = "" if value is None else value if isinstance(value, str) else as_json(value)
    return f"'{text}" if FORMULA_START.match(text) and not NUMBER.fullmatch(text) else text


def format_rows(records: Sequence[Record], added: Mapping[str, Sequence[Any]], suffix: str) -> str:
    """The records with their own fields, then those that are `added`."""
    names = free_names(list(added), records)
    if suffix in (".jsonl", ".ndjson", ".json"):
        lines = []
        for record, *values in zip(records, *added.values()):
            pairs = [*zip_longest(record.spelled, record.cells), *zip(names, values)]
            lines.append(as_json(Record.of(pairs, record.line)))
        return "[\n" + ",\n".join(lines) + "\n]\n" if suffix == ".json" else "\n".join(lines) + "\n"
    is_table = all(record.spelled is records[0].spelled for record in records)
    header = (
        records[0].spelled
        if is_table
        else list(dict.fromkeys(x for each in records for x in each.spelled))
    )
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t" if suffix == ".tsv" else ",")
    writer.writerow(map(as_cell, [*header, *names]))
    for record, *values in zip(records, *added.values()):
        own = dict(zip(record.spelled, record.cells))
        cells = (
            [*record.cells, *[None] * (len(header) - len(record.cells))]
            if is_table
            else map(own.get, header)
        )
        writer.writerow(map(as_cell, [*cells, *values]))
    return text.getvalue()
