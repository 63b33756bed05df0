"""What `train` and `eval` do with their flags."""

import json
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

from ..data.task import Task
from ..evaluation.compare import compare_runs
from ..evaluation.matrix import format_scores
from ..learner import Learner, find_name
from ..messages import MiniclError, log, warn
from ..runs.folder import RunFolder
from ..runs.official import official_tasks
from ..runs.plan import data_options, open_task, stored_task
from ..runs.sequence import Run
from ..settings import Decoding, as_list, flag
from ..world import World
from .flags import EVAL_SETTINGS

READING_FLAGS = {"input_field", "output_field", "instruction", "template", "no_instruction", "max_train"}


def train(values: dict[str, Any], world: World) -> None:
    with ExitStack() as stack:
        run = Run(values, world, stack)
        if not run.plan.dry_run:
            run.execute()
            log.info(f"The run is in {run.folder.path}. Open {run.folder.path / 'report.html'} to look at it.")
        elif world.is_main:
            for task in run.tasks:
                example = (task.test if run.is_private else task.train or task.test)[0]
                print(f"=== {task!r}\n{example.prompt}\n--- answer\n{example.answers[0]}\n")
            log.info("All checks passed. Nothing was written.")


def evaluate(values: dict[str, Any], world: World) -> None:
    table: str | None
    if len(values["runs"]) > 1 or "format" in values:
        if others := values.keys() - {"runs", "format", "json"}:
            raise MiniclError(f"{flag(min(others))} is for one run. A comparison reads the runs' saved scores.")
        table = compare_runs(values["runs"], "json" if "json" in values else values.get("format", "text"))
    else:
        table = use_run(RunFolder(values["runs"][0]), values, world)
    if world.is_main and table is not None:
        print(table.encode(errors="replace").decode())


def use_run(folder: RunFolder, values: dict[str, Any], world: World) -> str | None:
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
    tasks = world.on_main(lambda: tasks_to_score(folder, learner, values))
    scores = {task.name: learner.evaluate(task, **decoding) for task in tasks}
    return json.dumps({"scores": scores, "ap": fmean(scores.values())}) if "json" in values else format_scores(scores)


def open_learner(folder: RunFolder, values: dict[str, Any]) -> Learner:
    options = {name: values[name] for name in (*EVAL_SETTINGS, "after", "model") if name in values}
    if "merge" in values:
        options["precision"] = "fp32"
    if folder.has_run or not official_tasks(folder.path):
        learner = Learner.load(folder.path, distributed=True, **options)
        if not learner.tasks:
            warn(f"{folder.path} has not finished a task yet, so this is the untrained model.")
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
    learned = list(entries) if learner.adapters.method.learns_jointly and run else learner.tasks
    data, tasks = Path(values["data"]).expanduser() if "data" in values else None, list[Task]()
    options = data_options(run.get("settings", {}) | {"max_test": None} | {k: values[k] for k in values if k != "seed"})
    names = as_list(values.get("tasks")) or learned
    if not names or not (run or data or "tasks" in values):
        raise MiniclError(f"{folder.path} holds no test data. Give --data or --tasks, or ask with --prompt.")
    for name in names:
        is_own = not data and not Path(name).exists() and any(f"{known}_".startswith(f"{name}_") for known in entries)
        if is_own or (not data and "tasks" not in values):
            if given := values.keys() & READING_FLAGS:
                raise MiniclError(f"{flag(min(given))} needs --data: the run keeps its test prompts as they were.")
            task = stored_task(folder, list(entries.values())[find_name(name, list(entries))])
            task.test = task.test[: values.get("max_test")]
        else:
            task = open_task(name, data, options, need_train=False)
            if (entries.get(task.name, {}).get("fingerprints") or {}).get("held_out"):
                warn(f"Task {task.name!r} is scored on the whole file, which may hold what the run trained on.")
        task.metric = values.get("metric") or entries.get(task.name, {}).get("metric") or task.metric
        if any(task.name == other.name for other in tasks):
            raise MiniclError(f"Two tasks are named {task.name!r}. Rename a file or a folder.")
        tasks.append(task)
    return tasks
