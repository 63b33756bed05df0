"""Everything that can be checked before a run writes anything: its folder, its settings, its tasks and its model."""

import os
import platform
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.folder import RunFolder
from ..checkpoint.history import History
from ..checkpoint.manifest import TaskRecord
from ..data.loading import warn_about_overlap
from ..data.options import DataOptions
from ..data.prompts import Recipe
from ..data.task import Example
from ..data.unlabelled import read_unlabelled
from ..engine.distributed import Distributed
from ..engine.network import Network, open_model
from ..learner import Learner
from ..messages import MiniclError, warn
from ..methods import METHODS, Method
from ..methods.loading import build_method, import_method, is_own
from ..methods.registry import OPTIONS, own_options, with_options_of
from ..settings import PER_TASK, RULES, TASK_SETTINGS, Settings, Training, task_settings
from ..training.prepare import PreparedTask
from ..training.privacy import refuse_idle_privacy
from ..utils.keywords import keywords_of
from ..utils.options import as_list, flag, refuse_unknown, value_for_task
from ..version import __version__
from . import resume
from .config import read_config
from .plan import MOST_TASKS, OPTION_NAMES, READING, Plan, Request, data_options
from .presets import PRESETS
from .tasks import Found, Gatherer
from .tensorboard import require_tensorboard


class Setup:
    """`values` holds what was given, by the flags' names. `work` is what is left to learn."""

    def __init__(self, values: Mapping[str, Any], dist: Distributed, stack: ExitStack) -> None:
        self.dist, self.stack = dist, stack
        self.replaces: str | None = (
            None  # the checksum of a run in the folder that has learned nothing
        )
        values = dict(values)
        if "config" in values:
            values = read_config(values.pop("config"), values)
        method = values.pop("method", None)
        self.read_plan(values)
        if self.plan.tensorboard:
            require_tensorboard()
        self.old = dist.on_main(self.open_folder)
        self.method = self.choose_method(method, values)
        refuse_unknown(values, OPTION_NAMES)
        self.given = with_options_of(self.method, values)
        self.values = self.inherited() | self.given
        refuse_idle_privacy({"dp_epsilon": self.values.get("dp_epsilon")} | self.given)
        for options in (Settings, Training):  # a mistake should not wait for a download
            options.among(self.values)
        self.compare_run(with_preset=False)

        gatherer = self.gatherer()
        self.found, self.found_watched = dist.on_main(
            lambda: gatherer.gather(self.asked, self.watched)
        )
        self.apply_preset()
        self.compare_run(with_preset=True)
        self.learner = self.open_learner()
        self.work = self.prepare_work()
        self.record_run()
        if self.plan.keep_base:
            self.learner.keep_base(dist.on_main(self.read_kept))

    # The command

    def read_plan(self, values: dict[str, Any]) -> None:
        """Takes the tasks out of `values`, since from Python and TOML they may be more than names."""
        lists = {}
        for key in ("tasks", "add", "watch"):
            if key in values:
                is_one = isinstance(values[key], str | Mapping) or not isinstance(
                    values[key], Iterable
                )
                lists[key] = [
                    Request.of(item) for item in ([values[key]] if is_one else values[key])
                ]
                if not 0 < len(lists[key]) <= MOST_TASKS:
                    raise MiniclError(
                        f"{flag(key)} takes from 1 to {MOST_TASKS} tasks, not {len(lists[key])}."
                    )
                values[key] = [request.asked_as for request in lists[key]]
        values |= {
            key: os.fspath(value) for key, value in values.items() if isinstance(value, os.PathLike)
        }
        self.plan = Plan.among(values)
        if self.plan.skip_untrained and (self.plan.score == "full" or self.plan.watch):
            warn(
                "With --skip-untrained there is no forward transfer, and no change on watched tasks, to report."
            )
        self.folder = RunFolder(self.plan.out)
        if self.plan.keep_base and not values.keys() & {"tasks", "order", "data", "overwrite"}:
            self.plan = replace(self.plan, amends=self.folder.has_run)
        self.asked, self.watched = lists.get("tasks") or lists.get("add"), lists.get("watch", [])

    def choose_method(self, method: Any, values: dict[str, Any]) -> str | Method:
        """Takes a user's class's keywords out of `values`."""
        old = self.old.manifest if self.old and self.plan.changes_a_run else None
        if method is None:
            return old.method if old else self.plan.method
        if is_own(method) or isinstance(method, type):
            cls = method if isinstance(method, type) else import_method(method)
            keywords = keywords_of(cls)
            recorded = {**old.settings, **old.method_options} if old else {}
            given = {
                name: value
                for name, value in recorded.items()
                if name in keywords and value is not None
            }
            given |= {name: values.pop(name) for name in keywords if name in values}
            return build_method(cls, given, OPTION_NAMES)
        if not isinstance(method, Method) and method not in list(METHODS):
            raise MiniclError(
                f"--method must be one of {', '.join(METHODS)}, or FILE.py:CLASS, not {method!r}."
            )
        return method

    def inherited(self) -> dict[str, Any]:
        """What `--add` and `--forget` take from the run. How its first files were read says nothing of new ones."""
        if not (self.old and self.plan.changes_a_run):
            return {}
        manifest = self.old.manifest
        run = manifest.run or (manifest.stages[0].settings if manifest.stages else {})
        values = manifest.settings | run | {"model": manifest.model, "rules": RULES}
        return {name: value for name, value in values.items() if name not in READING}

    def gatherer(self) -> Gatherer:
        return Gatherer(self.plan, self.folder, self.old, self.values, self.given)

    def apply_preset(self) -> None:
        if self.plan.preset:
            is_t5 = open_model(
                self.values.get("model", self.plan.model), self.dist
            ).is_encoder_decoder
            tasks = [found.task for found in self.found]
            run, own = PRESETS[self.plan.preset](
                is_t5, tasks, self.plan.order, self.plan.changes_a_run
            )
            self.values = self.inherited() | run | self.given
            for name in (
                name for name in run if name in OPTIONS and isinstance(self.method, Method)
            ):
                if as_list(self.values[name]) != as_list(run[name]):
                    wanted = ",".join(map(str, as_list(run[name])))
                    warn(
                        f"Your method keeps its own {name}. For the preset's, give {flag(name)} {wanted}"
                    )
            for found, values in zip(self.found, own):
                found.request.own = {
                    name: x for name, x in values.items() if name not in self.given
                } | found.request.own

    def run_settings(self) -> dict[str, Any]:
        parts = (Plan.among(self.values), data_options(self.values), Settings.among(self.values))
        found = {
            name: value
            for part in (*parts, Training.among(self.values))
            for name, value in part.saved().items()
        }
        return found | {
            "method": self.method if isinstance(self.method, str) else type(self.method).__name__
        }

    # The folder

    def open_folder(self) -> History | None:
        self.folder.check_usable()
        if not self.folder.has_run and not self.plan.changes_a_run:
            return None
        if self.folder.has_run and not self.plan.dry_run:
            self.stack.enter_context(self.folder.locked())
        if self.plan.overwrite:
            return None
        history = History.read(self.folder)
        history.verify(self.folder)
        manifest = history.manifest
        if not manifest.run and not self.plan.changes_a_run:
            raise MiniclError(
                f"{self.folder.path} was saved from Python. Teach it more with --add, or use another --out."
            )
        if self.plan.restart_task:
            resume.restart_task(manifest)
        resume.count_lost_steps(self.folder, history)
        if manifest.progress and not manifest.progress.position["step"]:
            manifest.progress = None  # nothing is lost or spent, so the command may differ
        if not manifest.begun_stages and not self.plan.changes_a_run:
            self.replaces = history.origin
            return None
        return history

    def lock(self) -> None:
        if not self.folder.is_locked:
            self.stack.enter_context(self.folder.locked())
            if self.folder.has_run:
                raise MiniclError(
                    f"Another run has just started in {self.folder.path}. Use another --out."
                )

    def compare_run(self, with_preset: bool) -> None:
        """What must hold for a whole run. A task's own settings are compared with its record."""
        if not self.old:
            return
        manifest, now = self.old.manifest, self.run_settings()
        if self.plan.preset and not with_preset:
            now = {name: now[name] for name in ("method", "preset")}
        ignored = [
            *READING,
            *TASK_SETTINGS,
            *(["preset", "score", "data_seed"] if self.plan.changes_a_run else []),
        ]
        then = (
            Settings.among(manifest.settings).saved() | {"data_seed": None} | (manifest.run or {})
        )
        then |= manifest.settings | {"method": manifest.method}
        now = {name: value for name, value in now.items() if name not in ignored}
        resume.refuse_differences(self.folder, then, now, len(manifest.begun_stages))
        if isinstance(self.method, Method):
            resume.refuse_differences(
                self.folder, manifest.method_options, own_options(self.method)
            )

    # The learner

    def open_learner(self) -> Learner:
        settings = vars(Settings.among(self.values)) | {"distributed": self.dist.size > 1}
        if not self.old:
            learner = Learner(self.plan.model, self.method, **settings)
            learner.history.origin = self.replaces
            return learner
        kept = {name: value for name, value in settings.items() if name not in PER_TASK}
        model = self.given.get("model") if self.plan.changes_a_run else self.plan.model
        return Learner.from_history(
            self.old, model, self.method if isinstance(self.method, Method) else None, **kept
        )

    def settings_of(self, found: Found) -> dict[str, Any]:
        """The task's own settings, checked against those that it was begun with."""
        values, record = self.gatherer().values_for(found.request, found.record), found.record
        settings = task_settings(vars(Settings.among(values)) | vars(Training.among(values)))
        progress = self.learner.history.manifest.progress
        if record and not self.plan.into:
            if not (self.plan.add and found.is_learned):
                resume.refuse_differences(self.folder, record.settings, settings, task=record.name)
        elif record and progress:
            resume.refuse_differences(
                self.folder, progress.stage.settings, settings, task=record.name
            )
        return settings

    def prepare_work(self) -> list[PreparedTask]:
        learner, is_joint = self.learner, self.learner.adapters.method.learns_jointly
        work, planned = [], []
        for found in self.found:
            settings = self.settings_of(found)
            if found.is_learned:
                continue
            is_private = settings["dp_epsilon"] is not None
            options = {
                name: x
                for name, x in settings.items()
                if is_private or name not in ("dp_delta", "dp_clip")
            }
            if found.record and self.plan.into:
                work.append(learner.prepare(found.task, into=found.record.name, **options))
                work[-1].data = self.gatherer().mark_of(found)
                continue
            planned.append(found.record or self.describe(found, settings))
            if not is_private:
                warn_about_overlap(found.task)
            if not is_joint:
                work.append(learner.prepare(found.task, **options))
            elif own := sorted(found.request.own.keys() & TASK_SETTINGS):
                raise MiniclError(
                    "joint learns all tasks at once, so none can have training settings of its own."
                    + (
                        f" The preset gives them some: override that with {flag(own[0])}."
                        if self.plan.preset
                        else ""
                    )
                )
            elif found is self.found[-1]:
                work.append(learner.prepare([each.task for each in self.found], **options))
        learner.history.manifest.planned = planned
        for name, keyword in OPTIONS.items():
            if keyword.about["per_task"] and work:
                value_for_task(
                    name, getattr(learner.settings, name), len(learner.tasks) + len(planned)
                )
        if planned:
            undo = learner.adapters.snapshot(backbone=False)
            learner.adapters.grow()  # so that --dry-run finds settings that do not fit the model
            undo()
        return work

    def describe(self, found: Found, settings: dict[str, Any]) -> TaskRecord:
        task, record = found.task, self.learner.describe(found.task, settings)
        record.asked_as = found.request.asked_as
        known = self.learner.history.manifest.task(task.name)
        if known and replace(known, untrained=None) == record:
            record = known
        (
            task if settings["dp_epsilon"] is None else self.learner.history.task(record)
        ).warn_about_scores()
        encoder = self.learner.network.encoder_for(settings)
        pairs = encoder.encode(task.test, f"Task {task.name!r}, test", answers=False)
        encoder.check_context(
            max((len(pair.prompt) for pair in pairs), default=0) + settings["max_target_length"]
        )
        return record

    def read_kept(self) -> list[Example]:
        """Whole prompts, so no template is added."""
        path, recipe = (
            Path(self.plan.keep_base or "").expanduser(),
            Recipe("input", "", ("", "input", ""), ("instruction", "input")),
        )
        options = DataOptions(skip_incomplete=True, encoding=self.given.get("encoding"))
        try:
            return list(filter(None, read_unlabelled(path, recipe, options)[1]))
        except MiniclError:
            if "input_field" not in self.given:
                raise
        return list(
            filter(None, read_unlabelled(path, recipe, options, self.given["input_field"])[1])
        )

    def record_run(self) -> None:
        history = self.learner.history
        manifest, history.scores_untrained = history.manifest, not self.plan.skip_untrained
        for found in self.found_watched:
            if manifest.task(found.task.name):
                raise MiniclError(
                    f"The run already has a task {found.task.name!r}, so it cannot also watch it."
                )
            manifest.watched.append(self.describe(found, self.settings_of(found)))
        if manifest.run is None and self.plan.changes_a_run:
            self.values = self.inherited()
        if manifest.run is None or not self.plan.changes_a_run:
            manifest.run = self.run_settings()
        manifest.run |= {
            name: value for name, value in manifest.settings.items() if name not in PER_TASK
        }
        manifest.run |= {"score": self.given["score"]} if "score" in self.given else {}
        manifest.versions = versions(self.learner.network)


def versions(network: Network) -> dict[str, str]:
    device = torch.cuda.get_device_name() if network.device.type == "cuda" else "cpu"
    packages = {name: version(name) for name in ("sentencepiece", "safetensors", "numpy")}
    ours = {
        "minicl": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    return (
        ours
        | packages
        | {"device": f"{network.dist.size} x {device}", "precision": network.precision}
    )
