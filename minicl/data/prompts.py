"""From a record's fields to a prompt and its answers."""

import re
import unicodedata
from dataclasses import dataclass, replace
from typing import Any

from ..messages import MiniclError
from .conversations import Turns, as_plain_text, earlier_turns
from .records import REPEATED, Record, as_json
from .task import CUT_LEFT, Example

SURROGATE = re.compile("[\ud800-\udfff]")
TURNS = "\0turns"  # a field that no file can have: the turns before an answer, in a record made from a conversation


class Incomplete(MiniclError):
    """A record lacks its input or its answer."""


@dataclass(frozen=True)
class Recipe:
    """How one file's records become examples."""

    source: str
    target: str
    template: tuple[str, ...]  # literal text and field names, by turns
    parts: tuple[
        str, ...
    ] = ()  # fields that stand for the template's one field, with an empty line between
    is_chat: bool = False  # with the fields `system` and `history`, or from a conversation
    no_instruction: bool = False  # a record's instruction is used only where it has no input
    benchmark: bool = False  # texts stay as published, even empty ones
    cut_left: bool = False  # as TRACE does: its Py150 continues the end of the prompt

    @property
    def fields(self) -> tuple[str, ...]:
        """Those that the prompt is made of."""
        return (
            *(self.parts or self.template[1::2]),
            *(("system", "history") if self.is_chat else ()),
        )

    def as_format_string(self) -> str:
        """For Python's `str.format`. Of several `parts`, an empty one is left out, with its empty line."""
        literals = [text.replace("{", "{{").replace("}", "}}") for text in self.template[::2]]
        fields = ["}\n\n{".join(self.parts)] if self.parts else self.template[1::2]
        return literals[0] + "".join(
            f"{{{name}}}{text}" for name, text in zip(fields, literals[1:])
        )

    def text(self, value: Any, name: str) -> str:
        # macOS may write é as e and an accent, which would make two labels of one.
        return (
            as_text(value, name)
            if self.benchmark
            else unicodedata.normalize("NFC", as_text(value, name))
        )

    def prompt(self, record: Record) -> Example:
        """With no answer."""
        literals, fields = list(self.template[::2]), list(self.template[1::2])
        if self.parts:
            fields = [name for name in self.parts if record.find(name) not in (None, "")] or [
                self.source
            ]
            if self.source not in fields and "instruction" not in fields:
                fields = [self.source]  # a context alone is no input
            if self.no_instruction and "input" in fields:
                fields = [name for name in fields if name != "instruction"]
            literals[1:1] = ["\n\n"] * (len(fields) - 1)
        # One of several fields may be blank.
        values = [
            "" if fields[1:] and record.find(name) is None else self.text(record.find(name), name)
            for name in fields
        ]
        if not self.benchmark and not any(value.strip() for value in values):
            raise Incomplete(f"the field {fields[0]!r} is empty.")
        prompt, spans = literals[0], []
        for value, literal in zip(values, literals[1:]):
            spans.append((len(prompt), len(prompt) + len(value)))
            prompt += value + literal
        # The part worth cutting: an input after its instruction, or else the longest field.
        span = (
            spans[-1]
            if self.parts and fields[-1] == "input"
            else max(spans, key=lambda span: span[1] - span[0])
        )
        bare = CUT_LEFT if self.cut_left else None
        example = Example(prompt, ("",), bare if span == (0, len(prompt)) else span)
        return (
            self.as_chat(example, record, literals[0].removesuffix("\n\n"))
            if self.is_chat
            else example
        )

    def prompt_or_none(self, record: Record) -> Example | None:
        try:
            return self.prompt(record)
        except Incomplete:
            return None

    def as_chat(self, example: Example, record: Record, instruction: str) -> Example:
        turns: Turns = record.get(TURNS) or (
            *earlier_turns(record.get("history")),
            ("user", example.prompt),
        )
        system = [instruction] if instruction and TURNS in record else []
        system += [as_text(record["system"], "system")] if record.get("system") else []
        if turns[0][0] == "system":
            system, turns = [*system, turns[0][1]], turns[1:]
        turns = (("system", "\n\n".join(system)), *turns) if system else turns
        turns = tuple((role, self.text(content, role)) for role, content in turns)
        prompt = as_plain_text(turns)
        start = (
            prompt.rfind(turns[-1][1])
            if len(turns) <= 2
            else prompt.index("\n\n") * (turns[0][0] == "system")
        )
        end = (
            len(prompt) if len(turns) <= 2 else prompt.rfind("\n\n", 0, prompt.rfind(turns[-1][1]))
        )
        return Example(
            prompt, ("",), (start, end) if 0 < end - start < len(prompt) else None, turns
        )

    def example(self, record: Record) -> Example:
        prompt, answer = self.prompt(record), record.find(self.target)
        if (
            isinstance(answer, Record) and {"text", "answer_start"} <= answer.keys()
        ):  # SQuAD, with its spans
            answer = answer["text"]
        references = answer if isinstance(answer, list) else [answer]
        references = [
            each.get("text") if isinstance(each, Record) and "answer_start" in each else each
            for each in references
        ]
        if any(isinstance(each, Record) for each in references):
            references = [as_json(answer)]
        return replace(
            prompt, answers=tuple(self.text(each, self.target) for each in references or [None])
        )


def as_text(value: Any, name: str) -> str:
    """A list has an item on each line, and an object is JSON."""
    if isinstance(value, bool):
        return str(value).lower()
    if value is None:
        raise Incomplete(f"the field {name!r} is missing or empty.")
    if value is REPEATED:
        raise MiniclError(f"two fields are called {name!r}. Rename one.")
    if isinstance(value, list):
        value = "\n".join(
            as_json(item) if isinstance(item, list) else as_text("" if item is None else item, name)
            for item in value
        )
    elif isinstance(value, Record):
        value = as_json(value)
    if not value.isascii() and SURROGATE.search(value):
        raise MiniclError(
            f"the field {name!r} has half of a character (an escape from \\ud800 to \\udfff). Remove it."
        )
    return str(value)
