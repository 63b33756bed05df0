"""From one file, in any format or benchmark layout, to its examples."""

import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from ..messages import MiniclError, warn
from .benchmarks import LABELS_FILE, PROMPTS, TRACE, layout_of_instances, olora_heading
from .conversations import WHOLE_CHATS, is_messages, messages_of, read_turns
from .fields import USUAL_OUTPUTS, advice_on_unused, candidate_pairs, choose_recipe, unused_fields
from .options import DataOptions
from .paths import task_name
from .prompts import TURNS, Incomplete, Recipe, as_text
from .records import Record, as_records, field_name, parse_json, unwrap
from .tables import read_table
from .task import Example
from .text import fault, read_text

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
T = TypeVar("T")


@dataclass
class Split:
    examples: list[Example] = field(default_factory=list)
    layout: str | None = None  # the benchmark that the file is from
    recipe: Recipe | None = None
    unused: list[str] = field(default_factory=list)  # fields
    lacks_answers: bool = False


def read_split(path: Path, task: Path, options: DataOptions, train: Recipe | None = None) -> Split:
    """`path` is a file of `task`. If `train` says how that split was read, this one may lack the answers."""

    def is_header(names: Collection[str]) -> bool:
        return bool(candidate_pairs(names, options)) or bool(
            train and set(train.template[1::2]) <= set(names)
        )

    records, is_table = read_records(path, options, is_header)
    layout, definition = None, ""
    if len(records) == 1 and {"instances", "definition"} <= records[0].keys():
        definition = located(first_definition, records, path)[0]
        layout = layout_of_instances(task, bool(definition), "categories" in records[0])
        records = as_records(records[0]["instances"], path, records[0].line)
    elif (
        len(records) == 1
        and not is_header(list(records[0].names()))
        and not located(messages_of, records, path)[0]
    ):
        records = unwrap(records[0], path)
    if not records:
        return Split()
    if not layout and {"sentence", "label"} <= records[0].keys() and (task / LABELS_FILE).is_file():
        layout, definition = "olora", read_choices(task / LABELS_FILE)
    if (
        layout == "olora"
        and options.benchmark == layout
        and not (options.template or options.instruction)
    ):
        heading = olora_heading(
            task_name(task), definition.removeprefix("Options: "), not options.no_instruction
        )
        if heading is None:
            raise MiniclError(
                f"{task} is not one of O-LoRA's tasks, so it has no published prompt. Give --template."
            )
        recipe = Recipe("sentence", "label", (heading, "sentence", "\nAnswer:"), benchmark=True)
        return Split(make_examples(recipe, records, path, options), layout, recipe)
    if layout == "long_sequence" and options.benchmark == "olora" and not train:
        warn(
            f"{task} is not in O-LoRA's layout, so it does not get O-LoRA's prompt. Drop --data to fetch those files."
        )
    if options.benchmark == "trace" and task_name(task) in TRACE:
        recipe = replace(choose_recipe(names_of(records), options), benchmark=True, cut_left=True)
        return Split(make_examples(recipe, records, path, options), "trace", recipe)
    if not layout and holds_chats(records, options, path):
        records = [turn for turns in located(split_chat, records, path) for turn in turns]
    names = names_of(records)
    if (
        train
        and not layout
        and train.source in names
        and not any(map(has_answer(train, names, options), records))
    ):
        return Split(lacks_answers=True)
    try:
        recipe = (
            benchmark_recipe(layout, definition, options)
            if layout
            else choose_recipe(names, options, is_table)
        )
    except MiniclError as error:
        raise MiniclError(f"{path}: {error}") from None
    if layout:
        return Split(make_examples(recipe, records, path, options), layout, recipe)
    filled = {
        name
        for record in records
        for name in record.names()
        if record.find(name) not in (None, "", [])
    }
    unused = [name for name in unused_fields(names, recipe) if name in filled]
    if recipe.target not in filled:
        likely = [name for name in unused if name in USUAL_OUTPUTS] or unused
        mend = (
            f"If the answers are in {likely[0]!r}, add --output-field {shlex.quote(likely[0])}"
            if likely
            else ""
        )
        raise MiniclError(
            f"{path}: the field {recipe.target!r} is empty in every row. {mend or 'Fill it in.'}"
        )
    examples = make_examples(recipe, records, path, options)
    if unused and not train:
        warn(f"{path}: {advice_on_unused(unused, recipe, names)}")
    if (
        several := sum(len(set(example.answers)) > 1 for example in examples)
    ) and recipe.target != "answers":
        warn(
            f"{path}: {several} of {len(examples)} answers are lists, and are read as alternatives: one is trained on, "
            "and any one scores. If all the items belong to the answer, join them into one text."
        )
    return Split(examples, None, recipe, unused)


def read_records(
    path: Path,
    options: DataOptions,
    is_header: Callable[[Collection[str]], bool],
    lone_column: bool = False,
) -> tuple[list[Record], bool]:
    """The records, and whether the file is a table."""
    text = read_text(path, options.encoding)
    if path.suffix.lower() in JSON_SUFFIXES or text.lstrip().startswith(('{"', "[{", "[\n", "{\n")):
        return [
            record
            for line, value in parse_json(text, path)
            for record in as_records(value, path, line)
        ], False
    return read_table(text, path, None if options.no_header else is_header, lone_column), True


def names_of(records: Sequence[Record]) -> dict[str, None]:
    """In the file's order. A table's rows all share one header, which is read once."""
    headers = {id(record.spelled): record.spelled for record in records}.values()
    names = dict.fromkeys(field_name(name) for header in headers for name in header)
    return names | dict.fromkeys(name for record in records for name in record.names())


def has_answer(
    train: Recipe, names: Collection[str], options: DataOptions
) -> Callable[[Record], bool]:
    targets = [train.target, *(target for _, target in candidate_pairs(names, options))]
    return lambda record: any(record.find(target) not in (None, "", []) for target in targets)


def holds_chats(records: list[Record], options: DataOptions, path: Path) -> bool:
    first = records[0]
    pairs = candidate_pairs(first, options)
    is_plain = any(
        not is_messages(first[source]) and not is_messages(first[target])
        for source, target in pairs
    )
    return not is_plain and located(messages_of, [first], path)[0] is not None


def split_chat(record: Record, keep_last_prompt: bool = False) -> list[Record]:
    """A record for each answer that is learned, with the turns before it. Templates see the last as `input`."""
    messages, context = messages_of(record) or ([], 0)
    turns = read_turns(messages)
    places = [
        place
        for place, (role, _) in enumerate(turns)
        if role == "assistant" and place >= max(context, 1) and turns[place - 1][0] != "system"
        if str(messages[place].get("weight", 1)).lower() not in ("0", "0.0", "false")
    ]
    if keep_last_prompt:
        places = [len(turns) - (turns[-1][0] == "assistant" and len(turns) > 1)]
    elif not any(role == "assistant" for role, _ in turns[1:]):
        places = [len(turns)]  # an incomplete row, which is counted like any other
    own = (*WHOLE_CHATS, "prompt", "completion", "chosen", "input", "output", "instruction")
    others = [pair for pair in record.items() if pair[0] not in own]
    system = [("instruction", turns[0][1])] if turns[0][0] == "system" else []
    records = []
    for place in places:
        texts = [
            ("input", turns[place - 1][1]),
            ("output", turns[place][1] if place < len(turns) else None),
        ]
        records.append(Record.of([*others, *system, *texts, (TURNS, turns[:place])], record.line))
    return records


def make_examples(
    recipe: Recipe, records: list[Record], path: Path, options: DataOptions
) -> list[Example]:
    examples, incomplete, blank = [], [], []
    for record in records:
        try:
            example = recipe.example(record)
            if not recipe.benchmark and not "".join(example.answers).strip():
                if options.skip_incomplete:
                    raise Incomplete(f"the field {recipe.target!r} is empty.")
                blank.append(record.line)
            examples.append(example)
        except Incomplete as error:
            incomplete.append((record.line, str(error)))
        except MiniclError as error:
            raise fault(path, record.line, str(error)) from None
    if incomplete:
        count = f"{len(incomplete):,} of {len(records):,} rows lack an input or an answer"
        if not options.skip_incomplete:
            line, cause = incomplete[0]
            raise fault(
                path,
                line,
                f"{cause} {count}. Fill them in, or leave them out with --skip-incomplete.",
            )
        warn(f"{path}: {count}, and are left out. The first is on line {incomplete[0][0]}.")
    if blank:
        warn(
            f"{path}, line {blank[0]}: the answer is blank, in {len(blank)} of {len(examples)} examples."
        )
    return examples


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
    return as_text(
        definition[0] if isinstance(definition, list) else definition, "Definition"
    ).strip()


def read_choices(path: Path) -> str:
    match parse_json(read_text(path), path):
        case [(_, [*labels])] if labels and all(isinstance(label, str | bool) for label in labels):
            return f"Options: {', '.join(as_text(label, str(path)) for label in labels)}"
    raise fault(path, 1, 'expected one list of labels, such as ["yes", "no"].')


def benchmark_recipe(layout: str, definition: str, options: DataOptions) -> Recipe:
    """Empty texts pass, as published files have a few. Field names are fixed: the flags are for one's other tasks."""
    source, target = ("sentence", "label") if layout == "olora" else ("input", "output")
    if options.template:
        recipe = choose_recipe(
            (source, target), replace(options, input_field=source, output_field=target)
        )
        return replace(recipe, benchmark=True)
    if options.instruction:
        definition = (
            f"{options.instruction}\n{definition}" if layout == "olora" else options.instruction
        )
    heading, body = PROMPTS[layout]
    before, after = body.split("{input}")
    if definition and not options.no_instruction:
        before = heading.replace("{definition}", definition) + before
    return Recipe(source, target, (before, source, after), benchmark=True)
