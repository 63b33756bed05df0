"""Decide which task's definition tokenizes a prompt, and which branch answers it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from ..core.messages import MiniclError, warn
from ..core.network import Network
from ..data.definition import TaskDefinition
from ..data.example import Example
from ..data.files.paths import match_name
from ..data.task import Task
from ..data.tokenizing import ExampleTokenizer
from ..settings import TOKENIZATION, Tokenization
from ..store.manifest import Manifest, TaskRecord

T = TypeVar("T")
Work = Callable[[list[Example], ExampleTokenizer, int | None], Sequence[T]]


@dataclass(frozen=True)
class Dispatcher:
    network: Network
    manifest: Manifest
    overrides: Mapping[str, Any]  # tokenization settings that were given when loading the run

    def definition(self, record: TaskRecord) -> TaskDefinition:
        if not self.overrides:
            return record.definition
        tokenization = replace(record.definition.tokenization, **self.overrides)
        return replace(record.definition, tokenization=tokenization)

    def definitions(self) -> dict[str, TaskDefinition]:
        return {record.name: self.definition(record) for record in self.manifest.tasks}

    def shared_definition(self) -> TaskDefinition:
        """Define prompts of no particular task: the longest lengths, and what all tasks share."""
        tokenizations = [each.tokenization for each in self.definitions().values()]
        shared = {}
        for name in TOKENIZATION:
            values = {getattr(each, name) for each in tokenizations}
            if values and (len(values) == 1 or name.endswith("_length")):
                shared[name] = max(values)
        return Task("base").define(replace(self.network.settings.tokenization, **shared))

    def tokenizer(self, task: str | None) -> ExampleTokenizer:
        records = self.manifest.tasks
        index = match_name(task, [x.name for x in records]) if isinstance(task, str) else None
        definition = self.shared_definition() if index is None else self.definition(records[index])
        return definition.tokenizer(self.network.vocabulary)

    def branch(self, task: str | None) -> int | None:
        if task is None:
            return None
        if self.network.adapters.method.learns_jointly and self.manifest.task(task):
            return None
        return find_name(task, self.manifest.branches)

    def run(self, work: Work[T], examples: list[Example], task: str | None) -> list[T]:
        """Call `work(examples, tokenizer, branch)` for each group of examples that go together."""
        if task is not None or len(self._tasks_by_tokenization()) < 2:
            return list(work(examples, self.tokenizer(task), self.branch(task)))
        if not self.network.adapters.method.uses_one_branch:
            self._warn_if_ambiguous(examples)
            return list(work(examples, self.tokenizer(None), None))
        results: list[Any] = [None] * len(examples)
        for name, places in group_places(self.route(examples)).items():
            group = [examples[place] for place in places]
            for place, result in zip(places, work(group, self.tokenizer(name), self.branch(name))):
                results[place] = result
        return results

    @torch.no_grad()
    def route(self, examples: list[Example]) -> list[str | None]:
        """Return the task whose branch should answer each example, or None for the base model.

        A router knows each task's prompts as that task tokenizes them. So where tasks differ in
        this, it sees each version, and a task's own version counts first.
        """
        network, names = self.network, self.manifest.branches
        candidates: list[list[tuple[bool, float, str]]] = [[] for _ in examples]
        versions = self._tasks_by_tokenization()
        for tasks in versions.values():
            prompts = self._prompts(examples, tasks[0])
            gates = network.gates(prompts, None) if examples else None
            if gates is None:
                continue
            distances = None
            if len(versions) > 1:
                distances = network.adapters.method.task_distances(network.features(prompts))
            chosen = gates.argmax(1, keepdim=True)
            own = torch.zeros_like(chosen) if distances is None else distances.gather(1, chosen)
            rows = zip(prompts, gates.any(1).tolist(), chosen[:, 0].tolist(), own[:, 0].tolist())
            for found, (prompt, is_routed, index, distance) in zip(candidates, rows):
                # Features are means over tokens, so a chat template's many fixed tokens shrink
                # every distance. Distances between sums of tokens can be compared.
                if is_routed:
                    name = names[index]
                    found.append((name not in tasks, distance * len(prompt) ** 2, name))
        return [min(found)[2] if found else None for found in candidates]

    def _tasks_by_tokenization(self) -> dict[Tokenization, list[str]]:
        groups = defaultdict(list)
        for name, definition in self.definitions().items():
            groups[definition.tokenization].append(name)
        return groups

    def _prompts(self, examples: list[Example], task: str | None) -> list[Sequence[int]]:
        return [pair.prompt for pair in self.tokenizer(task).encode(examples, None, answers=False)]

    def _warn_if_ambiguous(self, examples: list[Example]) -> None:
        shared = self._prompts(examples, None)
        for tasks in self._tasks_by_tokenization().values():
            if self._prompts(examples, tasks[0]) != shared:
                warn(
                    f"Task {tasks[0]!r} was trained with another chat mode or prompt length than "
                    "these prompts get. If they belong to it, name the task (--task)."
                )


def group_places(names: Sequence[T]) -> dict[T, list[int]]:
    groups = defaultdict(list)
    for place, name in enumerate(names):
        groups[name].append(place)
    return groups


def find_stage(after: str | int, names: list[str]) -> int:
    """Return a stage's number, from 1. A name means its task's last stage, even if it is digits."""
    is_digits = isinstance(after, str) and after.isdecimal() and match_name(after, names) is None
    if type(after) is not int and not is_digits:
        return find_name(str(after), names) + 1
    if not 1 <= int(after) <= len(names):
        raise MiniclError(f"There is no stage {after}. The run has {len(names)}, counted from 1.")
    return int(after)


def find_name(
    name: str, names: list[str], match: Callable[[str, list[str]], int | None] = match_name
) -> int:
    index = match(name, names) if isinstance(name, str) else None
    if index is None:
        known = ", ".join(names) or "none yet"
        raise MiniclError(f"{name!r} does not name one learned task. The tasks are: {known}.")
    return index
