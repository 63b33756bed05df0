"""Changes to a saved run that train nothing. Each is safe to repeat after a crash."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.messages import MiniclError, log, warn
from ..core.utils.files import read_json
from ..core.utils.options import as_list
from ..data.files.paths import match_whole_name
from ..inference.routing import find_name
from ..learner import Learner
from ..store.folder import RESULTS, RunFolder
from ..store.history import History
from ..updates.forgetting import what_they_trained
from ..updates.matching import read_wanted
from .plan import Plan
from .predict import FILE_OPTIONS


def published(folder: RunFolder) -> dict[str, Any]:
    """Return `results.json`. It is written last, so after a crash it shows the earlier state."""
    path = folder.path / RESULTS
    return read_json(path) if path.exists() else {}


def undo(folder: RunFolder, history: History) -> None:
    """Take back the last stage, or an unfinished one. This comes before the model is loaded."""
    manifest = history.manifest
    rows = sum(len(stage.tasks) for stage in manifest.stages)
    if manifest.run and len(published(folder).get("matrix", [])) > rows:
        warn("The last change to this run was interrupted. It is completed, and no more is undone.")
    elif manifest.progress or manifest.planned:
        history.discard_unfinished()
        log.info("Discarding the unfinished stage. All finished stages stay.")
    else:
        log.info(f"Undoing stage {len(manifest.stages)}, of task {history.undo().name!r}.")


def forget(folder: RunFolder, learner: Learner, name: str) -> str | None:
    """Forget a task in memory, and return its full name."""
    before = learner.tasks
    if match_whole_name(name, before) is None:
        names = learner.network.dist.on_main(lambda: published(folder).get("tasks", []))
        if match_whole_name(name, names) is not None:
            return None
    learner.forget(name)
    (forgotten,) = set(before) - set(learner.tasks)
    return forgotten


def relabel(plan: Plan, learner: Learner) -> None:
    manifest = learner.history.manifest
    names = [record.name for record in manifest.tasks]
    record = manifest.tasks[find_name(plan.into or "", names, match_whole_name)]
    last = manifest.stages[-1]
    known = {*(record.definition.labels or ()), *(last.relabelled or ())}
    pairs: list[tuple[str, str | None]] = [(name, None) for name in as_list(plan.drop_label)]
    pairs += [split_renaming(text, known) for text in as_list(plan.rename_label)]
    changes = dict(pairs)
    if len(changes) < len(pairs):
        raise MiniclError("A label can get only one new name, and cannot also be dropped.")
    if (last.name, last.relabelled) == (record.name, changes):
        warn(f"The last stage made this change to {record.name!r}, so it is not made again.")
    else:
        learner.relabel(record.name, changes)


def split_renaming(text: str, labels: set[str]) -> tuple[str, str]:
    """Split OLD=NEW, where a label may itself contain an equals sign."""
    places = [place for place, character in enumerate(text) if character == "="]
    if not places:
        raise MiniclError(f"--rename-label takes OLD=NEW, not {text!r:.80}.")
    place = next((x for x in reversed(places) if text[:x].strip() in labels), places[0])
    return text[:place].strip(), text[place + 1 :].strip()


def forget_rows(plan: Plan, learner: Learner, given: Mapping[str, Any]) -> dict[str, int]:
    path, history = Path(plan.forget_rows or "").expanduser(), learner.history
    options = {name: given[name] for name in FILE_OPTIONS if name in given}
    inputs = learner.network.dist.on_main(lambda: read_wanted(history.manifest, path, options))
    counts = learner.forget_rows(inputs)
    found = [f"{n:,} {kind}" for kind, n in counts.items() if n and kind != "inputs not found"]
    log.info(f"Removing {', '.join(found)}." if found else "No stored row matches these inputs.")
    warn(what_they_trained(history.manifest))
    return counts
