"""What `train` and `eval` do with their flags."""

import csv
import json
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

from ..checkpoint.folder import REPORT, RunFolder
from ..checkpoint.official import official_tasks
from ..data.loading import cut_down
from ..data.paths import match_name
from ..data.task import Example, Task
from ..data.unlabelled import prompt_of
from ..engine.distributed import Distributed
from ..evaluation.compare import compare_runs
from ..evaluation.matrix import format_scores
from ..evaluation.plot import write_plot
from ..evaluation.text import as_text
from ..experiment.plan import data_options, open_task
from ..experiment.predict import Choices, Predictor, check_output
from ..experiment.preview import preview
from ..experiment.run import Run
from ..experiment.setup import Setup
from ..learner import Learner
from ..messages import MiniclError, log, warn
from ..methods import Method
from ..methods.loading import build_method
from ..settings import RULES, Decoding
from ..utils.keywords import keywords_of
from ..utils.options import as_list, flag
from .flags import EVAL_SETTINGS

READING_FLAGS = {
    "input_field",
    "output_field",
    "instruction",
    "template",
    "no_instruction",
    "one_reference",
}
ACTIONS = ("prompt", "input", "predict", "export_peft", "merge")


def show(text: str) -> None:
    print(as_text(text, sys.stdout.encoding))


def train(values: dict[str, Any], dist: Distributed) -> None:
    with ExitStack() as stack:
        setup = Setup(values, dist, stack)
        if not setup.plan.dry_run:
            Run(setup).execute()
            report = setup.folder.path / REPORT
            log.info(
                f"The run is in {setup.folder.path}."
                + (f" Open {report} to look at it." if report.exists() else "")
            )
        elif dist.is_main:
            for found in setup.found:
                settings = setup.settings_of(found)
                show(
                    preview(
                        found.task,
                        setup.learner.network.encoder_for(settings),
                        bool(settings["dp_epsilon"]),
                    )
                )
            log.info("All checks passed. Nothing was written.")


def evaluate(values: dict[str, Any], dist: Distributed) -> None:
    table: str | None
    if len(values["runs"]) > 1 or values.keys() & {"format", "by_order", "plot"}:
        if others := values.keys() - {"runs", "format", "json", "by_order", "plot"}:
            raise MiniclError(
                f"{flag(min(others))} is for one run. A comparison reads the runs' saved scores."
            )
        form = "json" if "json" in values else values.get("format", "text")
        table = compare_runs(values["runs"], form, "by_order" in values)
        if "plot" in values:
            dist.on_main(lambda: write_plot(values["runs"], Path(values["plot"]).expanduser()))
    else:
        table = use_run(RunFolder(values["runs"][0]), values, dist)
    if dist.is_main and table is not None:
        show(table)


def check_flags(values: dict[str, Any]) -> None:
    action = next((name for name in ACTIONS if name in values), None)
    allowed = (
        {"input_field", "no_header", "encoding", "skip_incomplete"}
        if action == "predict"
        else set()
    )
    if action and (unused := values.keys() & {"data", *READING_FLAGS} - allowed):
        why = (
            "--prompt takes the whole prompt, as it is"
            if action == "prompt"
            else "The run knows its own template"
        )
        raise MiniclError(f"{flag(min(unused))} is for scoring files. {why}.")
    if ("predict" in values) != ("output" in values):
        raise MiniclError("--predict IN and --output OUT go together.")
    if "choices" in values and action not in ("predict", "input", "prompt"):
        raise MiniclError(
            "--choices goes with --predict, --input or --prompt. Scores always come from free answers."
        )
    if "task" in values and not action:
        values["tasks"] = values.pop("task")


def choices_of(values: dict[str, Any]) -> Choices:
    if "choices" not in values:
        return None if "prompt" in values else "own"
    choices = [
        choice.strip()
        for choice in next(csv.reader([values["choices"]], skipinitialspace=True), [])
    ]
    if not choices or not all(choices) or len(set(choices)) < len(choices):
        raise MiniclError("--choices takes different answers with commas between, or none.")
    return None if choices == ["none"] else choices


def use_run(folder: RunFolder, values: dict[str, Any], dist: Distributed) -> str | None:
    check_flags(values)
    if "predict" in values:
        source, target = Path(values["predict"]).expanduser(), Path(values["output"]).expanduser()
        dist.on_main(lambda: check_output(source, target, folder.path))
    decoding, choices, learner = (
        Decoding.among(values),
        choices_of(values),
        open_learner(folder, values),
    )
    task = values.get("task") or next(iter(as_list(values.get("tasks"))), None)
    if "export_peft" in values or "merge" in values:
        place = values.get("export_peft", values.get("merge", ""))
        (learner.merge if "merge" in values else learner.export_peft)(place, values.get("task"))
        log.info(f"Wrote {place}.")
        return None
    if "predict" in values:
        count = Predictor(learner, task, choices, decoding).label_file(source, target, values)
        log.info(f"Wrote {count:,} rows to {target}.")
        return None
    if "prompt" in values or "input" in values:
        return answer_one(Predictor(learner, task, choices, decoding), values)
    tasks = dist.on_main(lambda: tasks_to_score(folder, learner, values))
    scores = {task.name: learner.evaluate(task, **vars(decoding)) for task in tasks}
    if "json" in values:
        return json.dumps({"scores": scores, "ap": fmean(scores.values())})
    is_as_in_the_run = not values.keys() & {"data", "max_test", "metric"}
    return format_scores(
        scores, learner.results()["baselines"] if is_as_in_the_run and learner.tasks else None
    )


def answer_one(predictor: Predictor, values: dict[str, Any]) -> str:
    learner = predictor.learner
    example = (
        prompt_of(values["input"], predictor.recipe())
        if "input" in values
        else Example(values["prompt"], ("",))
    )
    (found,), gates = (
        predictor.predict([example]),
        learner.gates([example], task=predictor.named)[0].tolist(),
    )
    names = learner.tasks if len(gates) == len(learner.tasks) else ["all tasks"]
    shown = [f"{name} {gate:.3f}" for name, gate in zip(names, gates) if gate or len(gates) <= 20]
    log.info(f"gates: {', '.join(shown) or 'none'}\nconfidence: {found.confidence:.3g}")
    result = {
        "answer": found.text,
        "gates": gates,
        "task": found.task,
        "confidence": found.confidence,
    }
    return json.dumps(result) if "json" in values else found.text or ""


def open_learner(folder: RunFolder, values: dict[str, Any]) -> Learner:
    options = {name: values[name] for name in (*EVAL_SETTINGS, "after", "model") if name in values}
    if "merge" in values:
        options["precision"] = "fp32"
    if folder.has_run or not official_tasks(folder.path):
        learner = Learner.load(
            folder.path, method=own_method(folder, values), distributed=True, **options
        )
        manifest = learner.history.manifest
        if manifest.planned:
            done = len(manifest.tasks)
            warn(
                f"{folder.path} has finished {done} of {done + len(manifest.planned)} tasks. train.py resumes it."
            )
        return learner
    if "model" not in values:
        raise MiniclError(
            "An official checkpoint does not name its base model. Give --model, and perhaps --lora-alpha."
        )
    return Learner.load_official(folder.path, distributed=True, **options)


def own_method(folder: RunFolder, values: dict[str, Any]) -> Method | None:
    """Made as the run made it, unless flags say otherwise."""
    cls, stored = values.get("method"), folder.read()
    name = cls.__name__ if isinstance(cls, type) else cls
    if cls is not None and name != stored["method"]:
        raise MiniclError(f"{folder.path} was trained with {stored['method']}, not {name}.")
    if not isinstance(cls, type):
        return None
    known = stored["settings"] | stored.get("method_options", {}) | values
    return build_method(
        cls, {name: known[name] for name in keywords_of(cls) if known.get(name) is not None}
    )


def tasks_to_score(folder: RunFolder, learner: Learner, values: dict[str, Any]) -> list[Task]:
    """The run's own test splits, or files read as the run read its own."""
    history, manifest = learner.history, learner.history.manifest
    every = [*manifest.tasks, *manifest.planned, *manifest.watched]
    records = {record.name: record for record in every if history.get_json(record.test)}
    learned = [task.name for task in manifest.tasks or manifest.planned]
    names = as_list(values.get("tasks")) or [
        name for name in learned if "data" in values or name in records
    ]
    if not names:
        raise MiniclError(
            f"{folder.path} holds no test data. Give --data and --tasks, or ask with --prompt."
        )
    data, tasks = Path(values["data"]).expanduser() if "data" in values else None, list[Task]()
    for name in names:
        index = match_name(name, list(records))
        record = None if index is None else list(records.values())[index]
        reading = (
            (manifest.run or {})
            | {"rules": RULES}
            | (record.description["options"] if record else {})
        )
        if values.keys() & {"instruction", "no_instruction"}:
            reading |= {"instruction": None, "no_instruction": False}
        options = data_options(
            reading | {key: value for key, value in values.items() if key != "seed"}
        )
        if record and not data:
            if given := values.keys() & READING_FLAGS:
                raise MiniclError(
                    f"{flag(min(given))} needs --data: the run keeps its test prompts as they were."
                )
            task = history.task(record)
            task.options = options
            cut_down(task, options)
        else:
            task = open_task(name, data, options, need_train=False)
            record = records.get(task.name)
            if record and (record.fingerprints or {}).get("held_out"):
                warn(
                    f"Task {task.name!r} is scored on the whole file, which may hold what the run trained on."
                )
            if options.max_test == len(task.test) and "max_test" not in values:
                log.info(
                    f"Task {task.name!r} is scored on {options.max_test} examples, the run's --max-test."
                )
        task.metric = values.get("metric") or (
            record.description["metric"] if record else task.metric
        )
        if any(task.name == other.name for other in tasks):
            raise MiniclError(f"Two tasks are named {task.name!r}. Rename a file or a folder.")
        tasks.append(task)
    return tasks
