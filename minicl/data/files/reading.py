"""Read the examples of one file, in any supported format or benchmark layout."""

import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from ...core.messages import MiniclError, warn
from ...metrics.scores import VALUE_METRICS
from ..benchmarks.orders import LABELS_FILE, PROMPTS, TRACE, layout_of_instances, olora_heading
from ..chat.conversations import is_messages
from ..chat.rows import (
    WHOLE_CHATS,
    ChatSplitter,
    has_context,
    messages_of,
    warn_about_lost_turns,
    with_parsed_cells,
)
from ..example import Example
from ..options import DataOptions
from ..prompts import Incomplete, Recipe, as_text
from .choices import with_chosen_answers
from .documents import read_documents, text_files
from .fields import (
    CHAT_FIELDS,
    USUAL_OUTPUTS,
    USUAL_PAIRS,
    advice_on_unused,
    candidate_pairs,
    choose_recipe,
    document_recipe,
    for_file,
    has_fields,
    list_fields,
    named_paths,
    only_pair,
    require_fields,
    unused_fields,
)
from .layouts import by_columns, by_split, json_rows, split_field
from .paths import task_name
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
    others: "dict[str, Split]" = field(default_factory=dict)  # rows marked dev or test
    has_reasoning_key: bool = False


def read_split(
    path: Path,
    task: Path,
    options: DataOptions,
    known: Recipe | None = None,
    may_lack_answers: bool = False,
) -> Split:
    """Read the file `path` of the task at `task`. `known` is its recipe, if it already has one."""

    if options.documents and text_files(path):
        examples = read_documents(path, options.encoding, options.legacy_encoding)
        return Split(examples, None, known or document_recipe(["text"], DataOptions()))

    def is_header(names: Collection[str]) -> bool:
        if options.documents:
            return field_name(options.input_field or "text") in names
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
        records = unwrap_unless_row(records[0], path, is_header, is_table, options)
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
    chats, first = ChatSplitter(options), with_parsed_cells(records[0], options)
    if not options.documents and holds_chats(first, options, path):
        rows = located(lambda row: chats.split(with_parsed_cells(row, options)), records, path)
        chats.warn(path, len(records))
        records = [row for each in rows for row in each]
    names = names_of(records, named_paths(options, known))
    filled = {name for row in records for name in row.names() if row.find(name) not in EMPTY}
    filled |= names.keys() & {*named_paths(options, known)}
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
            recipe = fitted(choose_recipe(names, options, is_table), records, options)
    except MiniclError as error:
        raise MiniclError(f"{path}: {error}") from None
    unused = [name for name in unused_fields(names, recipe) if name in filled]
    require_answers(recipe, names, filled, unused, path)
    warn_about_lost_turns(recipe, records, path)
    splits: dict[str, list[Record]] = {}
    if options.rules > 2 and (name := split_field(records, unused)):
        unused.remove(name)
        splits = {} if may_lack_answers else by_split(records, name, path)
        records = splits.pop("train", []) if splits else records
    examples = make_examples(recipe, records, path, options)

    if unused and not known and not may_lack_answers and not recipe.documents:
        warn(f"{path}: {advice_on_unused(unused, recipe, names)}")
    elif recipe.documents and (answers := [name for name in unused if name in USUAL_OUTPUTS]):
        warn(
            f"{path} is read as documents, so its field {answers[0]!r} is not used. To learn or "
            "watch those answers, give the file in a command without --documents."
        )
    elif extra := [name for name in unused if name in ("instruction", "context", *CHAT_FIELDS)]:
        warn(f"{path}: the task's prompt does not use the field {extra[0]!r}.")
    for name in (recipe.column(recipe.input_field), recipe.target):
        value: Any = records[0].find(name) if records else None
        if is_messages(value) and "role" in value[0]:
            warn(
                f"{path}: the messages in {name!r} are read as JSON text. To read a conversation, "
                "put them in the fields prompt and completion."
            )
    several = sum(len(set(example.answers)) > 1 for example in examples)
    if several and recipe.target != "answers":
        warn(
            f"{path}: {several} of {len(examples)} answers are lists, and are read as "
            "alternatives: one is trained on, and any one scores. If all the items belong to the "
            "answer, give --metric label_set, or --metric json if their order matters."
        )

    def learned_from(rows: list[Record]) -> Recipe:
        return recipe.learned_from([row for row in rows if row.find(recipe.target) is not None])

    recipe = learned_from(records)
    others = {
        name: Split(make_examples(recipe, rows, path, options), None, learned_from(rows))
        for name, rows in splits.items()
    }
    return Split(examples, None, recipe, unused, False, others, chats.has_reasoning_key)


def fitted(recipe: Recipe, records: list[Record], options: DataOptions) -> Recipe:
    """Adapt a new task's recipe to what its rows hold, which their field names do not show."""
    if options.rules < 3:
        return recipe
    if not recipe.is_chat and "input" in recipe.fields and any(map(has_context, records)):
        recipe = replace(recipe, is_chat=True, wraps_question=True)
    lists = [x for record in records if isinstance(x := record.find(recipe.target), list)]
    # Alternatives are never none, and are never lists themselves.
    is_value = any(not each or isinstance(each[0], list) for each in lists)
    if options.metric in VALUE_METRICS or (is_value and recipe.target != "answers"):
        return replace(recipe, whole_lists=not recipe.choices)
    return recipe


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

        def is_table_header(names: Collection[str]) -> bool:
            return is_header(names) or any(name in names for name in WHOLE_CHATS)

        return read_rows(text, path, None if options.no_header else is_table_header), True
    records = []
    for line, value in parse_json(text, path):
        records += json_rows(value, path, line, is_header)
    return records, False


def unwrap_unless_row(
    record: Record, path: Path, is_header: HeaderTest, is_table: bool, options: DataOptions
) -> list[Record]:
    """Return the rows in a file's only object, which may itself be one."""
    if options.rules > 2 and not is_table and (rows := by_columns(record, is_header)):
        return rows
    if is_header(list(record.names())) or located(messages_of, [record], path)[0]:
        return [record]
    return unwrap(record, path)


def names_of(records: Sequence[Record], paths: Sequence[str] = ()) -> dict[str, None]:
    """Return all field names in the file's order, and those of `paths` that lead to a value."""
    # The rows of a table share one header, which is read once.
    headers = {id(record.spelled): record.spelled for record in records}.values()
    names = dict.fromkeys(field_name(name) for header in headers for name in header)
    names |= dict.fromkeys(name for record in records for name in record.names())
    return names | {x: None for x in paths if any(row.find(x) is not None for row in records)}


def holds_chats(first: Record, options: DataOptions, path: Path) -> bool:
    for source, target in candidate_pairs(first, options):
        if not is_messages(first[source]) and not is_messages(first[target]):
            return False
    return located(messages_of, [first], path)[0] is not None


def make_examples(
    recipe: Recipe, records: list[Record], path: Path, options: DataOptions
) -> list[Example]:
    examples, lines, incomplete, blank = [], [], [], []
    for record in records:
        try:
            example = recipe.example(record)
            if not (recipe.benchmark or recipe.documents) and not "".join(example.answers).strip():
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
