"""The files that people and other tools read. Each follows from the manifest, so a lost one is written again."""

import json
import platform
from collections.abc import Sequence
from importlib.metadata import version

import torch

from ..checkpoint.folder import FORMAT, PREDICTIONS, RESULTS, Manifest, RunFolder
from ..data.task import Task
from ..engine.network import Network
from ..evaluation.matrix import summarize
from ..evaluation.report import write_report
from ..metrics.scores import score
from ..training.privacy import total_budget
from ..utils.files import write_file, write_json
from ..version import __version__


def versions(network: Network) -> dict[str, str]:
    device = torch.cuda.get_device_name() if network.device.type == "cuda" else "cpu"
    packages = {name: version(name) for name in ("sentencepiece", "safetensors", "numpy")}
    ours = {"minicl": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return ours | packages | {"device": f"{network.dist.size} x {device}", "precision": network.precision}


def write_outputs(folder: RunFolder, manifest: Manifest, tasks: Sequence[Task]) -> None:
    run = manifest["run"]
    entries = run["tasks"][: len(run["matrix"])]
    untrained, is_private = [entry["untrained"] for entry in entries], any(manifest["privacy"])
    data = None if is_private else {entry["name"]: entry["fingerprints"] for entry in entries}
    results = {
        "format": FORMAT,
        "method": manifest["method"],
        "model": manifest["model"],
        "tasks": [entry["name"] for entry in entries],
        "complete": len(entries) == len(run["tasks"]) and None not in run["matrix"][-1],
        "metrics": [entry["metric"] for entry in entries],
        "matrix": run["matrix"],
        **summarize(run["matrix"]),
        "untrained": untrained if any(value is not None for value in untrained) else None,
        "gates": run["gates"] if any(run["gates"]) else None,
        "settings": run["settings"],
        "versions": run["versions"],
        "fingerprints": {"model": manifest["model_fingerprint"], "data": data},
    }
    if is_private:
        results |= {"privacy": manifest["privacy"], "privacy_total": total_budget(manifest["privacy"])}
    lines = [
        {"task": task.name, "prompt": example.prompt, "references": example.answers, "prediction": answer}
        | {"score": score(task.metric, answer, example.answers)}
        for task, answers in zip(tasks, folder.get_json(run["answers"]))
        for example, answer in zip(task.test, answers or [])
    ]
    write_file(folder.path / PREDICTIONS, "".join(json.dumps(line) + "\n" for line in lines))
    write_json(folder.path / RESULTS, results)
    write_report(folder.path)
