"""What two runs must have in common to be averaged, and how to say where they differ."""

from collections.abc import Sequence
from functools import cache
from itertools import combinations
from typing import Any

from ..core.methods.registry import OPTIONS
from ..data.options import DataOptions
from ..settings import Settings
from ..settings import TaskTraining as Training
from .results import Results
from .text import format_setting

UNCOMPARED_SETTINGS = {
    # These are compared separately, or through their effect, such as the data's fingerprint.
    "seed", "method", "model", "tasks", "order", "data", "validate",
    # These affect only where and how fast a run goes.
    "out", "overwrite", "save_every", "device", "shard", "compile", "grad_checkpointing",
    "token_budget",
}  # fmt: skip
# The settings that make a split a random sample, whose contents depend on the seed.
SEEDED_BY = {"train": ("max_train",), "test": ("max_test", "preset")}
# Other settings may differ on purpose. These change what a score measures.
OF_SCORING = {"max_test", "answer_after", "one_reference", "data_seed"}
# A difference in one of these explains a difference in a split's fingerprint.
WORDING = ("template", "instruction", "no_instruction")
SHAPED_BY = {"train": (*WORDING, "max_train"), "test": WORDING}


@cache
def default_settings() -> dict[str, Any]:
    plan_defaults = {"score": "all", "preset": None, "data_seed": None}
    return DataOptions().saved() | Settings().saved() | Training().saved() | plan_defaults


def differing_data(
    first: Results, second: Results, splits: Sequence[str] = ("train", "test")
) -> set[str]:
    """Return the tasks whose examples differ between two runs, other than because of the seed."""
    first_data = first["fingerprints"].get("data") or {}
    second_data = second["fingerprints"].get("data") or {}
    seeds_differ = first["settings"].get("seed") != second["settings"].get("seed")

    def is_sampled(split: str) -> bool:
        return any(run["settings"].get(key) for run in (first, second) for key in SEEDED_BY[split])

    def is_explained(split: str) -> bool:
        values = [
            [run["settings"].get(x) or None for x in SHAPED_BY[split]] for run in (first, second)
        ]
        return values[0] != values[1] or first["split"] != second["split"]

    tasks = set()
    for task in first_data.keys() & second_data.keys():
        one, other = first_data[task], second_data[task]
        comparable = [split for split in splits if one.get(split) and other.get(split)]
        changed = [split for split in comparable if one[split] != other[split]]
        changed = [split for split in changed if not is_explained(split)]
        if seeds_differ:
            # Holding out a test split changes both splits. If a run does not record whether it
            # held one out, assume that it did when both changed.
            if all(data.get("held_out", len(changed) == 2) for data in (one, other)):
                continue
            changed = [split for split in changed if not is_sampled(split)]
        if changed:
            tasks.add(task)
    return tasks


def task_overrides(run: Results) -> dict[str, Any]:
    overrides = {}
    for task, values in run["task_settings"].items():
        for key, value in values.items():
            overrides[f"{key} of {task}"] = value
    return overrides


def model_names(runs: list[Results]) -> list[str]:
    """Return a name for each run's model, such that equal names mean equal weights.

    One model may have several paths, and one path may have held several models.
    """
    digests = [str(run["fingerprints"].get("model") or run["model"]) for run in runs]
    names: dict[str, str] = {}
    for digest, run in zip(digests, runs):
        names.setdefault(digest, run["model"])
    if len(set(names.values())) < len(names):
        return [f"{names[digest]}@{digest[:8]}" for digest in digests]
    return [names[digest] for digest in digests]


def run_traits(runs: list[Results]) -> list[dict[str, Any]]:
    """Return each run's traits: all that must match for comparable scores, apart from the data."""
    keys = sorted({key for run in runs for key in run["settings"]} - UNCOMPARED_SETTINGS)
    # A run that predates a setting had that setting's default.
    defaults = default_settings() | {"rules": 1}
    overrides = [task_overrides(run) for run in runs]
    override_keys = sorted({key for own in overrides for key in own if not key.startswith("seed ")})

    all_traits = []
    for run, own, model in zip(runs, overrides, model_names(runs)):
        traits = {key: run["settings"].get(key, defaults.get(key)) for key in keys}
        traits |= {key: own.get(key, "as the run") for key in override_keys}
        traits["model"] = model
        traits |= {key: run[key] for key in ("tasks", "metrics", "complete", "split")}
        traits["updates"] = len(run["stages"]) - len(set(run["stages"]))
        traits["code"] = run["fingerprints"].get("method")
        all_traits.append(traits)
    return all_traits


def distinct(values: Sequence[Any]) -> list[Any]:
    """Remove duplicates and keep the order. The values need not be hashable."""
    return [value for index, value in enumerate(values) if value not in values[:index]]


def differences(traits: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Return the distinct values of each trait that is not the same in all runs."""
    values = {key: distinct([each[key] for each in traits]) for key in traits[0]}
    return {key: seen for key, seen in values.items() if len(seen) > 1}


def differing_traits(runs: list[Results]) -> dict[str, list[Any]]:
    """Return the traits that differ. A method's options are compared only among its own runs."""
    traits = run_traits(runs)
    shared = {"model", "tasks", *default_settings()} - OPTIONS.keys()
    method_options = {key for run in runs for key in run["settings"]} - shared | {"code"}
    differing = {
        key: seen for key, seen in differences(traits).items() if key not in method_options
    }
    for method in distinct([run["method"] for run in runs]):
        same_method = [each for each, run in zip(traits, runs) if run["method"] == method]
        differing = differences(same_method) | differing
    return differing


def group_label(group: list[Results], groups: list[list[Results]]) -> str:
    """Return the method's name, with what distinguishes this group from the others."""
    method = group[0]["method"]
    traits = group[0]["traits"]
    siblings = [other for other in groups if other[0]["method"] == method]
    details, all_traits = [], [other[0]["traits"] for other in groups]
    among_siblings = differences([other[0]["traits"] for other in siblings])
    for key, values in differences(all_traits).items():
        is_shared = (
            key.partition(" of ")[0] in {"model", "updates", *default_settings()} - OPTIONS.keys()
        )
        is_usual = 2 * [each[key] for each in all_traits].count(traits[key]) > len(groups)
        if key not in among_siblings and (is_usual or not is_shared):
            continue
        if key == "tasks":
            details.append(f"sequence {values.index(traits[key]) + 1}: {len(traits[key])} tasks")
        elif key == "metrics":
            if all(other[0]["tasks"] == traits["tasks"] for other in siblings):
                details.append(f"metrics {values.index(traits[key]) + 1}")
        elif key not in ("complete", "split"):
            details.append(f"{key}={format_setting(traits[key])}")
    same_traits = [other for other in siblings if other[0]["traits"] == traits]
    if len(same_traits) > 1:  # these differ only in their data
        details.append(f"data {same_traits.index(group) + 1}")
    if not traits["complete"]:
        details.append("unfinished")
    return f"{method} ({', '.join(details)})" if details else method


def describe_differences(runs: list[Results]) -> list[str]:
    """Return a phrase for each difference that makes the runs incomparable."""
    differing = differing_traits(runs)
    differing.pop("complete", None)  # unfinished runs get a note of their own
    differing.pop("metrics", None)  # compared task by task below
    causes = ["splits, validation and test"] if differing.pop("split", None) else []
    if differing.pop("code", None):
        causes.append("versions of a method's code, or one did not record it")
    if models := differing.pop("model", None):
        causes.append(f"models ({', '.join(models)})")
    if sequences := differing.pop("tasks", None):
        same_tasks = len(distinct([sorted(tasks) for tasks in sequences])) == 1
        causes.append("task orders" if same_tasks else "tasks")

    metrics: dict[str, set[str]] = {}
    for run in runs:
        for task, metric in zip(run["tasks"], run["metrics"]):
            metrics.setdefault(task, set()).add(metric)
    other_metrics = [task for task, names in metrics.items() if len(names) > 1]
    if other_metrics:
        causes.append(f"metrics for {', '.join(sorted(other_metrics))}")

    other_data: set[str] = set()
    for first, second in combinations(runs, 2):
        other_data |= differing_data(first, second)
    if other_data:
        causes.append(f"data for {', '.join(sorted(other_data))}")

    if differing.pop("rules", None):
        causes.append("rules of reading and scoring, since one was begun by an earlier minicl")
    differing = {key: seen for key, seen in differing.items() if key in OF_SCORING}
    if differing:
        named = [f"{key}: {' / '.join(map(format_setting, differing[key]))}" for key in differing]
        causes.append(f"settings ({'; '.join(named)})")
    return causes
