"""Read the examples of one file, in any supported format or benchmark layout."""

import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from ..messages import MiniclError, warn
from .benchmarks import LABELS_FILE, PROMPTS, TRACE, layout_of_instances, olora_heading
from .choices import with_chosen_answers
from .conversations import WHOLE_CHATS, is_messages, messages_of, read_turns
from .example import Example
from .fields import (
    CHAT_FIELDS,
    USUAL_OUTPUTS,
    USUAL_PAIRS,
    advice_on_unused,
    candidate_pairs,
    choose_recipe,
    for_file,
    has_fields,
    list_fields,
    only_pair,
    require_fields,
    unused_fields,
)
from .options import DataOptions
from .paths import task_name
from .prompts import TURNS, Incomplete, Recipe, as_text
from .records import Record, as_records, field_name, parse_json, unwrap
from .tables import HeaderTest, read_table
from .text import fault, read_text

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
JSON_STARTS = ('{"', "[{", "[\n", "{\n")
EMPTY: tuple = (None, "", [])
T = TypeVar("T")


@dataclass
class Split:
    examples: list[Example] = field(default_factory=list)
    layout: str | None = None  # the benchmark that the file is from
    recipe: Recipe | None = None  # with what the rows of this file have in common
    unused: list[str] = field(default_factory=list)  # fields
    lacks_answers: bool = False


def read_split(
    path: Path,
    task: Path,
    options: DataOptions,
    known: Recipe | None = None,
    may_lack_answers: bool = False,
) -> Split:
    """Read the file `path` of the task at `task`. `known` is its recipe, if it already has one."""

    def is_header(names: Collection[str]) -> bool:
        return bool(
            candidate_pairs(names, options) or (known and has_fields(known, names, options))
        )

    records, is_table = read_records(path, options, is_header)
    layout, definition = None, ""
    if len(records) == 1 and {"instances", "definition"} <= records[0].keys():
        definition = located(first_definition, records, path)[0]
        layout = layout_of_instances(task, bool(definition), "categories" in records[0])
        records = as_records(records[0]["instances"], path, records[0].line)
    elif len(records) == 1:
        records = unwrap_unless_row(records[0], path, is_header)
    if not records:
        return Split()
    if not layout and {"sentence", "label"} <= records[0].keys() and (task / LABELS_FILE).is_file():
        layout, definition = "olora", read_choices(task / LABELS_FILE)
    if options.benchmark == "trace" and task_name(task) in TRACE:
        layout = "trace"
    if layout == "long_sequence" and options.benchmark == "olora" and not known:
        warn(
            f"{task} is not in O-LoRA's layout, so it does not get O-LoRA's prompt. "
            "Drop --data to fetch those files."
        )
    if not layout:
        return read_own_split(records, path, options, is_table, known, may_lack_answers)

    try:
        recipe = benchmark_recipe(layout, definition, task, names_of(records), options)
    except MiniclError as error:
        raise MiniclError(f"{path}: {error}") from None
    if known and not may_lack_answers and len(known.fields) == 1:
        # More data for a task gets that task's prompt, whatever definition the file carries.
        recipe = replace(known, input_column=recipe.source, target=recipe.target)
    return Split(make_examples(recipe, records, path, options), layout, recipe)


def read_own_split(
    records: list[Record],
    path: Path,
    options: DataOptions,
    is_table: bool,
    known: Recipe | None,
    may_lack_answers: bool,
) -> Split:
    """Read rows that are not in a benchmark's layout."""
    if holds_chats(records, options, path):
        records = [turn for turns in located(split_chat, records, path) for turn in turns]
    names = names_of(records)
    filled = {name for row in records for name in row.names() if row.find(name) not in EMPTY}
    if known and may_lack_answers:
        targets = {for_file(known, names, options).target}
        targets.update(target for _, target in candidate_pairs(names, options))
        if known.source in names and not targets & filled:
            return Split(lacks_answers=True)
    if known and may_lack_answers:
        # The splits of one task may use different standard layouts, such as input/output and
        # text/label. Under the first rules, each split chose its own fields in any case.
        is_standard = (known.source, known.target) in USUAL_PAIRS and not known.parts
        is_standard = is_standard and not (options.template or options.input_field)
        if is_standard and (pair := only_pair(names)):
            options = replace(options, input_field=pair[0], output_field=pair[1])
        if options.rules == 1:
            known = None

    try:
        if known:
            recipe = require_fields(known, names, options)
        else:
            recipe = choose_recipe(names, options, is_table)
    except MiniclError as error:
        raise MiniclError(f"{path}: {error}") from None
    unused = [name for name in unused_fields(names, recipe) if name in filled]
    require_answers(recipe, names, filled, unused, path)
    examples = make_examples(recipe, records, path, options)

    if unused and not known and not may_lack_answers:
        warn(f"{path}: {advice_on_unused(unused, recipe, names)}")
    elif extra := [name for name in unused if name in ("instruction", "context", *CHAT_FIELDS)]:
        warn(f"{path}: the task's prompt does not use the field {extra[0]!r}.")
    several = sum(len(set(example.answers)) > 1 for example in examples)
    if several and recipe.target != "answers":
        warn(
            f"{path}: {several} of {len(examples)} answers are lists, and are read as "
            "alternatives: one is trained on, and any one scores. If all the items belong to the "
            "answer, join them into one text."
        )
    complete = [row for row in records if row.find(recipe.target) is not None]
    return Split(examples, None, recipe.learned_from(complete), unused)


def require_answers(
    recipe: Recipe, names: Collection[str], filled: set[str], unused: list[str], path: Path
) -> None:
    if recipe.target in filled:
        return
    cause = f"the field {recipe.target!r} is empty in every row."
    if recipe.target not in names:
        cause = f"there is no field {recipe.target!r} with the task's answers. {list_fields(names)}"
    advice = "Fill it in."
    if likely := [name for name in unused if name in USUAL_OUTPUTS] or unused:
        advice = f"If the answers are in {likely[0]!r}, add --output-field {shlex.quote(likely[0])}"
    raise MiniclError(f"{path}: {cause} {advice}")


def read_records(
    path: Path,
    options: DataOptions,
    is_header: HeaderTest,
    read_rows: Callable[[str, Path, HeaderTest | None], list[Record]] = read_table,
) -> tuple[list[Record], bool]:
    """Return a file's records, and whether the file is a table."""
    text = read_text(path, options.encoding, options.legacy_encoding)
    if path.suffix.lower() not in JSON_SUFFIXES and not text.lstrip().startswith(JSON_STARTS):
        return read_rows(text, path, None if options.no_header else is_header), True
    records = []
    for line, value in parse_json(text, path):
        records += as_records(value, path, line)
    return records, False


def unwrap_unless_row(record: Record, path: Path, is_header: HeaderTest) -> list[Record]:
    """Return the rows in a file's only object, which may itself be one."""
    if is_header(list(record.names())) or located(messages_of, [record], path)[0]:
        return [record]
    return unwrap(record, path)


def names_of(records: Sequence[Record]) -> dict[str, None]:
    """Return all field names, in the file's order."""
    # The rows of a table share one header, which is read once.
    headers = {id(record.spelled): record.spelled for record in records}.values()
    names = dict.fromkeys(field_name(name) for header in headers for name in header)
    return names | dict.fromkeys(name for record in records for name in record.names())


def holds_chats(records: list[Record], options: DataOptions, path: Path) -> bool:
    first = records[0]
    for source, target in candidate_pairs(first, options):
        if not is_messages(first[source]) and not is_messages(first[target]):
            return False
    return located(messages_of, [first], path)[0] is not None


def split_chat(record: Record, keep_last_prompt: bool = False) -> list[Record]:
    """Return a record for each answer to learn. Templates see the turn before it as `input`.

    With `keep_last_prompt`, there is one record, for the conversation's last question.
    """
    messages, context = messages_of(record) or ([], 0)
    turns = read_turns(messages)
    roles = [role for role, _ in turns]
    if keep_last_prompt:
        is_answered = roles[-1] == "assistant" and len(turns) > 1
        places = [len(turns) - is_answered]
    elif "assistant" not in roles[1:]:
        places = [len(turns)]  # an incomplete row, which is reported like any other
    else:
        places = [
            place
            for place in range(max(context, 1), len(turns))
            if roles[place] == "assistant" and roles[place - 1] != "system"
            if str(messages[place].get("weight", 1)).lower() not in ("0", "0.0", "false")
        ]

    replaced = (*WHOLE_CHATS, "prompt", "completion", "chosen", "input", "output", "instruction")
    shared = [pair for pair in record.items() if pair[0] not in replaced]
    if roles[0] == "system":
        shared.append(("instruction", turns[0][1]))
    records = []
    for place in places:
        answer = turns[place][1] if place < len(turns) else None
        own = [("input", turns[place - 1][1]), ("output", answer), (TURNS, turns[:place])]
        records.append(Record.of([*shared, *own], record.line))
    return records


def make_examples(
    recipe: Recipe, records: list[Record], path: Path, options: DataOptions
) -> list[Example]:
    examples, lines, incomplete, blank = [], [], [], []
    for record in records:
        try:
            example = recipe.example(record)
            if not recipe.benchmark and not "".join(example.answers).strip():
                if options.skip_incomplete:
                    raise Incomplete(f"the field {recipe.target!r} is empty.")
                blank.append(record.line)
            examples.append(example)
            lines.append(record.line)
        except Incomplete as error:
            incomplete.append((record.line, str(error)))
        except MiniclError as error:
            raise fault(path, record.line, str(error)) from None
    if incomplete:
        line, cause = incomplete[0]
        count = f"{len(incomplete):,} of {len(records):,} rows lack an input or an answer"
        if not options.skip_incomplete:
            advice = "Fill them in, or leave them out with --skip-incomplete."
            raise fault(path, line, f"{cause} {count}. {advice}")
        warn(f"{path}: {count}, and are left out. The first is on line {line}.")
    if blank:
        count = f"{len(blank)} of {len(examples)} examples"
        warn(f"{path}, line {blank[0]}: the answer is blank, in {count}.")
    try:
        return with_chosen_answers(examples, lines) if recipe.choices else examples
    except MiniclError as error:
        raise MiniclError(f"{path}, {error}") from None


def located(convert: Callable[[Record], T], records: list[Record], path: Path) -> list[T]:
    """Convert each record, and add the file and line to any error."""
    results = []
    for record in records:
        try:
            results.append(convert(record))
        except MiniclError as error:
            raise fault(path, record.line, str(error)) from None
    return results


def first_definition(record: Record) -> str:
    definition = record["definition"] or ""
    if isinstance(definition, list):
        definition = definition[0]
    return as_text(definition, "Definition").strip()


def read_choices(path: Path) -> str:
    match parse_json(read_text(path), path):
        case [(_, [*labels])] if labels and all(isinstance(label, str | bool) for label in labels):
            return f"Options: {', '.join(as_text(label, str(path)) for label in labels)}"
    raise fault(path, 1, 'expected one list of labels, such as ["yes", "no"].')


def benchmark_recipe(
    layout: str, definition: str, task: Path, names: Collection[str], options: DataOptions
) -> Recipe:
    """Return a benchmark's published prompt. Its field names do not depend on the flags."""
    if layout == "trace":
        return replace(choose_recipe(names, options), benchmark=True, cut_left=True)
    source, target = ("sentence", "label") if layout == "olora" else ("input", "output")
    if options.template:
        fixed_fields = replace(options, input_field=source, output_field=target)
        return replace(choose_recipe((source, target), fixed_fields), benchmark=True)

    if layout == options.benchmark == "olora" and not options.instruction:
        labels = definition.removeprefix("Options: ")
        heading = olora_heading(task_name(task), labels, not options.no_instruction)
        if heading is None:
            raise MiniclError(
                f"{task} is not one of O-LoRA's tasks, so it has no published prompt. "
                "Give --template."
            )
        return Recipe(source, target, (heading, source, "\nAnswer:"), benchmark=True)

    if options.instruction and layout == "olora":
        definition = f"{options.instruction}\n{definition}"
    elif options.instruction:
        definition = options.instruction
    heading, body = PROMPTS[layout]
    before, after = body.split("{input}")
    if definition and not options.no_instruction:
        before = heading.replace("{definition}", definition) + before
    return Recipe(source, target, (before, source, after), benchmark=True)
