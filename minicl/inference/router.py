"""Ask a run's router for each prompt's branch, and teach it conversations and foreign prompts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..core.messages import warn
from ..core.methods.base import hook_of
from ..core.methods.wording import FEWEST_PROMPTS, find_wording
from ..general.writing import general_turns
from ..preparing import PreparedTask
from ..settings import Tokenization
from ..store.run import Run
from .topics import (
    MOST_TURNS,
    Reader,
    Topic,
    choose_topics,
    family_of,
    fit_topic,
    own_turns,
    shared_system,
    unpacked,
)

BASE = -1  # as a branch: none of them


def choose_branches(run: Run, prompts: Sequence[Any]) -> list[int]:
    """Return the branch of each prompt, which is a `PromptIds`."""
    network, router = run.network, run.router
    gates = network.gates(prompts, None) if prompts else None
    if gates is None:
        return [BASE] * len(prompts)
    chosen = torch.where(gates.any(1), gates.argmax(1), BASE).tolist()
    chats = {place: prompt for place, prompt in enumerate(prompts) if prompt.turns}
    if router and chats and hook_of(router, "gates_from_tokens") and router.topics.keys() - {BASE}:
        for place, branch in zip(chats, choose_by_topic(run, list(chats.values()))):
            chosen[place] = branch
    return chosen


def choose_by_topic(run: Run, chats: Sequence[Any]) -> list[int]:
    """Route conversations by their topics. One that no topic accepts may go to a plain task."""
    router = run.router
    assert router
    tasks, margin = sorted(router.topics.keys() - {BASE}), router.reject_margin
    has_wording = router.wordings_in(chats)
    has_wording[:, tasks] = 0
    plain = router.choose(run.network.features(chats), has_wording).tolist()
    owned = [(task, Topic(**x)) for task, each in router.topics.items() for x in each]
    owned = [(task, topic) for task, topic in owned if task != BASE or margin]
    found = choose_topics(chats, [topic for _, topic in owned], Reader(run.network), margin)
    # Without a margin, `plain` has the nearest task, even if that learned conversations.
    return [
        owned[index][0] if is_accepted or other in tasks else other
        for other, (index, is_accepted) in zip(plain, found)
    ]


def add_topic(run: Run, prompts: Sequence[Any], into: int | None) -> None:
    """If a task's prompts are conversations, learn to recognise the user's turns."""
    router, reader = run.router, Reader(run.network)
    if not (router and all(x.turns for x in prompts) and (into is None or into in router.topics)):
        return
    if not router.general:
        with run.network.adapters.seeded("general"):
            ids = [torch.tensor(reader.ids(text)) for text in general_turns(run)]
        router.general = [torch.cat(ids), torch.tensor(list(map(len, ids)))] if ids else []
    task = run.network.task_count if into is None else into
    general, own = unpacked(router.general), own_turns(prompts, reader)
    topic = fit_topic(own, general, reader, usual=general)
    if earlier := router.topics.get(task, []):
        # A few new rows say little about how far from them a turn may lie.
        topic.threshold = max(topic.threshold, earlier[0]["threshold"])
        topic.system, topic.family = earlier[0]["system"], earlier[0]["family"]
    else:
        others = [
            Topic(**x) for index, each in router.topics.items() if index != BASE for x in each
        ]
        topic.system = shared_system(prompts, reader)
        topic.family = family_of(own, others, reader)
    router.topics = router.topics | {task: [*earlier, vars(topic)]}


def add_base_topic(run: Run, texts: Sequence[str]) -> None:
    """Leave conversations with turns like these to the base model."""
    router, reader = run.router, Reader(run.network)
    assert router
    turns = [reader.ids(text) for text in texts[:: 1 + len(texts) // MOST_TURNS]]
    topic = fit_topic(turns, [], reader, usual=unpacked(router.general) or turns)
    topic = replace(topic, threshold=0.5, wording=[])
    router.topics = router.topics | {BASE: [*router.topics.get(BASE, []), vars(topic)]}


def warn_if_unguarded(run: Run, prompts: Sequence[Any]) -> None:
    """Warn if nothing tells the prompts of the task that is about to begin from foreign ones."""
    router = run.router
    if not router or not router.reject_margin or router.kept:
        return
    has_topic = router.general and run.network.task_count in router.topics
    is_judged = len(prompts) >= FEWEST_PROMPTS and len(prompts[0]) > 1
    if is_judged and not has_topic and not find_wording(prompts):
        warn(
            "This task's prompts share no fixed wording, so its branch will catch foreign "
            "prompts too. Give it an --instruction or a --template of five words or more, "
            "or give examples of other prompts with --keep-base."
        )


def prompt_side(tokenization: Tokenization) -> Tokenization:
    """Return a key that is equal for tokenizations that give prompts the same ids."""
    return replace(tokenization, max_target_length=None, fitted_length=1, ends_cut_answers=False)


def ask_router(run: Run, versions: dict[Tokenization, list[Any]]) -> list[int]:
    """Return each example's branch, given its ids under each of the tasks' tokenizations.

    A router knows a task's prompts as that task tokenizes them, so that version counts first.
    """
    tokenizations = {
        index: prompt_side(x.definition.tokenization) for index, x in enumerate(run.tasks)
    }
    candidates = []  # by version, and then by example
    for tokenization, prompts in versions.items():
        branches, distances = choose_branches(run, prompts), None
        if len(versions) > 1 and run.router and run.network.task_count and prompts:
            distances = run.router.task_distances(run.network.features(prompts)).tolist()
        ranks = []
        for place, (prompt, branch) in enumerate(zip(prompts, branches)):
            is_foreign = tokenizations.get(branch) != tokenization
            # Features are means over tokens, so a chat template's many fixed tokens shrink
            # every distance. Distances between sums of tokens can be compared.
            distance = distances[place][branch] * len(prompt) ** 2 if distances else 0
            ranks.append((branch == BASE, is_foreign, distance, branch))
        candidates.append(ranks)
    # Processes must agree on every branch, and unlike hardware rounds differently.
    return run.network.dist.on_main(lambda: [min(ranks)[-1] for ranks in zip(*candidates)])


def teach_router(run: Run, prepared: PreparedTask, into: int | None) -> None:
    """Call this before a stage begins. `into` is the branch that gets more data, if any."""
    prompts = [pair.prompt for pair in prepared.train]
    # A topic depends on the order of the stages, which a head avoids if it can.
    if prepared.tasks[0].train[0].messages or not prepared.training.head:
        add_topic(run, prompts, into)
    if into is None:
        warn_if_unguarded(run, prompts)
