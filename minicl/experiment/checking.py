"""Check a command: its folder, settings, tasks and model. This leaves the run as it found it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..core.distributed import Distributed
from ..core.messages import MiniclError, warn
from ..core.methods import METHODS, Method, make_method
from ..core.methods.options import (
    custom_options,
    merge_options,
    unused_options,
    warn_about_other_methods,
)
from ..core.methods.registry import OPTIONS, method_name
from ..core.utils.options import as_list, flag, refuse_unknown, value_for_task, warn_no_effect
from ..data.example import Example
from ..data.files.records import field_name
from ..data.files.unlabelled import read_prompts
from ..data.loading import warn_about_overlap
from ..data.options import DataOptions
from ..general.writing import require_prompts
from ..hub import fingerprints_of, open_model
from ..learning.stage import describe, prepare_stage
from ..learning.tensorboard import require_tensorboard
from ..opening import new_run, open_run
from ..own_method import build_own_method, import_method, is_import_path, own_keywords
from ..preparing import PreparedTask
from ..privacy.trainer import refuse_idle_privacy
from ..settings import PER_TASK, TASK_SETTINGS, Settings, TaskSettings
from ..store.folder import RunFolder
from ..store.history import History, check_same_model
from ..store.manifest import Manifest, TaskRecord
from ..store.run import Run
from . import advice, resume
from .commands import (
    OPTION_NAMES,
    READING,
    Add,
    Amend,
    Learn,
    Rebuild,
    Train,
    Undo,
    Update,
    command_of,
)
from .config import read_config
from .presets import PRESETS
from .rebuild import Rebuilding, plan_rebuild, read_source
from .requests import Request, requests_of
from .resolve import Resolver, inherited_from
from .tasks import ResolvedTask, resolve_tasks


@dataclass(frozen=True)
class Job:
    """A command that has passed its checks, with all that it has read."""

    command: Amend
    folder: RunFolder
    run: Run
    resolver: Resolver
    tasks: list[ResolvedTask]  # all that the command names, learned or not
    work: list[PreparedTask]  # what is left to learn
    planned: list[TaskRecord]  # the records of the new tasks among those
    watched: list[TaskRecord]  # those that this command adds
    kept_prompts: list[Example]  # of --keep-base
    rebuilding: Rebuilding | None


def check(given: Mapping[str, Any], dist: Distributed, stack: ExitStack) -> Job:
    """Check a command, whose values are `given` by the flags' names. `stack` holds the lock."""
    command, method, requests, values = read_command(given)
    folder = RunFolder(command.out)
    old, replaced = dist.on_main(lambda: read_folder(folder, command, stack))
    inherited, source = old.manifest if old and command.inherits else None, None
    if isinstance(command, Rebuild):
        source = dist.on_main(lambda: read_source(command, folder))
        inherited = source.manifest

    # The settings. A mistake in them should not wait for a download.
    method, values = choose_method(method, command, values, inherited)
    resolver = resolver_of(method, values, inherited)
    advice.warn_about_command(command, values)
    model = resolver.values.get("model", command.model)
    if old:
        check_model(old.manifest, model, dist)
        # A preset's values depend on the tasks, so its settings are compared after reading them.
        check_run(folder, old.manifest, command, method, resolver, is_final=not command.preset)

    # The tasks
    tasks, to_watch = dist.on_main(lambda: resolve_tasks(command, folder, old, resolver, requests))
    advice.warn_about_tasks(command, values, [*tasks, *to_watch])
    own_presets: list[dict[str, Any]] = []
    if command.preset and tasks:
        is_t5 = open_model(model, dist).is_encoder_decoder
        resolver, own_presets = with_preset(command, method, resolver, tasks, is_t5)
    if old:
        check_run(folder, old.manifest, command, method, resolver, is_final=True)
    kept = []
    if command.keep_base:
        reading = DataOptions.among(
            {x: values[x] for x in ("input_field", "encoding") if x in values}
        )
        kept = dist.on_main(
            lambda: read_prompts(Path(command.keep_base or "").expanduser(), reading)
        )

    # The model, and the tasks as it will see them
    if old:
        # The defaults for later tasks stay those of the run.
        defaults = {name: getattr(old.manifest.settings, name) for name in PER_TASK}
        place = values.get("model") if command.inherits else model
        own = method if isinstance(method, Method) else None
        run = open_run(
            old, place, own, replace(resolver.settings(), **defaults), distributed=dist.size > 1
        )
    else:
        run = new_run(model, method, resolver.settings(), distributed=dist.size > 1)
        run.history.origin = replaced
    warn_about_other_methods(values, run.method, run.manifest.method)
    settings = [
        settings_of(each, preset, command, folder, resolver, run.manifest)
        for each, preset in zip(tasks, own_presets + [{}] * len(tasks))
    ]
    if settings and all(each.training.select != "best" for each in settings):
        settings[0].training.warn_about_selection(values)
    work, planned = prepare_work(run, command, tasks, settings)
    rebuilding = plan_rebuild(run, source, folder, values) if source else None
    to_train = [
        *(x.settings for x in work),
        *(x.settings for x in (rebuilding.steps if rebuilding else ())),
    ]
    if not kept and any(each.training.has_general for each in to_train):
        require_prompts(run)
    advice.advise_on_heads(run, values, work)
    advice.warn_about_general_prompts(run, command, work)
    watched = [
        to_record(run, x, resolver.task(x.request, None, {}), is_watched=True) for x in to_watch
    ]
    records = [*run.manifest.tasks, *planned, *(source.manifest.tasks if source else ())]
    require_one_split(values, records)
    require_choices(values, [*records, *run.manifest.watched, *watched])
    return Job(command, folder, run, resolver, tasks, work, planned, watched, kept, rebuilding)


# The command


def read_command(
    given: Mapping[str, Any],
) -> tuple[Amend, Any, dict[str, list[Request]], dict[str, Any]]:
    """Return the command, the method, the tasks by flag, and all values but the method."""
    values = dict(given)
    if "config" in values:
        values = read_config(values.pop("config"), values)
    if "sweep" in values:
        raise MiniclError(
            "A [sweep] has several runs. Give the file to train.py, or call run for each item of "
            "minicl.experiment.sweep.sweep_runs({'config': FILE})."
        )
    method = values.pop("method", None)
    method = import_method(method) if is_import_path(method) else method
    values = {name: value for name, value in values.items() if value is not None}
    # From Python and from a config file, a task may be more than a name.
    requests: dict[str, list[Request]] = {
        x: requests_of(x, values[x]) for x in ("tasks", "add", "watch") if x in values
    }
    for key, items in requests.items():
        values[key] = [request.asked_as for request in items]
    values |= {key: os.fspath(x) for key, x in values.items() if isinstance(x, os.PathLike)}
    own = own_keywords(method, OPTION_NAMES) if isinstance(method, type) else {}
    refuse_unknown(values.keys() - own.keys(), OPTION_NAMES)
    command = command_of(values, RunFolder(Amend.among(values).out).has_run)
    if isinstance(command, Learn) and command.tensorboard:
        require_tensorboard()
    return command, method, requests, values


def check_values(given: Mapping[str, Any]) -> None:
    """Check a command's names and values, without reading a task, a model or a run."""
    command, method, _, values = read_command(given)
    resolver_of(*choose_method(method, command, values, None), None)


def choose_method(
    method: Any, command: Amend, values: dict[str, Any], inherited: Manifest | None
) -> tuple[str | Method, dict[str, Any]]:
    """Return the method, and the values without those that only a user's class takes."""
    if method is None and inherited and inherited.has_own_method and isinstance(command, Rebuild):
        raise MiniclError(f"Name the run's own method, with --method FILE.py:{inherited.method}.")
    if method is None:
        return inherited.method if inherited else command.method, values
    if isinstance(method, type):
        saved = inherited.settings.saved() | inherited.method_options if inherited else {}
        others = {name: value for name, value in values.items() if name in OPTION_NAMES}
        return build_own_method(method, saved, values), others
    if not isinstance(method, Method) and method not in list(METHODS):
        raise MiniclError(
            f"--method must be one of {', '.join(METHODS)}, or FILE.py:CLASS, not {method!r}."
        )
    return method, values


def resolver_of(
    method: str | Method, values: dict[str, Any], inherited: Manifest | None
) -> Resolver:
    given = merge_options(method, values)
    if inherited:  # another method's option gets a warning, and is no change of the run
        unused = unused_options(make_method(method, Settings()))
        given = {name: value for name, value in given.items() if name not in unused}
    resolver = Resolver(inherited_from(inherited) if inherited else {}, given)
    refuse_idle_privacy({"dp_epsilon": resolver.values.get("dp_epsilon"), **values})
    resolver.settings(), resolver.run()  # which check the values
    return resolver


def with_preset(
    command: Amend, method: str | Method, resolver: Resolver, tasks: list[ResolvedTask], is_t5: bool
) -> tuple[Resolver, list[dict[str, Any]]]:
    """Return the resolver with the preset's values, and its own values for the first tasks."""
    order = command.order if isinstance(command, Train) else None
    values, own = PRESETS[command.preset or ""](
        is_t5, [x.task for x in tasks], order, command.inherits
    )
    resolver = replace(resolver, preset=values)
    for name in values.keys() & OPTIONS.keys() if isinstance(method, Method) else ():
        if as_list(resolver.values[name]) != as_list(values[name]):
            wanted = ",".join(map(str, as_list(values[name])))
            warn(f"Your method keeps its own {name}. For the preset's, give {flag(name)} {wanted}")
    return resolver, own


# The saved run


def read_folder(
    folder: RunFolder, command: Amend, stack: ExitStack
) -> tuple[History | None, str | None]:
    """Lock the folder, and read the run that the command starts from.

    A run that has learned nothing is not continued. Its checksum is returned instead, which
    allows replacing it.
    """
    folder.check_usable()
    if folder.has_run and not command.dry_run:
        stack.enter_context(folder.locked())
    history = None
    if (folder.has_run or command.inherits) and not (
        isinstance(command, Train | Rebuild) and command.overwrite
    ):
        history = History.read(folder)
    if command.restart_task and not (
        history and (history.manifest.progress or history.manifest.planned)
    ):
        warn_no_effect(["restart_task"], ["restart_task"], "because no task is unfinished")
    if history is None:
        return None, None
    history.verify(folder)
    if not history.manifest.run and not command.inherits:
        raise MiniclError(
            f"{folder.path} was saved from Python. Teach it more with --add, or use another --out."
        )
    if command.restart_task:
        history.discard_unfinished()
    resume.count_lost_steps(folder, history)
    progress = history.manifest.progress
    if progress and not progress.position["step"] and not isinstance(command, Undo):
        history.set_progress(None)  # nothing is lost or spent, so the command may differ
    if not history.manifest.begun_stages and not command.inherits:
        return None, history.origin
    return history, None


def check_model(manifest: Manifest, model: str, dist: Distributed) -> None:
    """Name a different model first, since it would explain any other difference."""
    if manifest.model not in (model, os.path.abspath(os.path.expanduser(model))):
        files = open_model(model, dist)
        check_same_model(manifest, model, dist.on_main(lambda: fingerprints_of(files))[0])


def check_run(
    folder: RunFolder,
    manifest: Manifest,
    command: Amend,
    method: str | Method,
    resolver: Resolver,
    is_final: bool,
) -> None:
    """Compare what must hold for an entire run. `settings_of` compares a task's own settings."""
    then = manifest.settings_by_name() | {"method": manifest.method}
    now = resolver.run().by_name() | resolver.settings().saved() | {"method": method_name(method)}
    compared = now.keys() - {*READING, *TASK_SETTINGS} if is_final else {"method", "preset"}
    if command.inherits:
        compared -= {"preset", "score", "data_seed", "benchmark"}
    now = {name: value for name, value in now.items() if name in compared}
    resume.refuse_differences(folder, then, now, len(manifest.begun_stages))
    if isinstance(method, Method):
        resume.refuse_differences(folder, manifest.method_options, custom_options(method))


def settings_of(
    resolved: ResolvedTask,
    own_preset: Mapping[str, Any],
    command: Amend,
    folder: RunFolder,
    resolver: Resolver,
    manifest: Manifest,
) -> TaskSettings:
    """Resolve a task's settings, and compare them with those that it was begun with."""
    record, begun_with = resolved.record, None
    if record and isinstance(command, Update):
        settings = resolver.task(resolved.request, record, manifest.settings_for_more(record))
        begun_with = manifest.progress.settings if manifest.progress else None
    else:
        settings = resolver.task(resolved.request, record, own_preset)
        if record and not (isinstance(command, Add) and resolved.is_learned):
            begun_with = record.settings
    if begun_with:
        name = resolved.task.name if record is None else record.name
        resume.refuse_differences(folder, begun_with.by_name(), settings.by_name(), task=name)
    return settings


# The tasks


def prepare_work(
    run: Run, command: Amend, tasks: list[ResolvedTask], settings: list[TaskSettings]
) -> tuple[list[PreparedTask], list[TaskRecord]]:
    """Prepare the tasks that are left to learn. Also return the records of the new ones."""
    work, planned = [], []
    for resolved, own in zip(tasks, settings):
        if resolved.is_learned:
            continue
        if isinstance(command, Update):
            prepared = prepare_stage(run, [resolved.task], own, into=resolved.record)
            work.append(replace(prepared, data=resolved.data))
            continue
        planned.append(resolved.record or to_record(run, resolved, own))
        if not own.training.is_private:
            warn_about_overlap(resolved.task)
        if not run.method.learns_jointly:
            work.append(prepare_stage(run, [resolved.task], own))
    if planned and run.method.learns_jointly:
        require_same_settings(command, settings)
        work.append(prepare_stage(run, [each.task for each in tasks], settings[0]))
    for name, keyword in OPTIONS.items():
        if keyword.about["per_task"] and work:
            value_for_task(name, getattr(run.settings, name), run.network.task_count + len(planned))
    return work, planned


def require_same_settings(command: Amend, settings: list[TaskSettings]) -> None:
    first = settings[0].by_name()
    for name in (
        x for each in settings for x, value in each.by_name().items() if value != first[x]
    ):
        advice = f" The preset gives them some: override that with {flag(name)}."
        raise MiniclError(
            "joint learns all tasks at once, so none can have training settings of its own."
            + (advice if command.preset else "")
        )


def to_record(
    run: Run, resolved: ResolvedTask, settings: TaskSettings, is_watched: bool = False
) -> TaskRecord:
    """Return the record of a new task, after checking that its test split can be scored."""
    task, vocabulary = resolved.task, run.network.vocabulary
    record = replace(describe(run, task, settings), asked_as=resolved.request.asked_as)
    known = run.manifest.task(task.name)
    if known and replace(known, untrained=None) == record:
        record = known
    (run.history.task(record) if settings.training.is_private else task).warn_about_scores()
    tokenizer = record.definition.tokenizer(vocabulary)
    pairs = tokenizer.encode(task.test, f"Task {task.name!r}, test", answers=False)
    longest = max((len(pair.prompt) for pair in pairs), default=0)
    vocabulary.check_context(longest + settings.tokenization.max_target_length)
    # A model that never trained on a task may know the answer, but not the word for it.
    ranks_labels = is_watched and bool(record.definition.labels)
    return replace(record, definition=replace(record.definition, ranks_labels=ranks_labels))


def require_one_split(given: Mapping[str, Any], records: Sequence[TaskRecord]) -> None:
    splits = {record.reading.validate for record in records}
    if len(splits | ({True} if given.get("validate") else set())) > 1:
        raise MiniclError(
            "A run scores either validation data or test data, and this one would score both. "
            "Use --validate for all of its tasks, in a new --out, or for none."
        )


def require_choices(given: Mapping[str, Any], records: Sequence[TaskRecord]) -> None:
    field = given.get("choices_field")
    if field and not any(x.definition.recipe.choices == field_name(field) for x in records):
        raise MiniclError(f"--choices-field: no task or watched task has the field {field!r}.")
