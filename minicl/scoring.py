"""Score a task, and fill in the scores that a run still lacks."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch

from .checkpoint.history import History
from .checkpoint.manifest import Manifest, TaskRecord
from .data.definition import TaskDefinition
from .data.example import Example
from .engine.network import Network
from .evaluation.matrix import is_no_better
from .generation.choices import choice_scores
from .generation.generate import GREEDY, generate
from .messages import warn
from .methods import Method
from .models.loading import ModelFiles
from .settings import Decoding


class Scored(NamedTuple):
    score: float
    answers: list[str]
    gates: list[float] | None  # the mean for each branch


@torch.no_grad()
def score_task(
    network: Network,
    definition: TaskDefinition,
    examples: Sequence[Example],
    branch: int | None,
    decoding: Decoding = GREEDY,
    where: str | None = None,
) -> Scored:
    """Answer and score examples. `where` names them in warnings, and None suppresses those."""
    tokenizer = definition.tokenizer(network.vocabulary)
    pairs = tokenizer.encode(examples, where, answers=False)
    prompts = [pair.prompt for pair in pairs]
    # A method that must be told the task has no branch for one that it has not learned.
    has_no_branch = network.adapters.method.needs_task_id and branch is None
    with network.adapters.switched_off() if has_no_branch else nullcontext():
        if definition.ranks_labels and definition.labels:
            choices = [tokenizer.answer_ids(examples[0], label) for label in definition.labels]
            best = choice_scores(network, prompts, choices, branch).argmax(1)
            answers = [definition.labels[place] for place in best.tolist()]
        else:
            answers = generate(network, pairs, branch, decoding, tokenizer)
        gates = network.gates(prompts, branch)
    mean_gates = None if gates is None else gates.mean(0).tolist()
    return Scored(definition.mean_score(examples, answers), answers, mean_gates)


def branch_for_scoring(network: Network, manifest: Manifest, name: str) -> int | None:
    """Only a method that needs the task's id is told it. A router has to find the branch."""
    if network.adapters.method.needs_task_id and name in manifest.branches:
        return manifest.branches.index(name)
    return None


def score_missing(network: Network, history: History, is_last: bool) -> None:
    """Score the untrained model and the present one. `is_last` if no stage is about to follow."""
    if not history.manifest.run:
        return
    if history.scores_untrained:
        score_untrained(network, history)
    manifest = history.manifest
    if not manifest.stages:
        return
    stage, learned = manifest.stages[-1], {record.name for record in manifest.tasks}
    scores, answers = {}, {}
    for record in tasks_to_score(manifest, is_last):
        if record.name in stage.scores or not (test := history.task(record).test):
            continue
        branch = branch_for_scoring(network, manifest, record.name)
        scored = score_task(network, record.definition, test, branch)
        scores[record.name] = scored.score
        if record.name in learned:
            answers[record.name] = [scored.answers, scored.gates]
        if record.name in stage.tasks:
            warn_if_no_better(record, scored.score)
    history.add_scores(scores, answers)


def tasks_to_score(manifest: Manifest, is_last: bool) -> list[TaskRecord]:
    assert manifest.run
    records = list(manifest.tasks)
    if manifest.run.score == "ends" and not is_last:
        records = [record for record in records if record.name in manifest.stages[-1].tasks]
    records += manifest.watched
    if manifest.run.score == "full":
        records += manifest.planned
    return records


def score_untrained(network: Network, history: History) -> None:
    unscored = [record for record in history.manifest.records if record.untrained is None]
    if unscored and history.manifest.stages and network.changes_base:
        files = ModelFiles(network.files.folder)
        network = Network(files, Method(), network.settings, network.dist)
    for record in unscored:
        if test := history.task(record).test:
            with network.adapters.switched_off():
                scored = score_task(network, record.definition, test, None)
            history.set_untrained_score(record, scored.score)


def warn_if_no_better(record: TaskRecord, score: float) -> None:
    if record.baseline and is_no_better(score, record.baseline["score"]):
        warn(
            f"Task {record.name!r} scores {score:.1f}, no better than always answering "
            f"{record.baseline['answer']!r:.60} ({record.baseline['score']:.1f}). "
            "Check it with --dry-run, or train longer."
        )
