"""Check a command before it writes anything: its folder, settings, tasks and model."""

import os
import platform
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from ..core.distributed import Distributed
from ..core.messages import MiniclError, warn
from ..core.methods import METHODS, Method, make_method
from ..core.methods.options import (
    custom_options,
    merge_options,
    unused_options,
    warn_about_other_methods,
)
from ..core.methods.registry import OPTIONS, MethodSpec, method_name
from ..core.network import Network
from ..core.utils.options import as_list, flag, refuse_unknown, value_for_task, warn_no_effect
from ..data.files.unlabelled import read_prompts
from ..data.loading import warn_about_overlap
from ..data.options import DataOptions
from ..evaluation.standing import Standing, standing
from ..hub import fingerprints_of, open_model
from ..learner import Learner
from ..own_method import import_method, is_import_path, new_keywords
from ..preparing import PreparedTask
from ..privacy.trainer import refuse_idle_privacy
from ..settings import PER_TASK, TASK_SETTINGS, Settings, TaskSettings
from ..store.folder import RunFolder
from ..store.history import History, check_same_model
from ..store.manifest import Manifest, TaskRecord
from ..version import __version__
from . import amend, checks, resume
from .config import read_config
from .plan import OPTION_NAMES, READING, Plan, Request, requests_of
from .presets import PRESETS
from .rebuild import Step, plan_rebuild, read_source
from .resolve import Resolver, inherited_from
from .tasks import ResolvedTask, resolve_tasks
from .tensorboard import require_tensorboard


@dataclass(frozen=True)
class Setup:
    """A command that has passed every check."""

    plan: Plan
    folder: RunFolder
    learner: Learner
    work: list[PreparedTask | Step]  # what is left to learn
    watched: list[TaskRecord]  # those that this command adds
    tasks: list[ResolvedTask]  # all that the command names, learned or not
    given: Mapping[str, Any]  # the flags
    before: Standing  # the scores with which the command found the run
    restore: Callable[[], None] | None  # goes back to the run as the command found it


def set_up(given: Mapping[str, Any], dist: Distributed, stack: ExitStack) -> Setup:
    """Check a command, whose values are `given` by the flags' names. `stack` holds the lock."""
    plan, method, requests, values = read_command(given)
    folder = RunFolder(plan.out)
    old, replaced = dist.on_main(lambda: open_folder(folder, plan, stack))
    before = standing(old.manifest) if old else {}
    restore = old.snapshot() if old and plan.max_drop is not None else None
    if old and plan.undo:
        amend.undo(folder, old)
    inherits = old.manifest if old and plan.changes_a_run else None
    source = dist.on_main(lambda: read_source(plan, folder)) if plan.rebuild else None
    if source:
        inherits = source.manifest
        plan = replace(plan, model=values.get("model", inherits.model))
    method, values = choose_method(method, plan, values, inherits)
    refuse_unknown(values, OPTION_NAMES)

    merged = merge_options(method, values)
    if inherits:  # another method's option gets a warning below, and is no change of the run
        unused = unused_options(make_method(method, Settings()))
        merged = {name: value for name, value in merged.items() if name not in unused}
    resolver = Resolver(inherited_from(inherits) if inherits else {}, merged)
    refuse_idle_privacy({"dp_epsilon": resolver.values.get("dp_epsilon"), **values})
    resolver.settings(), resolver.run()  # so that a mistake does not wait for a download
    checks.warn_about_plan(plan, values)
    if old:
        check_model(old.manifest, resolver.values.get("model", plan.model), dist)
        # A preset's values depend on the tasks, so its settings are compared after reading them.
        check_run(folder, old.manifest, plan, method, resolver, is_final=not plan.preset)

    tasks, to_watch = dist.on_main(lambda: resolve_tasks(plan, folder, old, resolver, requests))
    checks.warn_about_tasks(plan, values, [*tasks, *to_watch])
    resolver, own_presets = apply_preset(plan, method, resolver, tasks, dist)
    if old:
        check_run(folder, old.manifest, plan, method, resolver, is_final=True)
    learner = open_learner(plan, method, resolver, old, dist)
    if not old:
        learner.history.origin = replaced
    warn_about_other_methods(values, learner.adapters.method, learner.method)

    settings = [
        settings_of(each, own, plan, folder, resolver, learner.history.manifest)
        for each, own in zip(tasks, own_presets)
    ]
    if settings and all(each.training.select != "best" for each in settings):
        settings[0].training.warn_about_selection(values)
    if plan.keep_base:
        path = Path(plan.keep_base).expanduser()
        reading = DataOptions.among(
            {x: values[x] for x in ("input_field", "encoding") if x in values}
        )
        learner.keep_base(dist.on_main(lambda: read_prompts(path, reading)))
    prepared = plan_work(learner, plan, tasks, settings)
    checks.advise_on_heads(learner, values, prepared)
    checks.warn_about_general_prompts(learner, plan, prepared)
    work = [*prepared, *(plan_rebuild(learner, source, folder, values) if source else ())]
    watched = [watch(learner, each, resolver.task(each.request, None, {})) for each in to_watch]
    checks.require_choices(given, learner.history.manifest.records)
    manifest, earlier = learner.history.manifest, source.manifest.tasks if source else ()
    checks.require_one_split(values, [*manifest.tasks, *manifest.planned, *earlier])
    record_run(learner, plan, resolver)
    return Setup(plan, folder, learner, work, watched, tasks, values, before, restore)


# The command


def read_command(
    given: Mapping[str, Any],
) -> tuple[Plan, Any, dict[str, list[Request]], dict[str, Any]]:
    """Return the plan, the method, the tasks by flag, and all values but the method."""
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
    own = new_keywords(method, OPTION_NAMES) if isinstance(method, type) else {}
    # From Python and from a config file, a task may be more than a name.
    requests: dict[str, list[Request]] = {
        x: requests_of(x, values[x]) for x in ("tasks", "add", "watch") if x in values
    }
    for key, items in requests.items():
        values[key] = [request.asked_as for request in items]
    values |= {key: os.fspath(x) for key, x in values.items() if isinstance(x, os.PathLike)}
    plan = Plan.among({name: value for name, value in values.items() if name not in own})
    starts_a_run = values.keys() & {"tasks", "order", "overwrite", "rebuild"}
    if (plan.watch or (plan.keep_base and not plan.data)) and not starts_a_run:
        plan = replace(plan, amends=RunFolder(plan.out).has_run)
    if plan.tensorboard:
        require_tensorboard()
    return plan, method, requests, values


def check_values(given: Mapping[str, Any]) -> None:
    """Check a command's names and values, without reading a task, a model or a run."""
    plan, method, _, values = read_command(given)
    method, values = choose_method(method, plan, values, None)
    refuse_unknown(values, OPTION_NAMES)
    resolver = Resolver({}, merge_options(method, values))
    resolver.settings(), resolver.run()


def choose_method(
    method: Any, plan: Plan, values: dict[str, Any], inherits: Manifest | None
) -> tuple[str | Method, dict[str, Any]]:
    """Return the method, and the values without those that only a user's class takes."""
    if method is None and inherits and inherits.has_own_method and plan.rebuild:
        raise MiniclError(f"Name the run's own method, with --method FILE.py:{inherits.method}.")
    if method is None:
        return inherits.method if inherits else plan.method, values
    if isinstance(method, type):
        own = new_keywords(method, OPTION_NAMES)
        others = {name: value for name, value in values.items() if name not in own}
        return build_own_method(method, values, inherits), others
    if not isinstance(method, Method) and method not in list(METHODS):
        raise MiniclError(
            f"--method must be one of {', '.join(METHODS)}, or FILE.py:CLASS, not {method!r}."
        )
    return method, values


def build_own_method(cls: type[Method], given: Mapping[str, Any], run: Manifest | None) -> Method:
    """Build a user's class as the run did, unless flags say otherwise."""
    saved = run.settings.saved() | run.method_options if run else {}
    saved = {name: value for name, value in saved.items() if value is not None}
    return MethodSpec(cls).build({**saved, **given})


def apply_preset(
    plan: Plan,
    method: str | Method,
    resolver: Resolver,
    tasks: list[ResolvedTask],
    dist: Distributed,
) -> tuple[Resolver, list[dict[str, Any]]]:
    """Return the resolver with the preset's values, and the preset's own values for each task."""
    if not plan.preset or not tasks:
        return resolver, [{} for _ in tasks]
    is_t5 = open_model(resolver.values.get("model", plan.model), dist).is_encoder_decoder
    read = [each.task for each in tasks]
    values, own = PRESETS[plan.preset](is_t5, read, plan.order, plan.changes_a_run)
    resolver = replace(resolver, preset=values)
    for name in values.keys() & OPTIONS.keys() if isinstance(method, Method) else ():
        if as_list(resolver.values[name]) != as_list(values[name]):
            wanted = ",".join(map(str, as_list(values[name])))
            warn(f"Your method keeps its own {name}. For the preset's, give {flag(name)} {wanted}")
    return resolver, own + [{} for _ in tasks[len(own) :]]


# The saved run


def open_folder(
    folder: RunFolder, plan: Plan, stack: ExitStack
) -> tuple[History | None, str | None]:
    """Lock and read the run in the folder.

    A run that has learned nothing is not continued. Its checksum is returned instead, which
    allows replacing it.
    """
    folder.check_usable()
    if folder.has_run and not plan.dry_run:
        stack.enter_context(folder.locked())
    history = None
    if (folder.has_run or plan.changes_a_run) and not plan.overwrite:
        history = History.read(folder)
    if plan.restart_task and not (
        history and (history.manifest.progress or history.manifest.planned)
    ):
        warn_no_effect(["restart_task"], ["restart_task"], "because no task is unfinished")
    if history is None:
        return None, None
    history.verify(folder)
    if not history.manifest.run and not plan.changes_a_run:
        raise MiniclError(
            f"{folder.path} was saved from Python. Teach it more with --add, or use another --out."
        )
    if plan.restart_task:
        history.discard_unfinished()
    resume.count_lost_steps(folder, history)
    progress = history.manifest.progress
    if progress and not progress.position["step"] and not plan.undo:
        history.set_progress(None)  # nothing is lost or spent, so the command may differ
    if not history.manifest.begun_stages and not plan.changes_a_run:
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
    plan: Plan,
    method: str | Method,
    resolver: Resolver,
    is_final: bool,
) -> None:
    """Compare what must hold for an entire run. `settings_of` compares a task's own settings."""
    then = manifest.settings_by_name() | {"method": manifest.method}
    now = resolver.run().by_name() | resolver.settings().saved() | {"method": method_name(method)}
    compared = now.keys() - {*READING, *TASK_SETTINGS} if is_final else {"method", "preset"}
    if plan.changes_a_run:
        compared -= {"preset", "score", "data_seed", "benchmark"}
    now = {name: value for name, value in now.items() if name in compared}
    resume.refuse_differences(folder, then, now, len(manifest.begun_stages))
    if isinstance(method, Method):
        resume.refuse_differences(folder, manifest.method_options, custom_options(method))


def settings_of(
    resolved: ResolvedTask,
    own_preset: Mapping[str, Any],
    plan: Plan,
    folder: RunFolder,
    resolver: Resolver,
    manifest: Manifest,
) -> TaskSettings:
    """Resolve a task's settings, and compare them with those that it was begun with."""
    record, begun_with = resolved.record, None
    if record and plan.into:
        settings = resolver.task(resolved.request, record, manifest.settings_for_more(record))
        begun_with = manifest.progress.settings if manifest.progress else None
    else:
        settings = resolver.task(resolved.request, record, own_preset)
        if record and not (plan.add and resolved.is_learned):
            begun_with = record.settings
    if begun_with:
        name = resolved.task.name if record is None else record.name
        resume.refuse_differences(folder, begun_with.by_name(), settings.by_name(), task=name)
    return settings


# The learner


def open_learner(
    plan: Plan, method: str | Method, resolver: Resolver, old: History | None, dist: Distributed
) -> Learner:
    settings, distributed = resolver.settings(), dist.size > 1
    if not old:
        return Learner(plan.model, method, settings=settings, distributed=distributed)
    # The defaults for later tasks stay those of the run.
    settings = replace(settings, **{x: getattr(old.manifest.settings, x) for x in PER_TASK})
    model = resolver.given.get("model") if plan.changes_a_run else plan.model
    own_method = method if isinstance(method, Method) else None
    return Learner.from_history(old, model, own_method, settings=settings, distributed=distributed)


def plan_work(
    learner: Learner, plan: Plan, tasks: list[ResolvedTask], settings: list[TaskSettings]
) -> list[PreparedTask]:
    """Prepare the tasks that are left to learn, and record them as planned."""
    left = [(each, own) for each, own in zip(tasks, settings) if not each.is_learned]
    work, planned = [], []
    for resolved, own in left:
        if resolved.record and plan.into:
            prepared = learner.prepare(resolved.task, into=resolved.record.name, settings=own)
            work.append(replace(prepared, data=resolved.data))
            continue
        planned.append(resolved.record or describe(learner, resolved, own))
        if not own.training.is_private:
            warn_about_overlap(resolved.task)
        if not learner.adapters.method.learns_jointly:
            work.append(learner.prepare(resolved.task, settings=own))
    if planned and learner.adapters.method.learns_jointly:
        require_same_settings(plan, settings)
        work.append(learner.prepare([each.task for each in tasks], settings=settings[0]))
    learner.history.plan(planned)

    for name, keyword in OPTIONS.items():
        if keyword.about["per_task"] and work:
            value_for_task(name, getattr(learner.settings, name), len(learner.tasks) + len(planned))
    if planned:  # a trial, so that --dry-run finds settings that do not fit the model
        undo, base = learner.adapters.snapshot(backbone=False), learner.network.base_weights
        before = base.state_dict()
        learner.adapters.grow()
        undo()
        base.load_state_dict(before)
    return work


def require_same_settings(plan: Plan, settings: list[TaskSettings]) -> None:
    first = settings[0].by_name()
    for name in (
        x for each in settings for x, value in each.by_name().items() if value != first[x]
    ):
        advice = f" The preset gives them some: override that with {flag(name)}."
        raise MiniclError(
            "joint learns all tasks at once, so none can have training settings of its own."
            + (advice if plan.preset else "")
        )


def describe(learner: Learner, resolved: ResolvedTask, settings: TaskSettings) -> TaskRecord:
    """Return the record of a new task, after checking that its test split can be scored."""
    task = resolved.task
    record = replace(learner.describe(task, settings), asked_as=resolved.request.asked_as)
    known = learner.history.manifest.task(task.name)
    if known and replace(known, untrained=None) == record:
        record = known
    (learner.history.task(record) if settings.training.is_private else task).warn_about_scores()
    tokenizer = record.definition.tokenizer(learner.network.vocabulary)
    pairs = tokenizer.encode(task.test, f"Task {task.name!r}, test", answers=False)
    longest = max((len(pair.prompt) for pair in pairs), default=0)
    tokenizer.check_context(longest + settings.tokenization.max_target_length)
    return record


def watch(learner: Learner, resolved: ResolvedTask, settings: TaskSettings) -> TaskRecord:
    record = describe(learner, resolved, settings)
    # A model that never trained on a task may know the answer, but not the word for it.
    definition = replace(record.definition, ranks_labels=bool(record.definition.labels))
    record = replace(record, definition=definition)
    learner.history.watch(record)
    return record


def record_run(learner: Learner, plan: Plan, resolver: Resolver) -> None:
    history, manifest = learner.history, learner.history.manifest
    run, defaults = resolver.run(), resolver.settings()
    if plan.changes_a_run:  # its flags hold for its own tasks, and do not become the run's
        inherited = Resolver(resolver.saved, {})
        run = replace(manifest.run or inherited.run(), score=run.score)
        defaults = inherited.settings()
    history.set_run(run, defaults, versions(learner.network))
    history.scores_untrained = not plan.skip_untrained


def versions(network: Network) -> dict[str, str]:
    device = torch.cuda.get_device_name() if network.device.type == "cuda" else "cpu"
    return {
        "minicl": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{name: version(name) for name in ("sentencepiece", "safetensors", "numpy")},
        "device": f"{network.dist.size} x {device}",
        "precision": network.precision,
    }
