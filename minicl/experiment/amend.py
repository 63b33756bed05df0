"""The commands that change a saved run and train nothing. Each is safe to repeat after a crash."""

from dataclasses import dataclass
from pathlib import Path

from ..core.messages import MiniclError, log, warn
from ..core.utils.files import read_json
from ..core.utils.options import as_list
from ..data.files.paths import match_whole_name
from ..evaluation.standing import Standing, standing
from ..inference.predictor import FILE_OPTIONS
from ..learner import Learner
from ..store.folder import RESULTS, RunFolder
from ..store.manifest import Manifest
from ..store.names import find_task
from ..store.run import Run
from ..updates.forgetting import what_they_trained
from ..updates.matching import read_wanted
from ..updates.undoing import undo
from .commands import INTO, Amend, Values, before_new_stages, local


def published(run: Run, out: str) -> Values:
    """Return `results.json`. It is written last, so after a crash it shows the earlier state."""
    path = RunFolder(out).path / RESULTS
    return run.network.dist.on_main(lambda: read_json(path) if path.exists() else {})


@dataclass(frozen=True)
class Undo(Amend):
    undo: bool = local(False, bool, "Remove the run's last stage.")

    def take_back(self, run: Run) -> None:
        """Take back the last stage, or an unfinished one."""
        manifest = run.manifest
        rows = sum(len(stage.tasks) for stage in manifest.stages)
        if manifest.run and len(published(run, self.out).get("matrix", [])) > rows:
            log.info(
                "The last change to this run was interrupted. It is completed, and no more is "
                "undone."
            )
        elif manifest.progress or manifest.planned:
            run.history.discard_unfinished()
            log.info("Discarding the unfinished stage. All finished stages stay.")
        else:
            log.info(f"Undoing stage {len(manifest.stages)}, of task {undo(run).name!r}.")


@dataclass(frozen=True)
class Forget(Amend):
    forget: str = local(None, str, "Remove this task from the run in --out.")

    def change(self, run: Run, flags: Values) -> Values:
        is_gone = match_whole_name(self.forget, run.manifest.branches) is None
        listed = published(run, self.out).get("tasks", []) if is_gone else []
        if match_whole_name(self.forget, listed) is None:  # otherwise only the outputs are left
            Learner.of(run).forget(self.forget)
        return {}


@dataclass(frozen=True)
class ForgetRows(Amend):
    forget_rows: str = local(
        None, str, "Remove this file's inputs from all data that the run stores.", metavar="FILE"
    )

    def usable(self) -> set[str]:
        return super().usable() | {"input_field", "encoding", "no_header"}

    def change(self, run: Run, flags: Values) -> Values:
        path = Path(self.forget_rows).expanduser()
        options = {name: flags[name] for name in FILE_OPTIONS if name in flags}
        inputs = run.network.dist.on_main(lambda: read_wanted(run.manifest, path, options))
        counts = Learner.of(run).forget_rows(inputs)
        found = [f"{n:,} {kind}" for kind, n in counts.items() if n and kind != "inputs not found"]
        log.info(
            f"Removing {', '.join(found)}." if found else "No stored row matches these inputs."
        )
        warn(what_they_trained(run.manifest))
        return {"removed": counts}

    def scores_before(self, found: Manifest, now: Manifest) -> Standing:
        return standing(now)  # scores on other rows cannot be compared


@dataclass(frozen=True)
class Relabel(Amend):
    into: str = INTO
    rename_label: str | list[str] | None = local(
        None,
        str,
        "With --into, rename a label, or merge it into another. This flag may be repeated.",
        many=True,
        repeats=True,
        metavar="OLD=NEW",
    )
    drop_label: str | list[str] | None = local(
        None,
        str,
        "With --into, retire a label. This flag may be repeated.",
        many=True,
        repeats=True,
        metavar="NAME",
    )

    def change(self, run: Run, flags: Values) -> Values:
        record = find_task(self.into, run.manifest.tasks, is_whole=True)
        last = run.manifest.stages[-1]
        known = {*(record.definition.labels or ()), *(last.relabelled or ())}
        pairs: list[tuple[str, str | None]] = [(name, None) for name in as_list(self.drop_label)]
        pairs += [split_renaming(text, known) for text in as_list(self.rename_label)]
        changes = dict(pairs)
        if len(changes) < len(pairs):
            raise MiniclError("A label can get only one new name, and cannot also be dropped.")
        if (last.name, last.relabelled) == (record.name, changes):
            log.info(
                f"The last stage made this change to {record.name!r}, so it is not made again."
            )
        else:
            Learner.of(run).relabel(record.name, changes)
        return {}

    def scores_before(self, found: Manifest, now: Manifest) -> Standing:
        scores = before_new_stages(found, now)
        scores.pop(now.stages[-1].name, None)  # scores on other labels cannot be compared
        return scores


def split_renaming(text: str, labels: set[str]) -> tuple[str, str]:
    """Split OLD=NEW, where a label may itself contain an equals sign."""
    places = [place for place, character in enumerate(text) if character == "="]
    if not places:
        raise MiniclError(f"--rename-label takes OLD=NEW, not {text!r:.80}.")
    place = next((x for x in reversed(places) if text[:x].strip() in labels), places[0])
    return text[:place].strip(), text[place + 1 :].strip()
