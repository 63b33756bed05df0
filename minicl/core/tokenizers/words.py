"""The pre-tokenizer of a tokenizer.json, which splits a text into words before BPE."""

import re
from pathlib import Path
from typing import Any

from .base import unsupported
from .unicode import NEWER_NUMBERS, NUMBERS, WHITE_SPACE, category_class, character_class

BYTE_LEVEL_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

# The files' patterns are written for Oniguruma. UNIT splits a pattern into its syntactic units,
# and the other two match the units that mean the same in Python's `re`.
UNIT = re.compile(
    r"\\[pP]\{[^}]*\}|\\.|\(\?(?:i:|.)|\[\^?\]?|&&|\{[\d,]*\}[+?]?|[*+?]\+|.", re.DOTALL
)
SAME_INSIDE_CLASS = re.compile(r"\\[rntf]|\\[^0-9A-Za-z]|[^\[]|[*+?]\+")
SAME_OUTSIDE_CLASS = re.compile(
    r"\\[rntf]|\\[^0-9A-Za-z]|[^^$]|\(\?(?:i:|[:=!])|\[\^?|\{\d+(?:,\d*)?\}"
)


def steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """Flattens a part of a tokenizer.json, which may be absent, one step or a Sequence."""
    if part is None:
        return []
    if part["type"] != "Sequence":
        return [part]
    return [step for inner in part[key] for step in steps(inner, key)]


def translate(path: Path, pattern: str) -> re.Pattern[str]:
    """Compiles an Oniguruma pattern with `re`, or raises if its meaning might change."""
    translated = ""
    in_class = False
    groups: list[str] = []  # the openings of the groups that enclose this unit
    for unit in UNIT.findall(pattern):
        members = WHITE_SPACE if unit == r"\s" else None
        # The two engines fold the case of a class differently.
        if unit.startswith(r"\p{") and (unit in (r"\p{L}", r"\p{N}") or "(?i:" not in groups):
            members = category_class(unit[3:-1])
        if not in_class and unit.startswith("("):
            groups.append(unit)
        elif not in_class and unit == ")":
            groups = groups[:-1]

        if members:
            translated += members if in_class else f"[{members}]"
        elif in_class and SAME_INSIDE_CLASS.fullmatch(unit):
            translated += unit
            in_class = unit != "]"
        elif not in_class and unit == r"\S":
            translated += f"[^{WHITE_SPACE}]"
        elif not in_class and unit == "(":
            translated += "(?:"
        elif not in_class and SAME_OUTSIDE_CLASS.fullmatch(unit):
            translated += unit
            in_class = unit.startswith("[")
        else:
            raise unsupported(path, f"{unit} in the pattern of its Split pre_tokenizer")
    try:
        # With exactly one capturing group, `split` returns the matches too.
        return re.compile(f"({translated})")
    except re.error as error:
        raise unsupported(path, f"the Split pattern {pattern} ({error.msg})") from error


class WordSplitter:
    def __init__(self, path: Path, pre_tokenizer: dict[str, Any] | None) -> None:
        *earlier, last = steps(pre_tokenizer, "pretokenizers") or [{"type": "null"}]
        if last["type"] != "ByteLevel":
            raise unsupported(
                path, f"a pre_tokenizer that ends with {last['type']} instead of ByteLevel"
            )
        self.patterns = [self.pattern(path, step) for step in earlier]
        self.leading_space = last.get("add_prefix_space", True)
        self.last_pattern = None
        if last.get("use_regex", True):
            self.last_pattern = translate(path, BYTE_LEVEL_PATTERN)

    @staticmethod
    def pattern(path: Path, step: dict[str, Any]) -> re.Pattern[str]:
        if step["type"] == "Digits":
            digit = f"[{character_class(NUMBERS)}{character_class(NEWER_NUMBERS)}]"
            if step.get("individual_digits"):
                return re.compile(f"({digit})")
            return re.compile(f"({digit}+)")
        if step["type"] != "Split":
            raise unsupported(path, f"the pre_tokenizer {step['type']} before ByteLevel")
        if step["behavior"] != "Isolated" or step.get("invert"):
            option = "invert" if step.get("invert") else f"the behavior {step['behavior']}"
            raise unsupported(path, f"a Split pre_tokenizer with {option}")
        if "String" in step["pattern"]:
            return re.compile(f"({re.escape(step['pattern']['String'])})")
        return translate(path, step["pattern"]["Regex"])

    def split(self, text: str) -> list[str]:
        words = [text]
        for pattern in self.patterns:
            words = isolate(pattern, words)
        if self.leading_space:
            words = [word if word.startswith(" ") else f" {word}" for word in words]
        if self.last_pattern:
            words = isolate(self.last_pattern, words)
        return words


def isolate(pattern: re.Pattern[str], texts: list[str]) -> list[str]:
    """Splits each text into the pattern's matches and the stretches between them."""
    return [word for text in texts for word in pattern.split(text) if word]
