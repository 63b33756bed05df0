"""Read the examples of one file."""

import shlex
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...core.messages import MiniclError, warn
from ...metrics.scores import VALUE_METRICS
from ..benchmarks.reading import benchmark_recipe, layout_of
from ..chat.conversations import is_messages
from ..chat.rows import ChatSplitter, has_context, warn_about_lost_turns
from ..example import Example
from ..options import DataOptions
from ..prompts import Incomplete, Recipe
from . import fields
from .choices import with_chosen_answers
from .documents import read_documents, text_files
from .layouts import read_records
from .paths import split_named
from .records import Record, field_name, located, names_of

SPLIT_FIELDS = ("split", "subset", "set", "partition")
EMPTY: tuple = (None, "", [])


@dataclass
class Split:
    examples: list[Example] = field(default_factory=list)
    recipe: Recipe | None = None  # with what the rows of this file have in common
    layout: str | None = None  # the benchmark that the file is from
    others: "dict[str, Split]" = field(default_factory=dict)  # rows marked dev or test
    unused: list[str] = field(default_factory=list)  # fields
    lacks_answers: bool = False


def read_split(
    path: Path, task: Path, options: DataOptions, known: Recipe | None, is_first: bool = True
) -> Split:
    """Read the file `path` of the task at `task`. `known` is its recipe, if it already has one.

    A file that is not the first of its folder may lack answers.
    """
    if options.documents and text_files(path):
        recipe = known or fields.document_recipe(["text"], DataOptions(), path)
        return Split(read_documents(path, options.encoding), recipe)

    def is_header(names: Collection[str]) -> bool:
        if options.documents:
            return field_name(options.input_field or "text") in names
        is_known = known is not None and fields.has_fields(known, names, options)
        return is_known or bool(fields.candidate_pairs(names, options))

    records, outer = read_records(path, options, is_header)
    if not records:
        return Split()
    layout = layout_of(task, records[0], outer, options)
    if not layout:
        return read_own_split(records, path, options, known, is_first)
    if layout == "long_sequence" and options.benchmark == "olora" and not known:
        warn(
            f"{task} is not in O-LoRA's layout, so it does not get O-LoRA's prompt. "
            "Drop --data to fetch those files."
        )
    recipe = benchmark_recipe(layout, task, path, records, outer, options)
    if known and is_first and len(known.fields) == 1:
        # More data for a task gets that task's prompt, whatever definition the file carries.
        recipe = replace(known, input_column=recipe.source, target=recipe.target)
    return Split(make_examples(recipe, records, path, options), recipe, layout)


def read_own_split(
    records: list[Record], path: Path, options: DataOptions, known: Recipe | None, is_first: bool
) -> Split:
    """Read rows that are not in a benchmark's layout."""
    chats = ChatSplitter(options)
    plain = fields.candidate_pairs(records[0], options)
    if not options.documents and chats.finds_chats(records[0], plain, path):
        rows = located(chats.split, records, path)
        chats.warn(path, len(records))
        records = [row for each in rows for row in each]
    paths = fields.named_paths(options, known)
    names = names_of(records, paths)
    filled = {name for row in records for name in row.names() if row.find(name) not in EMPTY}
    filled |= names.keys() & paths

    if known is None:
        recipe = fitted(fields.choose_recipe(names, options, path), records, options)
    elif is_first:
        recipe = fields.require_fields(known, names, options, path)
    else:
        targets = {target for _, target in fields.candidate_pairs(names, options)}
        targets.add(fields.for_file(known, names, options).target)
        if known.source in names and not targets & filled:
            return Split(lacks_answers=True)
        recipe = fields.require_fields(known, names, fields.for_split(known, names, options), path)
    unused = [name for name in fields.unused_fields(names, recipe) if name in filled]
    require_answers(recipe, names, filled, unused, path)
    warn_about_lost_turns(recipe, records, path)

    splits = {"train": records}
    if marker := split_field(records, unused):
        unused.remove(marker)
        splits = by_split(records, marker, path) if is_first else splits

    def split_of(rows: list[Record], recipe: Recipe) -> Split:
        answered = [row for row in rows if row.find(recipe.target) is not None]
        return Split(make_examples(recipe, rows, path, options), recipe.learned_from(answered))

    main = split_of(splits.pop("train", []), recipe)
    others = {name: split_of(rows, main.recipe or recipe) for name, rows in splits.items()}
    fields.warn_about_unused(unused, recipe, names, path, is_new=known is None)
    warn_about_lists(recipe, records[0], main.examples, path)
    return replace(main, others=others, unused=unused)


def fitted(recipe: Recipe, records: list[Record], options: DataOptions) -> Recipe:
    """Adapt a new task's recipe to what its rows hold, which their field names do not show."""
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
        cause = f"there is no field {recipe.target!r} with the answers. {fields.listed(names)}"
    advice = "Fill it in."
    if likely := [name for name in unused if name in fields.USUAL_OUTPUTS] or unused:
        advice = f"If the answers are in {likely[0]!r}, add --output-field {shlex.quote(likely[0])}"
    raise MiniclError(f"{path}: {cause} {advice}")


def split_field(records: list[Record], unused: Collection[str]) -> str | None:
    """Return the field that says which split each row belongs to, if there is one."""
    for name in SPLIT_FIELDS:
        cells = {str(record.get(name)) for record in records} if name in unused else set()
        # The other names also have other uses, so "blood test" there is no split.
        if any(split_named(x) and (name == "split" or x.strip().isalpha()) for x in cells):
            return name
    return None


def by_split(records: list[Record], name: str, path: Path) -> dict[str, list[Record]]:
    splits = defaultdict(list)
    for record in records:
        split = split_named(str(record.get(name)))
        if split is None:
            cause = f"the field {name!r} is {record.get(name)!r:.40}"
            raise MiniclError(f"{path}, {record.place}: {cause}. Write train, dev or test there.")
        splits[split].append(record)
    return splits


def make_examples(
    recipe: Recipe, records: list[Record], path: Path, options: DataOptions
) -> list[Example]:
    examples, kept, incomplete, blank = [], [], [], []

    def add(record: Record) -> None:
        try:
            example = recipe.example(record)
            if not (recipe.benchmark or recipe.documents) and not "".join(example.answers).strip():
                if options.skip_incomplete:
                    raise Incomplete(f"the field {recipe.target!r} is empty.")
                blank.append(record.place)
            if example.messages:  # which the model's chat template may refuse
                example = replace(example, place=f"{path}, {record.place}")
            examples.append(example)
            kept.append(record)
        except Incomplete as error:
            incomplete.append((record.place, str(error)))

    located(add, records, path)
    if incomplete:
        place, cause = incomplete[0]
        count = f"{len(incomplete):,} of {len(records):,} rows lack an input or an answer"
        if not options.skip_incomplete:
            advice = "Fill them in, or leave them out with --skip-incomplete."
            raise MiniclError(f"{path}, {place}: {cause} {count}. {advice}")
        warn(f"{path}: {count}, and are left out. The first is {place}.")
    if blank:
        count = f"{len(blank)} of {len(examples)} examples"
        warn(f"{path}, {blank[0]}: the answer is blank, in {count}.")
    return with_chosen_answers(examples, kept, path) if recipe.choices else examples


def warn_about_lists(recipe: Recipe, first: Record, examples: list[Example], path: Path) -> None:
    for name in (recipe.column(recipe.input_field), recipe.target):
        if is_messages(value := first.find(name)) and "role" in value[0]:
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
