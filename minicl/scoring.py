"""Filling in the scores that a run's history lacks."""

from contextlib import nullcontext

import torch

from .checkpoint.history import History
from .checkpoint.manifest import TaskRecord
from .engine.network import Network
from .evaluation.matrix import is_no_better
from .generation.choices import choice_scores
from .generation.generate import generate
from .messages import warn
from .methods import Method


def score_missing(network: Network, history: History, is_last: bool) -> None:
    """Scores the untrained model, and the present one, which `is_last` if no other stage is about to follow."""
    manifest = history.manifest
    if not manifest.run:
        return
    unscored = [
        task
        for task in (*manifest.tasks, *manifest.planned, *manifest.watched)
        if task.untrained is None
    ]
    if unscored and history.scores_untrained:
        base = network
        if network.adapters.method.trains_backbone and manifest.stages:
            base = Network(network.files, Method(), network.settings, network.dist)
        with base.adapters.switched_off():
            for record in unscored:
                record.untrained = score(base, history, record, None)[0]
    if not manifest.stages:
        return
    stage, mode = manifest.stages[-1], manifest.run.get("score", "all")
    wanted = [
        task for task in manifest.tasks if is_last or mode != "ends" or task.name in stage.tasks
    ]
    wanted += manifest.watched + (manifest.planned if mode == "full" else [])
    newest, branches = (
        history.get_json(manifest.answers, {}),
        [each.name for each in manifest.stages if each.is_new],
    )
    for record in (task for task in wanted if task.name not in stage.scores):
        needs_task_id = network.adapters.method.needs_task_id
        index = branches.index(record.name) if needs_task_id and record.name in branches else None
        with network.adapters.switched_off() if needs_task_id and index is None else nullcontext():
            value, answers, gates = score(network, history, record, index)
        if value is not None:
            stage.scores[record.name] = value
            if record in manifest.tasks:
                newest[record.name] = [answers, gates]
            baseline = record.description.get("baseline")
            if baseline and record.name in stage.tasks and is_no_better(value, baseline["score"]):
                warn(
                    f"Task {record.name!r} scores {value:.1f}, no better than always answering "
                    f"{baseline['answer']!r:.60} ({baseline['score']:.1f}). Check it with --dry-run, or train longer."
                )
    manifest.answers = history.put_json("answers", dict(sorted(newest.items())))


@torch.no_grad()
def score(
    network: Network, history: History, record: TaskRecord, index: int | None
) -> tuple[float | None, list[str], list[float] | None]:
    """The score, the answers and the mean gates. A task without a test split has no score."""
    task, encoder = history.task(record), network.encoder_for(record.settings)
    if not task.test:
        return None, [], None
    pairs = encoder.encode(task.test, None, answers=False)
    labels = task.labels if record in history.manifest.watched else None
    if (
        labels
    ):  # a model that never trained on the task may know the answer, and not the word for it
        choices = [encoder.answer_ids(task.test[0], label) for label in labels]
        best = choice_scores(network, [pair.prompt for pair in pairs], choices, index).argmax(1)
        answers = [labels[place] for place in best.tolist()]
    else:
        answers = generate(network, pairs, index, tokenizer=encoder)
    gates = network.gates([pair.prompt for pair in pairs], index)
    return (
        task.mean_score(task.test, answers),
        answers,
        None if gates is None else gates.mean(0).tolist(),
    )
