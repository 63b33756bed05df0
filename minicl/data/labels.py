"""Rename, merge and retire labels without training.

A branch goes on writing the words that it was trained on. A task's `renamed` maps each such
spelling to the label that it means now, or to None if that label was retired.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..metrics.scores import plain

Renames = Mapping[str, str | None]


@dataclass(frozen=True)
class Spellings:
    labels: Sequence[str]
    renamed: Renames

    def of(self, label: str) -> list[str]:
        """Return the texts with which the model gives this label. It is trained on the first."""
        return [text for text, meaning in self.renamed.items() if meaning == label] or [label]

    def find(self, answer: str) -> str | None:
        """Return the known spelling that an answer matches, as leniently as it is scored."""
        if answer in self.renamed or answer in self.labels:
            return answer
        return self._by_plain_text.get(plain(answer))

    def meaning(self, answer: str) -> str | None:
        """Return the model's answer under today's names, or None if it is a retired label."""
        return self.renamed.get(self.find(answer) or answer, answer)

    def in_data(self, answer: str) -> str:
        """Return today's name for a label in a file, which may still have an earlier name."""
        return answer if answer in self.labels else self.renamed.get(answer) or answer

    def after(self, changes: Renames) -> dict[str, str | None]:
        """Return `renamed` after these labels get new names, all at once, or are retired."""
        renamed: dict[str, str | None] = {}
        # A label that another is merged into keeps its own first spelling.
        for label in sorted(self.labels, key=lambda label: label in changes):
            renamed |= dict.fromkeys(self.of(label), changes.get(label, label))
        for text, meaning in (*self.renamed.items(), *changes.items()):
            renamed.setdefault(text, meaning)
        spelled_otherwise = {meaning for text, meaning in renamed.items() if text != meaning}
        return {text: x for text, x in renamed.items() if x in spelled_otherwise}

    @cached_property
    def _by_plain_text(self) -> dict[str, str]:
        return {plain(text): text for text in (*self.renamed, *self.labels)}
