"""The `train`, `eval` and `serve` commands."""

import csv
import json
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

from ..core.distributed import Distributed
from ..core.messages import MiniclError, UpdateRejected, log, warn
from ..core.methods import Method
from ..core.utils.options import as_list, flag, warn_no_effect
from ..data.example import Example
from ..evaluation.compare import compare_runs
from ..evaluation.matrix import format_scores
from ..evaluation.plot import write_plot
from ..evaluation.text import as_text
from ..experiment.predict import Choices, Predictor, check_output, refuse_run_files
from ..experiment.preview import preview_run
from ..experiment.rescore import tasks_to_score
from ..experiment.run import Run
from ..experiment.setup import build_own_method, set_up
from ..learner import Learner
from ..settings import Decoding
from ..store.folder import REPORT, RunFolder
from ..store.history import History
from ..store.official import official_tasks
from . import checks
from .flags import EVAL_SETTINGS

Values = dict[str, Any]
MOST_GATES_SHOWN = 20


def show(text: str, dist: Distributed) -> None:
    if dist.is_main:
        print(as_text(text, sys.stdout.encoding))


def train(values: Values, dist: Distributed) -> None:
    with ExitStack() as stack:
        setup = set_up(values, dist, stack)
        command = Run(setup, stack)
        try:
            command.execute()
        except UpdateRejected as error:
            if setup.plan.json:
                show(json.dumps(error.summary), dist)
            raise
    if setup.plan.dry_run:
        for text in preview_run(setup):
            show(text, dist)
        log.info("All checks passed. Nothing was written.")
        return
    if setup.plan.json:
        show(json.dumps(command.summary()), dist)
    message, report = f"The run is in {setup.folder.path}.", setup.folder.path / REPORT
    if report.exists():
        message += f" Open {report} to look at it."
    log.info(message)


def evaluate(values: Values, dist: Distributed) -> None:
    action = checks.action_of(values)
    checks.refuse_contradictions(action, values)
    checks.warn_about_flags(action, values)
    if action == "compare":
        compare(values, dist)
    elif action == "score":
        score(values, dist)
    elif action == "predict":
        predict(values, dist)
    elif action in checks.EXPORTING:
        export(action, values)
    else:
        answer_one(values, dist)


def serve(values: Values, dist: Distributed) -> None:
    from .. import serving  # a copy of the package may leave it out

    if dist.size > 1:
        raise MiniclError("serve runs in one process. To use several GPUs, give --upstream.")
    if "upstream" in values:
        idle = ("batch_size", "precision", "device", "token_budget", "cuda_graphs", "no_triton")
        warn_no_effect(values, idle, "with --upstream, which runs the model")
    (run,) = values.pop("runs")
    serving.serve(run, **values | {"method": own_method(RunFolder(run), values)})


def compare(values: Values, dist: Distributed) -> None:
    form = "json" if "json" in values else values.get("format", "text")
    extras = "by_order" in values, "cost" in values, values.get("versus")
    table = compare_runs(values["runs"], form, *extras)
    if "plot" in values:
        dist.on_main(lambda: write_plot(values["runs"], Path(values["plot"]).expanduser()))
    show(table, dist)


def score(values: Values, dist: Distributed) -> None:
    decoding, learner = Decoding.among(values), open_learner(values)
    tasks, stored = dist.on_main(lambda: tasks_to_score(learner.history, values))
    scores = {task.name: learner.evaluate(task, **vars(decoding)) for task in tasks}
    split = {"split": "dev"} if any(task.options.validate for task in tasks) else {}
    if split:
        log.info("These scores are on validation data, since the run was trained with --validate.")
    if "json" in values:
        show(json.dumps({"scores": scores, "ap": fmean(scores.values())} | split), dist)
        return
    baselines = {}  # they hold only for the run's own test splits and metrics
    if not values.keys() & {"max_test", "metric", "answer_after"}:
        records = learner.history.manifest.tasks
        baselines = {x.name: x.baseline for x in records if x.baseline and x.name in stored}
    show(format_scores(scores, baselines), dist)


def predict(values: Values, dist: Distributed) -> None:
    source, target = Path(values["predict"]).expanduser(), Path(values["output"]).expanduser()
    dist.on_main(lambda: check_output(source, target, RunFolder(values["runs"][0]).path))
    count = open_predictor(values).label_file(source, target, values)
    log.info(f"Wrote {count:,} rows to {target}.")


def export(action: str, values: Values) -> None:
    place = values[action]
    refuse_run_files(flag(action), Path(place).expanduser(), RunFolder(values["runs"][0]).path)
    if action == "merge":
        open_learner(values | {"precision": "fp32"}).merge(place, values.get("task"))
    else:
        open_learner(values).export_peft(place, values.get("task"))
    log.info(f"Wrote {place}.")


def answer_one(values: Values, dist: Distributed) -> None:
    predictor = open_predictor(values)
    if "input" in values:
        example = predictor.recipe().prompt_from_text(values["input"])
    else:
        example = Example(values["prompt"], ("",))
    (found,) = predictor.predict([example])

    learner = predictor.learner
    gates = learner.gates([example], task=predictor.named)[0].tolist()
    names = learner.tasks if len(gates) == len(learner.tasks) else ["all tasks"]
    shows_zeros = len(gates) <= MOST_GATES_SHOWN
    shown = [f"{name} {gate:.3f}" for name, gate in zip(names, gates) if gate or shows_zeros]
    log.info(f"gates: {', '.join(shown) or 'none'}\nconfidence: {found.confidence:.3g}")
    if found.text is None:
        log.info("The confidence is below --min-confidence, so there is no answer.")
    result = {
        "answer": found.text,
        "gates": gates,
        "task": found.task,
        "confidence": found.confidence,
    }
    show(json.dumps(result) if "json" in values else found.text or "", dist)


def open_predictor(values: Values) -> Predictor:
    decoding, choices = Decoding.among(values), choices_of(values)
    task = values.get("task") or next(iter(as_list(values.get("tasks"))), None)
    predictor = Predictor(
        open_learner(values), task, choices, decoding, values.get("min_confidence")
    )
    candidates = list(predictor.definitions) if predictor.is_routed else [predictor.named]
    if candidates and all(map(predictor.labels, candidates)):
        checks.warn_about_ranking(values)
    return predictor


def choices_of(values: Values) -> Choices:
    if "choices" not in values:
        return None if "prompt" in values else "own"
    row = next(csv.reader([values["choices"]], skipinitialspace=True), [])
    choices = [choice.strip() for choice in row]
    if not choices or not all(choices) or len(set(choices)) < len(choices):
        raise MiniclError("--choices takes different answers with commas between, or none.")
    return None if choices == ["none"] else choices


def open_learner(values: Values) -> Learner:
    folder = RunFolder(values["runs"][0])
    options = {name: values[name] for name in (*EVAL_SETTINGS, "after", "model") if name in values}
    if not folder.has_run and official_tasks(folder.path):
        if "model" not in values:
            raise MiniclError(
                "An official checkpoint does not name its base model. "
                "Give --model, and perhaps --lora-alpha."
            )
        return Learner.load_official(folder.path, distributed=True, **options)

    method = own_method(folder, values)
    learner = Learner.load(folder.path, method=method, distributed=True, **options)
    manifest = learner.history.manifest
    if manifest.planned:
        done = len(manifest.tasks)
        total = done + len(manifest.planned)
        warn(f"{folder.path} has finished {done} of {total} tasks. train.py resumes it.")
    if manifest.stages_to_rebuild:
        warn(f"{folder.path} is only partly rebuilt. Repeat that command to finish it.")
    return learner


def own_method(folder: RunFolder, values: Values) -> Method | None:
    method = values.get("method")
    if method is None:
        return None
    manifest = History.read(folder).manifest
    name = method.__name__ if isinstance(method, type) else method
    if name != manifest.method:
        raise MiniclError(f"{folder.path} was trained with {manifest.method}, not {name}.")
    return build_own_method(method, values, manifest) if isinstance(method, type) else None
