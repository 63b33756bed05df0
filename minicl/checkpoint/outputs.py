"""The files that people and other tools read. Each follows from the checkpoint, so a lost one is written again."""

import json
from typing import Any

from ..evaluation.compare import default_settings
from ..evaluation.matrix import Results, forward_transfer, summarize
from ..evaluation.report import write_report
from ..training.privacy import total_budget
from ..utils.files import write_file, write_json
from .folder import LOG, PREDICTIONS, REPORT, RESULTS, RunFolder
from .history import History
from .manifest import FORMAT, Manifest


def score_rows(manifest: Manifest) -> tuple[list[int], list[dict[str, float]]]:
    """For each row of the matrix, the task that was trained, and the scores. `joint` has a row for each task."""
    names = [task.name for task in manifest.tasks]
    trained, rows = list[int](), list[dict[str, float]]()
    for stage in manifest.stages:
        trained += [names.index(name) for name in stage.tasks]
        rows += [{}] * (len(stage.tasks) - 1) + [stage.scores]
    return trained, rows


def make_results(history: History) -> Results:
    manifest = history.manifest
    tasks, names = manifest.tasks, [task.name for task in manifest.tasks]
    trained, rows = score_rows(manifest)
    matrix = [
        [row.get(name) for name in names[: max(trained[: place + 1]) + 1]]
        for place, row in enumerate(rows)
    ]
    privacy = [stage.privacy for stage in manifest.stages]
    untrained = [task.untrained for task in tasks]
    newest = history.get_json(manifest.answers, {})
    gates = [newest[name][1] if name in newest else None for name in names]
    settings = manifest.settings | (manifest.run or {})
    settings |= {
        f"method.{name}" if name in settings else name: x
        for name, x in manifest.method_options.items()
    }
    is_scored = all(task.name in rows[-1] or not history.get_json(task.test) for task in tasks)
    results: Results = {
        "format": FORMAT,
        "method": manifest.method,
        "model": manifest.model,
        "tasks": names,
        "complete": is_scored and not manifest.planned and not manifest.progress,
        "metrics": [task.description["metric"] for task in tasks],
        "matrix": matrix,
        "stages": trained,
        **(summarize(matrix, trained) if matrix else dict.fromkeys(("ap", "ft", "bwt"))),
        "untrained": untrained if any(value is not None for value in untrained) else None,
        "baselines": {
            task.name: task.description["baseline"]
            for task in tasks
            if task.description.get("baseline")
        },
        "gates": gates if any(gates) else None,
        "settings": settings,
        "task_settings": own_settings(manifest, settings),
        "versions": manifest.versions,
        "fingerprints": {
            "model": manifest.model_fingerprint,
            "data": None
            if any(privacy)
            else {task.name: task.fingerprints or {} for task in tasks},
        },
    }
    if settings.get("score") == "full":
        results["ahead"] = [
            [row.get(name) if index >= len(known) else None for index, name in enumerate(names)]
            for row, known in zip(rows, matrix)
        ]
        results["fwt"] = forward_transfer(results["ahead"], untrained, trained)
    if manifest.watched:
        results["watched"] = {
            task.name: [task.untrained, *(row.get(task.name) for row in rows)]
            for task in manifest.watched
        }
    if any(privacy):
        results |= {"privacy": privacy, "privacy_total": total_budget(privacy)}
    return results


def own_settings(manifest: Manifest, settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Where a task, or a stage of more data, was not read or trained as the run's settings say."""
    found = {task.name: task.description["options"] | task.settings for task in manifest.tasks}
    seen: set[str] = set()
    for number, stage in enumerate(manifest.stages, 1):
        if stage.name in seen:
            found[f"{stage.name} (stage {number})"] = stage.settings
        seen.add(stage.name)
    defaults = default_settings() | settings
    own = {
        name: {key: x for key, x in values.items() if x != defaults.get(key)}
        for name, values in found.items()
    }
    return {name: values for name, values in own.items() if values}


def write_log(folder: RunFolder, history: History) -> None:
    records = [
        record
        for stage in history.manifest.begun_stages
        for record in history.get_json(stage.log, [])
    ]
    write_file(folder.path / LOG, "".join(json.dumps(record) + "\n" for record in records))


def write_outputs(folder: RunFolder, history: History) -> None:
    """`results.json` comes last, so that it shows whether the others are up to date."""
    manifest = history.manifest
    write_log(folder, history)
    if not manifest.stages:
        folder.remove_outputs((PREDICTIONS, REPORT, RESULTS))
        return
    newest, lines = history.get_json(manifest.answers, {}), []
    for record in manifest.tasks:
        task = history.task(record)
        for example, answer in zip(task.test, newest[task.name][0] if task.name in newest else []):
            line = {
                "task": task.name,
                "prompt": example.prompt,
                "references": example.answers,
                "prediction": answer,
            }
            lines.append(json.dumps(line | {"score": task.score(example, answer)}) + "\n")
    write_file(folder.path / PREDICTIONS, "".join(lines))
    results = make_results(history)
    write_report(folder.path, results)
    write_json(folder.path / RESULTS, results)
