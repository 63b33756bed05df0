"""Find the stored rows that hold given inputs."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..core.messages import MiniclError, warn
from ..data.chat.conversations import last_question
from ..data.example import Example, normalized
from ..data.files.fields import USUAL_INPUTS
from ..data.files.unlabelled import read_unlabelled
from ..data.options import DataOptions
from ..data.prompts import Recipe
from ..store.manifest import Manifest

SHORTEST_PART = 20  # characters. A shorter input must be a row's entire input or message.


@dataclass
class Wanted:
    """One input to remove."""

    text: str = ""
    prompts: list[Example] = field(default_factory=list)  # as the tasks that can read its row would
    may_be_part: bool = True  # false if its row has all of a task's several fields

    @classmethod
    def of(cls, example: Example) -> "Wanted":
        turns = example.messages
        return cls(turns[last_question(turns)][1] if turns else example.prompt, [example])


def read_wanted(manifest: Manifest, path: Path, given: Mapping[str, Any]) -> list[Wanted]:
    """Read one of a file's columns as plain texts, and its rows as each task would."""
    options, problems = DataOptions.of({"skip_incomplete": True, **given}), []

    def read(recipe: Recipe) -> list[Example | None]:
        try:
            return read_unlabelled(path, recipe, options)[1]
        except MiniclError as error:
            problems.append(error)
            return []

    recipes = list(dict.fromkeys(record.definition.recipe for record in manifest.all_versions))
    names = [recipe.input_field for recipe in recipes]
    names += [*(name for recipe in recipes for name in recipe.row_fields), *USUAL_INPUTS]
    plain = (Recipe(name, "output", ("", name, "")) for name in dict.fromkeys(names))
    texts = next(filter(any, map(read, plain)), None)
    if texts is None and path.suffix.lower() == ".txt" and not options.no_header:
        return read_wanted(manifest, path, {**given, "no_header": True})  # an input on each line
    if texts is None:
        raise problems[0] if problems else MiniclError(f"{path} has no inputs.")
    rows = [Wanted.of(example) if example else Wanted() for example in texts]
    for recipe in recipes:
        for row, prompt in zip(rows, read(recipe)):
            if prompt:
                row.prompts.append(prompt)
                row.may_be_part &= len(set(recipe.row_fields) - set(recipe.optional)) < 2
    if empty := sum(not row.prompts for row in rows):
        warn(f"{path}: {empty:,} of {len(rows):,} rows have no input, and are skipped.")
    return [row for row in rows if row.prompts]


class Matcher:
    """Recognises rows, and records in `found` the indices of the inputs that it has met."""

    def __init__(self, wanted: Sequence[Wanted], recipes: Collection[Recipe]) -> None:
        self.found: set[int] = set()
        self.prompts: list[Example] = []
        self.digests: dict[str, set[int]] = defaultdict(set)
        self.texts: dict[str, set[int]] = defaultdict(set)
        self.parts: dict[str, set[str]] = defaultdict(set)  # by their first characters
        simple = [x for x in recipes if len(set(x.row_fields) - set(x.optional)) < 2]
        simple = [replace(recipe, choices=None) for recipe in simple]
        fixed = [text for x in recipes for text in (*x.wording, x.instruction, x.system) if text]
        fixed_text = normalized("\0".join(fixed))  # which every row of a task has
        for index, each in enumerate(wanted):
            text = normalized(each.text)
            in_templates = [recipe.prompt_from_text(each.text) for recipe in simple if text]
            for prompt in (*each.prompts, *in_templates):
                self.prompts.append(prompt)
                self.digests[prompt.digest].add(index)
            if text and each.may_be_part:
                self.texts[text].add(index)
                if len(text) >= SHORTEST_PART and text not in fixed_text:
                    self.parts[text[:SHORTEST_PART]].add(text)

    def has_digest(self, digest: str) -> bool:
        self.found |= self.digests.get(digest, set())
        return digest in self.digests

    def matches(self, example: Example) -> bool:
        prompt = normalized(example.prompt)
        start, end = example.input_span or (0, 0)
        own = [
            example.prompt[start:end],
            *(x for role, x in example.messages or () if role == "user"),
        ]
        texts = {normalized(text) for text in own}
        for place in range(len(prompt) - SHORTEST_PART + 1) if self.parts else ():
            candidates = self.parts.get(prompt[place : place + SHORTEST_PART], ())
            texts.update(text for text in candidates if prompt.startswith(text, place))
        # From now on, the hash of this row is recognised too.
        for text in texts & self.texts.keys():
            self.digests[example.digest] |= self.texts[text]
        return self.has_digest(example.digest)
