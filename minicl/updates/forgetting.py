"""Remove given inputs from everything that a run stores as data. The weights stay as they are."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..core.adapters.state import without_pairs
from ..core.messages import join_first, warn
from ..core.models.tokens import Pair
from ..data.example import Example, normalized
from ..evaluation.scoring import add_scores
from ..general.examples import remove_examples
from ..store.history import History
from ..store.manifest import Manifest, TaskRecord
from ..store.records import with_changed_rows
from ..store.run import Run
from .matching import Matcher, Wanted


def forget_rows(run: Run, wanted: Sequence[Wanted]) -> dict[str, int]:
    """Remove the rows with these inputs. Return how many of each kind there were."""
    history, store, manifest = run.history, run.history.store, run.manifest
    matcher = Matcher(wanted, {record.definition.recipe for record in manifest.all_versions})

    def without_rows(record: TaskRecord) -> TaskRecord:
        return with_changed_rows(store, record, lambda x: None if matcher.matches(x) else x)

    def without_digests(record: TaskRecord) -> TaskRecord:
        deliveries = []
        for delivery in record.deliveries:
            trained = store.get_json(delivery.digests, [])
            kept = [digest for digest in trained if not matcher.has_digest(digest)]
            if len(kept) < len(trained):
                removed = delivery.removed + len(trained) - len(kept)
                delivery = replace(
                    delivery, digests=store.put_json("digests", kept), removed=removed
                )
            deliveries.append(delivery)
        return replace(record, deliveries=tuple(deliveries))

    counts = stored_counts(history)
    history.change_versions(without_rows)
    history.change_records(without_rows)
    counts.subtract(stored_counts(history))
    counts["stored examples"] += forget_replayed(run, matcher)
    counts["stored examples"] += remove_examples(history, lambda x: matcher.matches(x.prompt))
    # The digests come last, since the matcher learns more of them from the rows that it finds.
    history.change_versions(without_digests)
    history.change_records(without_digests)
    history.change(answers=None)
    history.clear_scores()
    versions = zip(manifest.all_versions, history.manifest.all_versions)
    rescore_earlier(run, {old.name for old, new in versions if old.test != new.test})

    missing = [f"{x.text!r:.60}" for index, x in enumerate(wanted) if index not in matcher.found]
    if missing:
        warn(
            f"{len(missing):,} of {len(wanted):,} inputs were not found in the run: "
            f"{join_first(missing)}. Check their spelling, unless they were removed before."
        )
    return {**counts, "inputs not found": len(missing)}


def stored_counts(history: History) -> Counter[str]:
    counts = Counter[str]()
    for record in history.manifest.records:
        counts["test rows"] += len(history.store.get_json(record.test))
        for delivery in record.deliveries:
            counts["dev rows"] += len(history.store.get_json(delivery.dev, []))
            counts["stored examples"] += len(history.store.get_json(delivery.examples, []))
    return counts


def forget_replayed(run: Run, matcher: Matcher) -> int:
    """Remove rows from the token ids that a method such as `replay` keeps, and count them."""
    network, history, store, manifest = run.network, run.history, run.history.store, run.manifest
    wanted: dict[tuple[int, ...], Example] = {}  # a prompt that was cut lacks some of its text
    for record in {x.definition.tokenization: x for x in manifest.all_versions}.values():
        tokenizer = record.definition.tokenizer(network.vocabulary)
        wanted |= {tuple(tokenizer.prompt_ids(x)): x for x in matcher.prompts}
    has_documents = any(x.definition.recipe.documents for x in manifest.all_versions)
    documents, removed = [normalized(x.prompt) for x in matcher.prompts], set()

    def is_removed(pair: Pair) -> bool:
        is_piece = has_documents and len(pair.prompt) == 1  # its text is in the answer
        ids = (*pair.prompt, *(pair.answer if is_piece else ()))
        text = network.tokenizer.decode(ids)
        is_inside = is_piece and any(normalized(text).strip("\ufffd") in x for x in documents)
        if is_inside or matcher.matches(wanted.get(ids) or Example(text, ())):
            removed.add(ids)
        return ids in removed

    without_pairs(history.weights(), is_removed)
    if removed:
        stages = store.rewrite_weights(manifest.stages, lambda x: without_pairs(x, is_removed))
        history.change(stages=stages)
        run.reload_weights()
    return len(removed)


def rescore_earlier(run: Run, names: set[str]) -> None:
    """Score these tasks again with each earlier stage's model, after they have lost test rows."""
    stages, has_reloaded = list(run.manifest.stages), False
    for index, stage in enumerate(stages):
        due = names & stage.scores.keys()
        stages[index] = stage.without_scores(names)
        if due and stage.weights and index < len(stages) - 1:
            history = History(replace(run.manifest, stages=tuple(stages)), run.history.store)
            history.go_back_to(index + 1, keep_progress=False)
            past = Run(run.network, history)
            past.reload_weights()
            add_scores(past, [x for x in past.manifest.records if x.name in due])
            stages[index], has_reloaded = past.manifest.stages[-1], True
    run.history.change(stages=tuple(stages))
    if has_reloaded:
        run.reload_weights()


def what_they_trained(manifest: Manifest) -> str:
    """Say which stages have learned from rows that were removed, now or earlier."""
    trained, unknown, stages = [], [], manifest.delivered_in()
    for record in manifest.tasks:
        recipe = record.definition.recipe
        is_simple = len(recipe.row_fields) == 1 and not recipe.is_chat
        for delivery, index in zip(record.deliveries, stages[record.name]):
            if delivery.removed:
                trained.append(f"{delivery.removed:,} in stage {index + 1} ({record.name!r})")
            elif not delivery.digests or not (is_simple or delivery.has_all):
                unknown.append(str(index + 1))
    text = "No stage is known to have trained on them."
    if trained:
        text = (
            f"The model has trained on rows that are now removed: {', '.join(trained)}. Its "
            "weights still reflect them. To get a model without them, use --rebuild."
        )
    if unknown:
        text += (
            f" For stage {', '.join(unknown)}, the run cannot be sure: it does not store those "
            "rows, and recognises at most their complete prompts."
        )
    if any(stage.training.is_private for stage in manifest.stages):
        text += " The run stores nothing about private training rows, so it never finds those."
    return text
