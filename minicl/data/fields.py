"""Which fields of a file are the prompt and the answer, and what to say of the others."""

import re
import shlex
from collections.abc import Collection, Sequence

from ..messages import MiniclError
from .options import DataOptions
from .prompts import TURNS, Recipe
from .records import field_name

USUAL_PAIRS = (
    ("input", "output"),
    ("instruction", "output"),
    ("prompt", "completion"),
    ("text", "label"),
    ("sentence", "label"),
    ("question", "answer"),
    ("source", "target"),
    ("document", "summary"),
)
USUAL_INPUTS = tuple(dict.fromkeys(source for source, _ in USUAL_PAIRS))
USUAL_OUTPUTS = (*dict.fromkeys(target for _, target in USUAL_PAIRS), "response", "answers")
BRACES = re.compile(r"(?<!\{)\{([^{}\n]+)\}")  # `{{name}}` is literal
PLAIN_NAME = re.compile(
    r""" *\w[^"':,]*"""
)  # braces around anything else, such as JSON, are literal too
IDENTIFIER = re.compile(
    r"|#|(.*[ _.#-])?(id|idx|index|uid|uuid|guid)|q?id\d*|row|unnamed: \d+|is_impossible"
)
MOST_NAMED = 12
NO_HEADER = "--no-header --input-field 1 --output-field 2"


def parse_template(template: str, names: Collection[str] = ()) -> list[str]:
    """Literal text and field names, by turns. Whatever is among `names` is a field, however it is spelled."""
    template = template.replace("\\n", "\n")  # a shell passes \n as two characters
    parts, start = [], 0
    for found in BRACES.finditer(template):
        if PLAIN_NAME.fullmatch(found[1]) or field_name(found[1]) in names:
            parts += [template[start : found.start()], field_name(found[1])]
            start = found.end()
    parts.append(template[start:])
    parts[::2] = [re.sub(r"\{(\{[^{}]*\})\}", r"\1", literal) for literal in parts[::2]]
    return parts


def template_of(options: DataOptions, names: Collection[str]) -> list[str]:
    return parse_template(options.template or "{input}", names if options.rules > 1 else ())


def candidate_pairs(names: Collection[str], options: DataOptions) -> list[tuple[str, str]]:
    """Which fields could be the input and the output. More than one pair is ambiguous."""
    in_template = template_of(options, names)[1::2] if options.template else []
    sources = [field_name(options.input_field)] if options.input_field else list(USUAL_INPUTS)
    targets = [field_name(options.output_field)] if options.output_field else list(USUAL_OUTPUTS)
    if in_template and not options.input_field and ("input" in names or "input" not in in_template):
        sources = in_template[:1]
    if "input" in sources and "input" in names and "instruction" in sources:
        sources.remove("instruction")  # it goes before the input
    pairs = [
        (a, b)
        for a in sources
        for b in targets
        if a in names and b in names and a != b and b not in in_template
    ]
    return [pair for pair in pairs if pair in USUAL_PAIRS] or pairs


def choose_recipe(names: Collection[str], options: DataOptions, is_table: bool = False) -> Recipe:
    pairs, template = candidate_pairs(names, options), template_of(options, names)
    shown = [name for name in names if name and name != TURNS]
    found = f"The fields are {', '.join(map(repr, shown[:50])):.300}."
    if is_table and not options.no_header:
        found += (
            " The table needs a header row. If that is missing, number its columns: " + NO_HEADER
        )
    if len(template) == 1:
        raise MiniclError(
            f"--template {options.template!r} names no field. Write a field as {{name}}. {found}"
        )
    for name in (
        options.input_field,
        options.output_field,
        *(name for name in template[1::2] if name != "input"),
    ):
        if name and field_name(name) not in names:
            raise MiniclError(f"there is no field {name!r}. {found}")
    targets = (field_name(options.output_field),) if options.output_field else USUAL_OUTPUTS
    if (
        options.template
        and not pairs
        and (given_away := [name for name in template[1::2] if name in targets])
    ):
        raise MiniclError(
            f"--template puts the answer, {given_away[0]!r}, in the prompt. End the template before it."
        )
    if len([name for name in shown if not IDENTIFIER.fullmatch(name)]) == 1 and not pairs:
        raise MiniclError(
            f"one field is not enough: an example needs a prompt and an answer. The fields are "
            f"{', '.join(shown):.300}. Split each text in two, where the answer begins."
        )
    if len(pairs) != 1:
        cause = (
            f"could be {' or '.join(map('/'.join, pairs))}"
            if pairs
            else "are not known by their names"
        )
        mend = "Name two different fields with --input-field and --output-field."
        raise MiniclError(f"the input and the output {cause}. {mend} {found}")
    source, target = pairs[0]
    if "input" not in names or options.input_field:
        template[1::2] = [source if name == "input" else name for name in template[1::2]]
    if options.instruction:
        template[0] = f"{options.instruction}\n\n{template[0]}"
    if options.input_field or options.template:
        return Recipe(source, target, tuple(template))
    parts = (
        ["instruction", "context", "input"]
        if source in ("input", "instruction")
        else ["context", source]
    )
    parts = [
        name
        for name in parts
        if name in names and name != target and (options.rules > 1 or name != "context")
    ]
    is_chat = options.rules > 1 and any(name in names for name in (TURNS, "system", "history"))
    return Recipe(
        source,
        target,
        tuple(template),
        tuple(parts) if parts[1:] else (),
        is_chat,
        options.no_instruction,
    )


def unused_fields(names: Collection[str], recipe: Recipe) -> list[str]:
    """Those that may bear on the answer. Of an object that is partly used, its other fields."""
    used = {*recipe.fields, recipe.target, TURNS}
    opened = {name.rpartition(".")[0] for name in used}
    unused = [
        name
        for name in names
        if name.rpartition(".")[0] in opened or name.partition(".")[0] not in names
    ]
    return [name for name in unused if name not in used | opened and not IDENTIFIER.fullmatch(name)]


def advice_on_unused(unused: Sequence[str], recipe: Recipe, names: Collection[str]) -> str:
    named = [name for name in unused[:MOST_NAMED] if not re.search(r"[{}]|\\n", name)]
    more = f" and {len(unused) - len(named):,} more" if len(named) < len(unused) else ""
    used = [name for name in recipe.fields if name in names]
    fields = dict.fromkeys([*named, *used])
    template = "".join(f"{name.capitalize()}: {{{name}}}\\n" for name in fields) + "Answer:"
    return (
        f"the prompt is made of {', '.join(map(repr, used))}, without {', '.join(map(repr, named))}{more}. "
        "If one of those marks rows that should not be learned, remove the rows. "
        "To add them to the prompt, all but any that gives the answer away: "
        f"--template {shlex.quote(template)} --output-field {shlex.quote(recipe.target)}"
    )
