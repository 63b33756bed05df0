"""From one file, in any format or benchmark layout, to its examples."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from ..messages import MiniclError, warn
from .benchmarks import LABELS_FILE, PROMPTS, layout_of_instances
from .decoding import fault, read_text
from .options import DataOptions
from .prompts import Recipe, as_text, candidate_pairs, choose_recipe, flatten_chat
from .records import Record, as_records, parse_json, unwrap
from .tables import read_table
from .task import Example

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
T = TypeVar("T")


def read_examples(path: Path, task: Path, options: DataOptions) -> tuple[list[Example], str | None]:
    """The examples in `path`, a file of `task`, and the name of their benchmark layout, if they have one."""
    records = read_records(path, options)
    if len(records) == 1 and "instances" in records[0] and "definition" in records[0]:
        definition = located(first_definition, records, path)[0]
        layout = layout_of_instances(task, bool(definition), "categories" in records[0])
        recipe = benchmark_recipe(layout, definition, ("input", "output"), options)
        return located(recipe.example, as_records(records[0]["instances"], path, records[0].line), path), layout
    if len(records) == 1 and not is_complete(records[0], options):
        records = unwrap(records[0], path)
    if not records:
        return [], None
    if set(records[0]) >= {"sentence", "label"} and (task / LABELS_FILE).is_file():
        recipe = benchmark_recipe("olora", read_choices(task / LABELS_FILE), ("sentence", "label"), options)
        return located(recipe.example, records, path), "olora"
    if "messages" in records[0] and not candidate_pairs(records[0], options):
        records = located(flatten_chat, records, path)
    names = dict.fromkeys(name for record in records for name in record)
    try:
        recipe = choose_recipe(names, options)
    except MiniclError as error:
        raise MiniclError(f"{path}: {error}") from None
    if not (options.template or options.input_field) and (unused := names.keys() & {"context", "passage"}):
        warn(f"{path}: the prompt is the field {recipe.source!r}, without {min(unused)!r}. --template can join them.")
    return located(recipe.example, records, path), None


def read_records(path: Path, options: DataOptions) -> list[Record]:
    text = read_text(path)
    if path.suffix.lower() in JSON_SUFFIXES or text.lstrip().startswith(('{"', "[{", "[\n", "{\n")):
        return [record for line, value in parse_json(text, path) for record in as_records(value, path, line)]
    return read_table(text, path, lambda names: bool(candidate_pairs(names, options)))


def is_complete(names: Collection[str], options: DataOptions) -> bool:
    return "messages" in names or bool(candidate_pairs(names, options))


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
    values = [value for _, value in parse_json(read_text(path), path)]
    if len(values) != 1 or not isinstance(values[0], list) or not values[0]:
        raise fault(path, 1, 'expected one list of labels, such as ["yes", "no"].')
    labels = located(lambda _: [as_text(label, "labels") for label in values[0]], [Record((), 1)], path)[0]
    return f"Options: {', '.join(labels)}"


def benchmark_recipe(layout: str, definition: str, fields: tuple[str, str], options: DataOptions) -> Recipe:
    """A benchmark keeps its fields and prompt, so that flags meant for one's own tasks can share a run with it."""
    heading, body = PROMPTS[layout]
    before, after = body.split("{input}")
    if options.instruction:
        definition = f"{options.instruction}\n{definition}" if layout == "olora" else options.instruction
    if definition and not options.no_instruction:
        before = heading.replace("{definition}", definition) + before
    # Published files have a few blank texts.
    return Recipe(*fields, template=(before, fields[0], after), allow_empty=True)
