"""Changes to a saved run that train nothing. Each is safe to repeat after a crash."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.messages import MiniclError, log, warn
from ..core.utils.files import read_json
from ..core.utils.options import as_list
from ..data.files.paths import match_whole_name
from ..inference.predictor import FILE_OPTIONS
from ..learner import Learner
from ..store.folder import RESULTS, RunFolder
from ..store.names import find_task
from ..store.run import Run
from ..updates import undoing
from ..updates.forgetting import what_they_trained
from ..updates.matching import read_wanted
from .commands import ForgetRows, Relabel


def published(run: Run, folder: RunFolder) -> dict[str, Any]:
    """Return `results.json`. It is written last, so after a crash it shows the earlier state."""
    path = folder.path / RESULTS
    return run.network.dist.on_main(lambda: read_json(path) if path.exists() else {})


def undo(run: Run, folder: RunFolder) -> None:
    """Take back the last stage, or an unfinished one."""
    manifest = run.manifest
    rows = sum(len(stage.tasks) for stage in manifest.stages)
    if manifest.run and len(published(run, folder).get("matrix", [])) > rows:
        warn("The last change to this run was interrupted. It is completed, and no more is undone.")
    elif manifest.progress or manifest.planned:
        run.history.discard_unfinished()
        log.info("Discarding the unfinished stage. All finished stages stay.")
    else:
        log.info(f"Undoing stage {len(manifest.stages)}, of task {undoing.undo(run).name!r}.")


def forget(run: Run, folder: RunFolder, name: str) -> str | None:
    """Forget a task, and return its full name."""
    is_gone = match_whole_name(name, run.manifest.branches) is None
    if is_gone and match_whole_name(name, published(run, folder).get("tasks", [])) is not None:
        return None
    name = find_task(name, run.manifest.tasks, is_whole=True).name
    run.forget_task(name)
    return name


def relabel(run: Run, command: Relabel) -> None:
    record, last = (
        find_task(command.into or "", run.manifest.tasks, is_whole=True),
        run.manifest.stages[-1],
    )
    known = {*(record.definition.labels or ()), *(last.relabelled or ())}
    pairs: list[tuple[str, str | None]] = [(name, None) for name in as_list(command.drop_label)]
    pairs += [split_renaming(text, known) for text in as_list(command.rename_label)]
    changes = dict(pairs)
    if len(changes) < len(pairs):
        raise MiniclError("A label can get only one new name, and cannot also be dropped.")
    if (last.name, last.relabelled) == (record.name, changes):
        warn(f"The last stage made this change to {record.name!r}, so it is not made again.")
    else:
        Learner.of(run).relabel(record.name, changes)


def split_renaming(text: str, labels: set[str]) -> tuple[str, str]:
    """Split OLD=NEW, where a label may itself contain an equals sign."""
    places = [place for place, character in enumerate(text) if character == "="]
    if not places:
        raise MiniclError(f"--rename-label takes OLD=NEW, not {text!r:.80}.")
    place = next((x for x in reversed(places) if text[:x].strip() in labels), places[0])
    return text[:place].strip(), text[place + 1 :].strip()


def forget_rows(run: Run, command: ForgetRows, given: Mapping[str, Any]) -> dict[str, int]:
    path = Path(command.forget_rows or "").expanduser()
    options = {name: given[name] for name in FILE_OPTIONS if name in given}
    inputs = run.network.dist.on_main(lambda: read_wanted(run.manifest, path, options))
    counts = Learner.of(run).forget_rows(inputs)
    found = [f"{n:,} {kind}" for kind, n in counts.items() if n and kind != "inputs not found"]
    log.info(f"Removing {', '.join(found)}." if found else "No stored row matches these inputs.")
    warn(what_they_trained(run.manifest))
    return counts
