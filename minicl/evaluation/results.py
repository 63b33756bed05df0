"""Read and check a run's `results.json`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..core.messages import MiniclError
from ..core.utils.files import read_json
from .tables import FIGURES

Results = dict[str, Any]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def read_results(folder: Path) -> Results:
    path = Path(folder) / "results.json"
    if not path.exists():
        raise MiniclError(
            f"Cannot read {path}: there is none. "
            "train.py writes it after each task, and on resuming."
        )
    return validate_results(read_json(path), path)


def validate_results(results: Results, path: Path) -> Results:
    """Check the fields that comparisons and reports use. Return a copy with defaults filled in."""
    run = dict(results)
    if run.get("format", 1) not in (1, 2):
        raise MiniclError(
            f"{path} has format {run['format']!r:.20}, and this minicl reads 1 and 2. "
            "Upgrade minicl."
        )
    defaults: Results = {
        "complete": True,
        "metrics": [],
        "untrained": [],
        "gates": [],
        "settings": {},
        "task_settings": {},
        "versions": {},
        "fingerprints": {},
        "deliveries": {},
        "labels": {},
        "drift": [],
        "split": "test",
        "cost": {},
        "stages": [],
    }
    for key, default in defaults.items():
        if run.get(key) is None:
            run[key] = default

    def is_score(value: Any) -> bool:
        return value is None or is_number(value)

    def is_list_of(items: Any, check: Callable[[Any], bool]) -> bool:
        return isinstance(items, list) and all(map(check, items))

    def is_scores(row: Any) -> bool:
        return is_list_of(row, is_score)

    def is_names(names: Any) -> bool:
        return is_list_of(names, lambda name: isinstance(name, str))

    def is_matrix(rows: Any) -> bool:
        return is_list_of(rows, is_scores) and len(rows) >= len(run["tasks"]) and all(rows)

    def is_dict_of_dicts(value: Any) -> bool:
        return isinstance(value, dict) and all(isinstance(item, dict) for item in value.values())

    def is_fingerprints(value: Any) -> bool:
        return isinstance(value, dict) and is_dict_of_dicts(value.get("data") or {})

    checks: dict[str, Callable[[Any], bool]] = {
        "method": lambda value: isinstance(value, str),
        "model": lambda value: isinstance(value, str),
        "tasks": is_names,
        "metrics": is_names,
        "settings": lambda value: isinstance(value, dict),
        "versions": lambda value: isinstance(value, dict),
        **dict.fromkeys(FIGURES, is_score),
        "task_settings": is_dict_of_dicts,
        "complete": lambda value: isinstance(value, bool),
        "untrained": is_scores,
        "drift": is_scores,
        "gates": lambda rows: is_list_of(rows, lambda row: row is None or is_scores(row)),
        "matrix": is_matrix,
        "fingerprints": is_fingerprints,
        "deliveries": lambda value: isinstance(value, dict),
        "labels": is_dict_of_dicts,
        "split": lambda value: value in ("test", "dev"),
        "cost": lambda value: isinstance(value, dict) and all(map(is_score, value.values())),
        "stages": lambda value: is_list_of(value, lambda x: x in range(len(run["tasks"]))),
    }
    for key, check in checks.items():
        if key not in run or not check(run[key]):
            raise MiniclError(
                f"{path} is damaged: {key!r} is missing or malformed. Restore it from a copy."
            )
    return run
