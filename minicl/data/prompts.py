"""From a record's fields to a prompt and its answers."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ..messages import MiniclError
from .options import DataOptions
from .records import REPEATED, Record, field_name
from .task import Example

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
# `{{name}}` is literal, and so are braces around anything that is not a plain name, such as JSON.
PLACEHOLDER = re.compile(r"""(?<!\{)\{( *\w[^{}"':,\n]*)\}""")
SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Recipe:
    """How one file's records become examples."""

    source: str
    target: str
    template: tuple[str, ...]  # literal text and field names, by turns
    own_instruction: bool = False  # records have an instruction, then perhaps an input
    benchmark: bool = False  # texts stay as published, even empty ones
    no_instruction: bool = False  # a record's instruction is used only where it has no input

    def text(self, value: Any, name: str) -> str:
        # macOS may write é as e and an accent, which would make two labels of one.
        return as_text(value, name) if self.benchmark else unicodedata.normalize("NFC", as_text(value, name))

    def example(self, record: Record) -> Example:
        literals, fields = list(self.template[::2]), self.template[1::2]
        if self.own_instruction and record.get("input") in (None, ""):
            fields = ("instruction",)
        elif self.own_instruction and not self.no_instruction and record.get("instruction") not in (None, ""):
            literals[0] += self.text(record["instruction"], "instruction") + "\n\n"
        # One of several fields may be blank, but not missing.
        values = ["" if len(fields) > 1 and record.get(f, 0) is None else self.text(record.get(f), f) for f in fields]
        if not self.benchmark and not any(value.strip() for value in values):
            raise MiniclError(f"the field {fields[0]!r} is empty. Fill it in, or remove the example.")
        prompt, spans = literals[0], []
        for value, literal in zip(values, literals[1:]):
            spans.append((len(prompt), len(prompt) + len(value)))
            prompt += value + literal
        span = max(spans, key=lambda span: span[1] - span[0])  # the longest field is the one worth cutting
        answer = record.get(self.target)
        references = answer or [None] if isinstance(answer, list) else [answer]
        answers = tuple(self.text(reference, self.target) for reference in references)
        return Example(prompt, answers, None if span == (0, len(prompt)) else span)


def as_text(value: Any, name: str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if value is None:
        raise MiniclError(f"the field {name!r} is missing or empty. Fill it in, or remove the example.")
    if value is REPEATED:
        raise MiniclError(f"two fields are called {name!r}. Rename one.")
    if not isinstance(value, str):
        raise MiniclError(f"the field {name!r} holds a list or an object where text should be.")
    if not value.isascii() and SURROGATE.search(value):
        raise MiniclError(f"the field {name!r} has half of a character (an escape from \\ud800 to \\udfff). Remove it.")
    return value


def parse_template(template: str) -> list[str]:
    parts = PLACEHOLDER.split(template.replace("\\n", "\n"))  # a shell passes \n as two characters
    if len(parts) == 1:
        raise MiniclError(f"--template {template!r} names no field. Write a field as {{name}}.")
    parts[::2] = [re.sub(r"\{(\{[^{}]*\})\}", r"\1", literal) for literal in parts[::2]]
    parts[1::2] = [field_name(name) for name in parts[1::2]]
    return parts


def candidate_pairs(names: Collection[str], options: DataOptions) -> list[tuple[str, str]]:
    """Which fields could be the input and the output. More than one pair is ambiguous."""
    in_template = parse_template(options.template)[1::2] if options.template else []
    sources = [field_name(options.input_field)] if options.input_field else list(USUAL_INPUTS)
    targets = [field_name(options.output_field)] if options.output_field else list(USUAL_OUTPUTS)
    if in_template and not options.input_field and ("input" in names or "input" not in in_template):
        sources = in_template[:1]
    if "input" in sources and "input" in names and "instruction" in sources:
        sources.remove("instruction")  # it goes before the input
    pairs = [(a, b) for a in sources for b in targets if a in names and b in names and a != b and b not in in_template]
    return [pair for pair in pairs if pair in USUAL_PAIRS] or pairs


def choose_recipe(names: Collection[str], options: DataOptions) -> Recipe:
    pairs = candidate_pairs(names, options)
    found = f"The fields are {', '.join(map(repr, names)):.300}."
    template = parse_template(options.template or "{input}")
    for name in (options.input_field, options.output_field, *(name for name in template[1::2] if name != "input")):
        if name and field_name(name) not in names:
            raise MiniclError(f"there is no field {name!r}. {found}")
    targets = (field_name(options.output_field),) if options.output_field else USUAL_OUTPUTS
    if options.template and not pairs and (given_away := [name for name in template[1::2] if name in targets]):
        raise MiniclError(f"--template puts the answer, {given_away[0]!r}, in the prompt. End the template before it.")
    if len(pairs) != 1:
        cause = f"could be {' or '.join(map('/'.join, pairs))}" if pairs else "are not known by their names"
        mend = "Name two different fields with --input-field and --output-field; a table needs a header row."
        raise MiniclError(f"the input and the output {cause}. {found} {mend}")
    source, target = pairs[0]
    if "input" not in names or options.input_field:
        template[1::2] = [source if name == "input" else name for name in template[1::2]]
    if options.instruction:
        template[0] = f"{options.instruction}\n\n{template[0]}"
    own_instruction = source == "input" and "instruction" in names and not (options.input_field or options.template)
    return Recipe(source, target, tuple(template), own_instruction, no_instruction=options.no_instruction)


def flatten_chat(record: Record) -> Record:
    """One turn of `messages` as instruction, input and output."""
    messages = record.get("messages")
    if not isinstance(messages, list) or not all(isinstance(message, Record) for message in messages):
        raise MiniclError("'messages' should be a list of objects, each with a role and a content.")
    roles = [field_name(as_text(message.get("role"), "role")) for message in messages]
    if roles not in (["user", "assistant"], ["system", "user", "assistant"]):
        cause = f"the roles are {', '.join(roles) or 'missing':.100}"
        raise MiniclError(f"{cause}. One turn is read: perhaps system, then user, then assistant.")
    texts = [as_text(message.get("content"), "content") for message in reversed(messages)]
    return Record(zip(("output", "input", "instruction"), texts), record.line)
