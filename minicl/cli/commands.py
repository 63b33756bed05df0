"""What `train` and `eval` do with their flags."""

import json
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

from ..checkpoint.folder import RunFolder
from ..checkpoint.official import official_tasks
from ..data.finding import match_name
from ..data.loading import cut_down
from ..data.task import Task
from ..engine.distributed import Distributed
from ..evaluation.compare import compare_runs
from ..evaluation.matrix import format_scores
from ..experiment.plan import data_options, open_task, stored_task
from ..experiment.run import Run
from ..learner import Learner
from ..messages import MiniclError, log, warn
from ..settings import Decoding
from ..utils.options import as_list, flag
from .flags import EVAL_SETTINGS

READING_FLAGS = {"input_field", "output_field", "instruction", "template", "no_instruction", "one_reference"}


def train(values: dict[str, Any], dist: Distributed) -> None:
    with ExitStack() as stack:
        run = Run(values, dist, stack)
        if not run.plan.dry_run:
            run.execute()
            log.info(f"The run is in {run.folder.path}. Open {run.folder.path / 'report.html'} to look at it.")
        elif dist.is_main:
            for task in run.tasks:
                example = (task.test if run.is_private else task.train or task.test)[0]
                print(f"=== {task!r}\n{example.prompt}\n--- answer\n{example.answers[0]}\n")
            log.info("All checks passed. Nothing was written.")


def evaluate(values: dict[str, Any], dist: Distributed) -> None:
    table: str | None
    if len(values["runs"]) > 1 or "format" in values:
        if others := values.keys() - {"runs", "format", "json"}:
            raise MiniclError(f"{flag(min(others))} is for one run. A comparison reads the runs' saved scores.")
        table = compare_runs(values["runs"], "json" if "json" in values else values.get("format", "text"))
    else:
        table = use_run(RunFolder(values["runs"][0]), values, dist)
    if dist.is_main and table is not None:
        print(table.encode(errors="replace").decode())


def use_run(folder: RunFolder, values: dict[str, Any], dist: Distributed) -> str | None:
    if values.keys() & {"prompt", "export_peft", "merge"} and (unused := values.keys() & {"data", *READING_FLAGS}):
        raise MiniclError(f"{flag(min(unused))} is for scoring files. --prompt takes the whole prompt, as it is.")
    decoding, learner = vars(Decoding.among(values)), open_learner(folder, values)
    if "export_peft" in values or "merge" in values:
        target = values.get("export_peft", values.get("merge", ""))
        (learner.merge if "merge" in values else learner.export_peft)(target)
        log.info(f"Wrote {target}.")
        return None
    if "prompt" in values:
        task = next(iter(as_list(values.get("tasks"))), None)
        answer = learner.generate([values["prompt"]], task=task, **decoding)[0]
        gates = learner.gates([values["prompt"]], task=task)[0].tolist()
        names = learner.tasks if len(gates) == len(learner.tasks) else ["all tasks"]
        log.info("gates: " + (", ".join(f"{name} {gate:.3f}" for name, gate in zip(names, gates)) or "none"))
        return json.dumps({"answer": answer, "gates": gates}) if "json" in values else answer
    tasks = dist.on_main(lambda: tasks_to_score(folder, learner, values))
    scores = {task.name: learner.evaluate(task, **decoding) for task in tasks}
    return json.dumps({"scores": scores, "ap": fmean(scores.values())}) if "json" in values else format_scores(scores)


def open_learner(folder: RunFolder, values: dict[str, Any]) -> Learner:
    options = {name: values[name] for name in (*EVAL_SETTINGS, "after", "model") if name in values}
    if "merge" in values:
        options["precision"] = "fp32"
    if folder.has_run or not official_tasks(folder.path):
        learner = Learner.load(folder.path, distributed=True, **options)
        run = folder.read().get("run")
        if run and len(run["matrix"]) < len(run["tasks"]):
            warn(f"{folder.path} has finished {len(run['matrix'])} of {len(run['tasks'])} tasks. train.py resumes it.")
        return learner
    if "model" not in values:
        raise MiniclError(
            "An official checkpoint does not name its base model. Give --model, and perhaps --lora-alpha."
        )
    return Learner.load_official(folder.path, distributed=True, **options)


def tasks_to_score(folder: RunFolder, learner: Learner, values: dict[str, Any]) -> list[Task]:
    """The run's own test splits, or files read as the run read its own."""
    run = folder.read().get("run", {}) if folder.has_run else {}
    entries = {entry["name"]: entry for entry in run.get("tasks", [])}
    is_joint = learner.adapters.method.learns_jointly
    names = as_list(values.get("tasks")) or (
        list(entries) if run and (is_joint or not learner.tasks) else learner.tasks
    )
    if not names or not (run or values.keys() & {"data", "tasks"}):
        raise MiniclError(f"{folder.path} holds no test data. Give --data and --tasks, or ask with --prompt.")
    data, tasks = Path(values["data"]).expanduser() if "data" in values else None, list[Task]()
    reading = dict(run.get("settings", {}))
    if values.keys() & {"instruction", "no_instruction"}:
        reading |= {"instruction": None, "no_instruction": False}
    options = data_options(reading | {name: value for name, value in values.items() if name != "seed"})
    for name in names:
        own = None if data else match_name(name, list(entries))
        if own is not None:
            if given := values.keys() & READING_FLAGS:
                raise MiniclError(f"{flag(min(given))} needs --data: the run keeps its test prompts as they were.")
            task = stored_task(folder, list(entries.values())[own])
            cut_down(task, options)
        else:
            task = open_task(name, data, options, need_train=False)
            if (entries.get(task.name, {}).get("fingerprints") or {}).get("held_out"):
                warn(f"Task {task.name!r} is scored on the whole file, which may hold what the run trained on.")
            if options.max_test == len(task.test) and "max_test" not in values:
                log.info(f"Task {task.name!r} is scored on {options.max_test} examples, the run's --max-test.")
        task.metric = values.get("metric") or entries.get(task.name, {}).get("metric") or task.metric
        if any(task.name == other.name for other in tasks):
            raise MiniclError(f"Two tasks are named {task.name!r}. Rename a file or a folder.")
        tasks.append(task)
    return tasks
