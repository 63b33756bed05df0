"""Earlier formats, read as the present one. A folder itself changes only when it is next written."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

from ..data.options import DataOptions
from ..settings import Training, task_settings
from .manifest import Manifest, Progress, Stage, TaskRecord

FORMAT_1_RULES = {"rules": 1, "chat": "off"}


def from_format_1(
    old: dict[str, Any],
    log: list[dict],
    get_json: Callable[[str], Any],
    put_json: Callable[[str, Any], str],
) -> Manifest:
    run, settings = old.get("run"), old["settings"]
    if old["has_own_method"]:  # a GainLoRA object had this width on every backbone
        settings = settings | {"gate_hidden": settings["gate_hidden"] or 100}
    base = {
        key: old[key]
        for key in ("model", "model_fingerprint", "model_files", "method", "has_own_method")
    }
    manifest = Manifest(**base, settings=settings, memory=old["state"]["memory"])
    own = (
        task_settings(Training().saved() | (run["settings"] if run else settings)) | FORMAT_1_RULES
    )
    manifest.stages = [
        Stage(name, [name], settings=own, privacy=privacy)
        for name, privacy in zip(old["tasks"], old["privacy"])
    ]
    if manifest.stages:
        manifest.stages[-1].weights = old["state"]["weights"]
    else:
        manifest.initial = old["state"]["weights"]
    if not run:  # saved from Python, with no data
        description = {"metric": "rouge_l", "layout": None, "options": DataOptions(rules=1).saved()}
        manifest.tasks = [
            TaskRecord(name, description, own, put_json("test", []))
            for name in dict.fromkeys(old["tasks"])
        ]
        return manifest

    manifest.run, manifest.versions = run["settings"], run["versions"]
    reading = DataOptions.among(run["settings"] | FORMAT_1_RULES).saved()
    records = []
    for entry in run["tasks"]:
        description = {"metric": entry["metric"], "layout": entry["layout"], "options": reading}
        kept = {key: entry.get(key) for key in ("test", "fingerprints", "asked_as", "untrained")}
        records.append(TaskRecord(entry["name"], description, own, **kept))
    names, learned = [record.name for record in records], len(run["matrix"])
    manifest.tasks, manifest.planned = records[:learned], records[learned:]
    is_joint = old["method"] == "joint"
    for stage, weights, row in zip(
        manifest.stages, run["snapshots"], run["matrix"][-1:] if is_joint else run["matrix"]
    ):
        stage.weights, stage.tasks = weights, names if is_joint else stage.tasks
        stage.scores = {name: score for name, score in zip(names, row) if score is not None}
    if run.get("answers"):
        newest = zip(names, get_json(run["answers"]), run["gates"])
        manifest.answers = put_json(
            "answers", {name: [answers, gates] for name, answers, gates in newest if answers}
        )
    if progress := run["progress"]:
        stage = Stage("joint", names) if is_joint else Stage(names[learned], [names[learned]])
        stage.settings, stage.weights = own, progress["state"]["weights"]
        manifest.progress = Progress(
            stage, progress["state"]["memory"], progress["trainer"], progress["position"]
        )

    logs = {
        name: list(lines)
        for name, lines in groupby(log[: run["log_lines"]], lambda line: line.get("task"))
    }
    for stage in manifest.begun_stages:
        stage.log, stage.log_lines = (
            put_json("log", logs.get(stage.name, [])),
            len(logs.get(stage.name, [])),
        )
    if (
        manifest.progress
    ):  # what the log should hold, so that lost lines of a private run are noticed
        manifest.progress.stage.log_lines += max(0, run["log_lines"] - len(log))
    return manifest
