"""Recognise the files of the published benchmarks, and build their prompts."""

from dataclasses import replace
from pathlib import Path

from ...core.messages import MiniclError
from ..files.fields import choose_recipe
from ..files.paths import task_name
from ..files.records import Record, located, names_of, parse_json
from ..files.text import read_text
from ..options import DataOptions
from ..prompts import Recipe, as_text
from .orders import LABELS_FILE, OLORA, ORDERS, TRACE

METRIC_OF_LAYOUT = {"superni": "rouge_l", "long_sequence": "exact_match", "olora": "exact_match"}


def layout_of(task: Path, first: Record, outer: Record | None, options: DataOptions) -> str | None:
    """Return the benchmark that a file is from, by its first row and the object around its rows."""
    has_labels = (task / LABELS_FILE).is_file()
    if options.benchmark == "trace" and task_name(task) in TRACE:
        return "trace"
    if outer is None:
        return "olora" if has_labels and {"sentence", "label"} <= first.keys() else None
    # These two share a file format. The folder above decides, or else the task's contents.
    task = task.resolve()
    if task.parent.name.lower() in ("superni", "long_sequence"):
        return task.parent.name.lower()
    is_like_long = has_labels or task.stem.lower() in ORDERS["long3"]
    is_like_long = is_like_long or not located(definition_in, [outer], task)[0]
    return "long_sequence" if is_like_long and "categories" not in outer else "superni"


def definition_in(outer: Record) -> str:
    definition = outer["definition"] or ""
    first = definition[0] if isinstance(definition, list) else definition
    return as_text(first, "Definition").strip()


def read_labels(path: Path) -> str:
    match parse_json(read_text(path), path):
        case [(_, [*labels])] if labels and all(isinstance(label, str | bool) for label in labels):
            return ", ".join(as_text(label, str(path)) for label in labels)
    raise MiniclError(f'{path}: expected one list of labels, such as ["yes", "no"].')


def benchmark_recipe(
    layout: str,
    task: Path,
    path: Path,
    records: list[Record],
    outer: Record | None,
    options: DataOptions,
) -> Recipe:
    """Return a benchmark's published prompt. Its field names do not depend on the flags."""
    if layout == "trace":
        recipe = choose_recipe(names_of(records), options, path)
        return replace(recipe, benchmark=True, cut_left=True)
    source, target = ("sentence", "label") if layout == "olora" else ("input", "output")
    if options.template:
        fixed_fields = replace(options, input_field=source, output_field=target)
        return replace(choose_recipe((source, target), fixed_fields, path), benchmark=True)

    if outer is not None:
        definition = options.instruction or located(definition_in, [outer], path)[0]
    elif options.benchmark == "olora" and not options.instruction:
        heading = "" if options.no_instruction else olora_heading(task)
        return Recipe(source, target, (heading, source, "\nAnswer:"), benchmark=True)
    else:
        definition = f"Options: {read_labels(task / LABELS_FILE)}"
        if options.instruction:
            definition = f"{options.instruction}\n{definition}"
    heading, before = f"{definition}\n", ""
    if layout == "superni":
        heading = f"Definition: {definition}\n\n"
        before = "Now complete the following example -\nInput: "
    if definition and not options.no_instruction:
        before = heading + before
    return Recipe(source, target, (before, source, "\nOutput: "), benchmark=True)


def olora_heading(task: Path) -> str:
    """Return the text that O-LoRA puts before each input."""
    for kind, (members, question) in OLORA.items():
        for name in members.split():
            if name.lower() == task_name(task).lower():
                labels = read_labels(task / LABELS_FILE)
                choice = f"{question} Choose one from the option.\nOption: {labels} \n"
                return f"Task:{kind}\nDataset:{name}\n{choice if question else ''}"
    raise MiniclError(
        f"{task} is not one of O-LoRA's tasks, so it has no published prompt. Give --template."
    )
