"""Answer prompts as the run does: with a task's head or branch, and under today's label names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.generation.choices import best_choices, label_scores
from ..core.generation.generate import GREEDY, generate
from ..core.messages import MiniclError, warn
from ..core.network import Network
from ..data.example import Example
from ..data.files.paths import match_name
from ..data.tokenizing import ExampleTokenizer
from ..head.classifier import Head
from ..preparing import as_spelled
from ..settings import Decoding
from ..store.history import History
from ..store.manifest import TaskRecord
from .documents import document_answers
from .routing import group_places


class LabelScores(NamedTuple):
    logits: Tensor  # [examples, labels]
    in_scope: Tensor  # [examples]: the chance that any label applies, which only a head estimates


@dataclass(frozen=True)
class Answerer:
    """`branch` is None if the method should choose. `task` is the name of the task, if known."""

    network: Network
    history: History
    tokenizer: ExampleTokenizer
    branch: int | None
    task: str | None

    @torch.no_grad()
    def by_owner(self, examples: Sequence[Example]) -> list[tuple[TaskRecord | None, list[int]]]:
        """Group the examples' indices by the task whose head or renamed labels apply to them."""
        manifest, adapters = self.history.manifest, self.network.adapters
        special = {x.name: x for x in manifest.tasks if x.head or x.definition.renamed}
        names = [record.name for record in manifest.tasks]
        owners: list[str | None] = [None] * len(examples)
        if not (special and examples and adapters.lora.is_on):
            pass
        elif adapters.method.uses_one_branch:
            gates = self.network.gates(self.prompts(examples), self.branch)
            assert gates is not None
            chosen = zip(gates.any(1).tolist(), gates.argmax(1).tolist())
            owners = [names[index] if is_routed else None for is_routed, index in chosen]
        elif self.task is not None or len(names) == 1:
            index = 0 if self.task is None else match_name(self.task, names)
            owners = [None if index is None else names[index]] * len(examples)
        else:
            warn(
                f"Task {next(iter(special))!r} has renamed or retired labels, which the model "
                "still gives as before unless you name the task (--task)."
            )
        groups = group_places([name if name in special else None for name in owners])
        return [(special.get(name or ""), places) for name, places in groups.items()]

    def answers(
        self,
        examples: Sequence[Example],
        decoding: Decoding = GREEDY,
        where: str | None = None,
        labels: Sequence[str] | None = None,
    ) -> list[str]:
        """Generate answers, or choose among `labels`. `where` names the examples in warnings."""
        if examples and examples[0].is_document:
            return document_answers(self.network, self.tokenizer, examples, self.branch)
        pairs = self.tokenizer.encode(examples, where, answers=False)
        found = [""] * len(examples)
        for owner, places in self.by_owner(examples):
            group = [examples[place] for place in places]
            if owner and owner.head:
                texts = self.likeliest(group, owner, owner.definition.labels or ())
            elif any(example.choices for example in group):
                texts = [text for text, _ in self.choose(group)]
            elif labels:
                texts = self.likeliest(group, owner, labels)
            else:
                own_pairs = [pairs[place] for place in places]
                texts = generate(self.network, own_pairs, self.branch, decoding, self.tokenizer)
                texts = self.under_present_names(group, owner, texts)
            for place, text in zip(places, texts):
                found[place] = text
        return found

    def choose(self, examples: Sequence[Example]) -> list[tuple[str, float]]:
        for owner, _ in self.by_owner(examples):
            if owner and owner.head:
                raise MiniclError(
                    f"Task {owner.name!r} is answered by its head (--head), which cannot rank a "
                    "row's own choices. Leave out --choices-field."
                )
        return best_choices(self.network, self.tokenizer, examples, self.branch)

    def under_present_names(
        self, examples: Sequence[Example], owner: TaskRecord | None, texts: list[str]
    ) -> list[str]:
        """Translate generated answers. A retired label gives way to the likeliest other one."""
        if owner is None:
            return texts
        meanings = list(map(owner.definition.spellings.meaning, texts))
        retired = [example for example, meaning in zip(examples, meanings) if meaning is None]
        others = iter(self.likeliest(retired, owner, owner.definition.labels or ()))
        return [next(others) if meaning is None else meaning for meaning in meanings]

    def as_the_model_writes(self, examples: Sequence[Example]) -> list[Example]:
        """Give answers that are renamed labels the spelling that the model was trained on."""
        found = list(examples)
        for owner, places in self.by_owner(examples):
            if owner and owner.head:
                raise MiniclError(
                    f"Task {owner.name!r} is answered by its head (--head), which writes no "
                    "tokens and so has no loss for them. Use classify."
                )
            if owner:
                spelled = as_spelled(owner.definition, [examples[place] for place in places])
                for place, example in zip(places, spelled):
                    found[place] = example
        return found

    def likeliest(
        self, examples: Sequence[Example], owner: TaskRecord | None, labels: Sequence[str]
    ) -> list[str]:
        best = self.owned_scores(examples, owner, labels, None).logits.argmax(1)
        return [labels[index] for index in best.tolist()]

    def label_scores(
        self, examples: Sequence[Example], labels: Sequence[str], where: str | None = None
    ) -> LabelScores:
        logits, in_scope = torch.zeros(len(examples), len(labels)), torch.ones(len(examples))
        for owner, places in self.by_owner(examples):
            group = [examples[place] for place in places]
            logits[places], in_scope[places] = self.owned_scores(group, owner, labels, where)
        return LabelScores(logits, in_scope)

    def owned_scores(
        self,
        examples: Sequence[Example],
        owner: TaskRecord | None,
        labels: Sequence[str],
        where: str | None,
    ) -> LabelScores:
        if owner and owner.head:
            return self.head_scores(examples, owner, labels, where)
        spellings = [[label] for label in labels]
        if owner:  # labels that were merged have several
            spellings = list(map(owner.definition.spellings.of, labels))
        texts = [text for each in spellings for text in each]
        scores = label_scores(self.network, self.tokenizer, examples, texts, self.branch, where)
        parts = scores.split(list(map(len, spellings)), 1)
        logits = torch.stack([part.logsumexp(1) for part in parts], 1)
        return LabelScores(logits, torch.ones(len(examples)))

    def head_scores(
        self,
        examples: Sequence[Example],
        owner: TaskRecord,
        labels: Sequence[str],
        where: str | None,
    ) -> LabelScores:
        head = load_head(self.history, owner)
        columns = {label: index for index, label in enumerate(head.labels)}
        unknown = {*labels} - {*(owner.definition.labels or ())}
        if unknown or columns.keys().isdisjoint(labels):
            raise MiniclError(
                f"Task {owner.name!r} is answered by its head (--head), which has not learned "
                f"the label {min(unknown or labels)!r:.60}."
            )
        logits, in_scope = head.scores(self.network, self.prompts(examples, where))
        # The last column is for labels that --labels listed and no row had.
        logits = torch.cat([logits, torch.full((len(logits), 1), -torch.inf)], 1)
        return LabelScores(logits[:, [columns.get(label, -1) for label in labels]], in_scope)

    def prompts(self, examples: Sequence[Example], where: str | None = None) -> list[Sequence[int]]:
        return [pair.prompt for pair in self.tokenizer.encode(examples, where, answers=False)]


def load_head(history: History, record: TaskRecord) -> Head:
    assert record.head
    return Head.from_state(history.store.get_tensors(record.head.classifier))
