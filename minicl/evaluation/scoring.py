"""Score a task, and fill in the scores that a run still lacks."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import reduce
from statistics import fmean
from typing import Any, NamedTuple

import torch

from ..core.generation.generate import GREEDY
from ..core.messages import join_first, log, warn
from ..core.network import Network
from ..core.utils.seeds import sample
from ..data.definition import TaskDefinition
from ..data.example import Example
from ..inference.answering import Answerer, load_head
from ..inference.documents import loss_per_token
from ..metrics.calibration import FEWEST_ROWS, fit_temperature
from ..settings import Decoding
from ..store.history import BY_TASK, History, without
from ..store.manifest import Manifest, TaskRecord
from ..store.records import by_delivery, is_scored_alike
from ..store.weights import reload_weights
from .drift import base_network, measure_drift
from .labels import count_confusions, recalls_of
from .matrix import is_no_better
from .standing import last_changes

MOST_CALIBRATION_ROWS = 200
MOST_FALLS_NAMED = 20


class Scored(NamedTuple):
    scores: list[float]  # of each example
    answers: list[str]
    gates: list[float] | None  # the mean for each branch

    @property
    def score(self) -> float:
        return fmean(self.scores)


@torch.no_grad()
def score_task(
    network: Network,
    history: History,
    name: str,
    definition: TaskDefinition,
    examples: Sequence[Example],
    decoding: Decoding = GREEDY,
    where: str | None = None,
) -> Scored:
    """Answer and score examples. `where` names them in warnings, and None suppresses those."""
    adapters = network.adapters
    # Only a method that needs the task's id is told it. A router has to find the branch.
    is_told = adapters.method.needs_task_id and adapters.lora.is_on
    branch = history.manifest.branch_of(name) if is_told else None
    answerer = Answerer(network, history, definition.tokenizer(network.vocabulary), branch, name)
    labels = definition.labels if definition.ranks_labels else None
    # Such a method has no branch for a task that it has not learned.
    with adapters.switched_off() if is_told and branch is None else nullcontext():
        answers = answerer.answers(examples, decoding, where, labels)
        gates = network.gates(answerer.prompts(examples), branch)
    if definition.recipe.documents and answers:
        model = "" if adapters.lora.is_on else ", untrained"
        log.info(f"Held-out loss of {name}{model}: {loss_per_token(answers):.3f} per token")
    mean_gates = None if gates is None else gates.mean(0).tolist()
    return Scored(list(map(definition.score, examples, answers)), answers, mean_gates)


def score_missing(network: Network, history: History, is_last: bool) -> None:
    """Score what a run of train.py asks for. `is_last` if no stage is about to follow."""
    manifest = history.manifest
    if not manifest.run:
        return
    if history.scores_untrained:
        score_untrained(network, history, manifest.records)
    if manifest.stages:
        score_stage(network, history, tasks_to_score(manifest, is_last))
        if manifest.general and manifest.stages[-1].drift is None:
            history.set_drift(measure_drift(network, history))


def score_all(network: Network, history: History) -> None:
    """Score every learned and watched task, whatever `--score` says."""
    manifest = history.manifest
    if manifest.stages:
        score_stage(network, history, (*manifest.tasks, *manifest.watched))
    else:
        score_untrained(network, history, manifest.watched)


def rescore_earlier(network: Network, history: History, names: set[str]) -> None:
    """Score these tasks again with each earlier stage's model, after they have lost test rows."""
    stages, has_reloaded = list(history.manifest.stages), False
    for index, stage in enumerate(stages):
        due = names & stage.scores.keys()
        stages[index] = reduce(without, names, stage)
        if due and stage.weights and index < len(stages) - 1:
            past = History(replace(history.manifest, stages=tuple(stages)), history.store)
            past.go_back_to(index + 1, keep_progress=False)
            reload_weights(network, past)
            add_scores(network, past, [x for x in past.manifest.records if x.name in due])
            stages[index], has_reloaded = past.manifest.stages[-1], True
    history.set_stages(stages)
    if has_reloaded:
        reload_weights(network, history)


def tasks_to_score(manifest: Manifest, is_last: bool) -> list[TaskRecord]:
    assert manifest.run
    records = list(manifest.tasks)
    if manifest.run.score == "ends" and not is_last:
        records = [record for record in records if record.name in manifest.stages[-1].tasks]
    records += manifest.watched
    if manifest.run.score == "full":
        records += manifest.planned
    return records


def score_stage(network: Network, history: History, records: Sequence[TaskRecord]) -> None:
    """Add these tasks' scores to the last stage, and warn about those that are bad."""
    known = history.manifest.stages[-1].scores
    add_scores(network, history, records)
    stage = history.manifest.stages[-1]
    new = stage.scores.keys() - known.keys()
    for record in records:
        if record.name in new and record.name in stage.tasks:
            warn_if_no_better(record, stage.scores[record.name])
    if new:
        warn_about_falls(history.manifest, new)


def add_scores(network: Network, history: History, records: Sequence[TaskRecord]) -> None:
    manifest, store = history.manifest, history.store
    stage, learned = manifest.stages[-1], {record.name for record in manifest.tasks}
    answered, recalls = store.get_json(manifest.answers, {}), manifest.latest("recalls")
    found: dict[str, dict[str, Any]] = {field: {} for field in BY_TASK}
    answers = {}
    for record in records:
        name, definition = record.name, record.definition
        is_done = name in stage.scores and (name in answered or name not in learned)
        if is_done or not (test := store.get_examples(record.test)):
            continue
        scored = score_task(network, history, name, definition, test)
        found["scores"][name] = scored.score
        if definition.recipe.documents:
            found["losses"][name] = loss_per_token(scored.answers)
        if name not in learned:
            continue
        answers[name] = [scored.answers, scored.gates]
        if len(record.deliveries) > 1:
            parts = by_delivery(record, scored.scores)
            found["delivery_scores"][name] = [fmean(part) if part else None for _, part in parts]
        if definition.labels:
            own = recalls_of(count_confusions(definition, test, scored.answers))
            found["recalls"] |= {name: own} if own != recalls.get(name) else {}
            if name in stage.tasks or not network.adapters.method.uses_one_branch:
                found["calibrations"][name] = calibration_of(network, history, record)
    history.add_scores(found, answers)
    if found["scores"]:
        history.add_fast_paths(network.tuning.fast.used)


def calibration_of(
    network: Network, history: History, record: TaskRecord
) -> dict[str, float] | None:
    """Fit a label task's temperature, if enough rows were held out of its training data."""
    if record.head:  # which has calibrated itself
        rows = load_head(history, record).calibration.rows
        return {"temperature": 1.0, "rows": rows} if rows else None
    store, labels, examples = history.store, record.definition.labels or (), []
    for delivery, test in by_delivery(record, store.get_examples(record.test)):
        examples += [*store.get_examples(delivery.dev), *(test if delivery.is_held_out else ())]
    examples = [example for example in examples if example.answers[0] in labels]
    if len(examples) < FEWEST_ROWS or len(labels) < 2:
        return None
    examples = [examples[i] for i in sample(len(examples), MOST_CALIBRATION_ROWS, "calibration")]
    method = network.adapters.method
    has_branch = method.uses_one_branch or method.needs_task_id
    branch = history.manifest.branch_of(record.name) if has_branch else None
    tokenizer = record.definition.tokenizer(network.vocabulary)
    scores = Answerer(network, history, tokenizer, branch, record.name).label_scores(
        examples, labels
    )
    targets = torch.tensor([labels.index(example.answers[0]) for example in examples])
    return {"temperature": fit_temperature(scores.logits, targets), "rows": len(examples)}


def score_untrained(network: Network, history: History, records: Sequence[TaskRecord]) -> None:
    store = history.store
    unscored = [x for x in records if x.untrained is None and store.get_json(x.test)]
    if unscored:
        network = base_network(network, history)
    for record in unscored:
        test = store.get_examples(record.test)
        known, known_score = already_scored(history, record, test)
        with network.adapters.switched_off():
            scored = score_task(network, history, record.name, record.definition, test[known:])
        total = known * known_score + sum(scored.scores)
        history.set_untrained_score(record, total / len(test) if known else scored.score)


def already_scored(history: History, record: TaskRecord, test: list[Example]) -> tuple[int, float]:
    """Return how many of the test rows the task had before its last stage, and their score."""
    earlier = (x.replaced for x in reversed(history.manifest.stages) if x.name == record.name)
    old = next(earlier, None)
    if old and old.untrained is not None and is_scored_alike(old, replace(record, test=old.test)):
        rows = history.store.get_examples(old.test)
        if rows == test[: len(rows)] and len(rows) < len(test):
            return len(rows), old.untrained
    return 0, 0.0


def warn_if_no_better(record: TaskRecord, score: float) -> None:
    if record.baseline and is_no_better(score, record.baseline["score"]):
        warn(
            f"Task {record.name!r} scores {score:.1f}, no better than always answering "
            f"{record.baseline['answer']!r:.60} ({record.baseline['score']:.1f}). "
            "Check it with --dry-run, or train longer."
        )


def warn_about_falls(manifest: Manifest, names: set[str]) -> None:
    falls = [
        f"{name!r} fell {change}"
        for name, change in last_changes(manifest).items()
        if name in names and change.is_clear_fall
    ]
    if falls:
        warn(f"In stage {len(manifest.stages)}, {join_first(falls, MOST_FALLS_NAMED)}.")
