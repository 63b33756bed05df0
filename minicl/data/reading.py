"""From one file, in any format or benchmark layout, to its examples."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ..messages import MiniclError, warn
from .benchmarks import LABELS_FILE, PROMPTS, layout_of_instances
from .options import DataOptions
from .prompts import Recipe, as_text, candidate_pairs, choose_recipe, flatten_chat
from .records import Record, as_records, parse_json, unwrap
from .tables import read_table
from .task import Example
from .text import fault, read_text

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
PARTS_OF_PROMPTS = {"context", "passage", "instruction", "input"}  # fields that are rarely meant to be left out
T = TypeVar("T")


def read_examples(path: Path, task: Path, options: DataOptions) -> tuple[list[Example], str | None]:
    """The examples in `path`, a file of `task`, and the name of their benchmark layout, if they have one."""
    records = read_records(path, options)
    layout, definition = None, ""
    if len(records) == 1 and {"instances", "definition"} <= records[0].keys():
        definition = located(first_definition, records, path)[0]
        layout = layout_of_instances(task, bool(definition), "categories" in records[0])
        records = as_records(records[0]["instances"], path, records[0].line)
    elif len(records) == 1 and "messages" not in records[0] and not candidate_pairs(records[0], options):
        records = unwrap(records[0], path)
    if not records:
        return [], None
    if not layout and {"sentence", "label"} <= records[0].keys() and (task / LABELS_FILE).is_file():
        layout, definition = "olora", read_choices(task / LABELS_FILE)
    if not layout and "messages" in records[0] and not candidate_pairs(records[0], options):
        records = located(flatten_chat, records, path)
    names = dict.fromkeys(name for record in records for name in record)
    try:
        recipe = benchmark_recipe(layout, definition, options) if layout else choose_recipe(names, options)
    except MiniclError as error:
        raise MiniclError(f"{path}: {error}") from None
    used = {recipe.source, recipe.target, *(["instruction"] if recipe.own_instruction else [])}
    if not (options.template or options.input_field) and (unused := names.keys() & (PARTS_OF_PROMPTS - used)):
        warn(f"{path}: the prompt is the field {recipe.source!r}, without {min(unused)!r}. --template can join them.")
    examples = located(recipe.example, records, path)
    blank = [record.line for record, example in zip(records, examples) if not "".join(example.answers).strip()]
    if blank and not layout:
        warn(f"{path}, line {blank[0]}: the answer is blank, in {len(blank)} of {len(examples)} examples.")
    return examples, layout


def read_records(path: Path, options: DataOptions) -> list[Record]:
    text = read_text(path)
    if path.suffix.lower() in JSON_SUFFIXES or text.lstrip().startswith(('{"', "[{", "[\n", "{\n")):
        return [record for line, value in parse_json(text, path) for record in as_records(value, path, line)]
    return read_table(text, path, lambda names: bool(candidate_pairs(names, options)))


def located(convert: Callable[[Record], T], records: list[Record], path: Path) -> list[T]:
    """Converts each record, and adds the file and line to any complaint."""
    results = []
    for record in records:
        try:
            results.append(convert(record))
        except MiniclError as error:
            raise fault(path, record.line, str(error)) from None
    return results


def first_definition(record: Record) -> str:
    definition = record["definition"] or ""
    return as_text(definition[0] if isinstance(definition, list) else definition, "Definition").strip()


def read_choices(path: Path) -> str:
    match parse_json(read_text(path), path):
        case [(_, [*labels])] if labels and all(isinstance(label, str | bool) for label in labels):
            return f"Options: {', '.join(as_text(label, str(path)) for label in labels)}"
    raise fault(path, 1, 'expected one list of labels, such as ["yes", "no"].')


def benchmark_recipe(layout: str, definition: str, options: DataOptions) -> Recipe:
    """Empty texts pass, as published files have a few. Field names are fixed: the flags are for one's other tasks."""
    source, target = ("sentence", "label") if layout == "olora" else ("input", "output")
    if options.template:
        recipe = choose_recipe((source, target), replace(options, input_field=source, output_field=target))
        return replace(recipe, benchmark=True)
    if options.instruction:
        definition = f"{options.instruction}\n{definition}" if layout == "olora" else options.instruction
    heading, body = PROMPTS[layout]
    before, after = body.split("{input}")
    if definition and not options.no_instruction:
        before = heading.replace("{definition}", definition) + before
    return Recipe(source, target, (before, source, after), benchmark=True)
