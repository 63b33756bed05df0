"""Refuse flags of eval.py that contradict the command, and warn about those with no effect."""

from collections.abc import Mapping
from typing import Any

from ..core.messages import MiniclError
from ..core.utils.options import as_list, flag, names_of, warn_no_effect
from ..experiment.plan import READING
from ..experiment.predict import FILE_OPTIONS
from ..experiment.rescore import PROMPT_FLAGS
from ..settings import Decoding

ANSWERING = ("prompt", "input", "predict")
EXPORTING = ("export_peft", "merge")
COMPARING = {"runs", "format", "json", "by_order", "plot", "cost", "versus"}
DECODING = names_of(Decoding)


def action_of(values: Mapping[str, Any]) -> str:
    """Return what the command does: "compare", "score", or the name of the flag that says so."""
    if len(values["runs"]) > 1 or values.keys() & COMPARING - {"runs", "json"}:
        return "compare"
    return next((name for name in (*ANSWERING, *EXPORTING) if name in values), "score")


def refuse_contradictions(action: str, values: Mapping[str, Any]) -> None:
    if action == "compare":
        if others := values.keys() - COMPARING:
            raise MiniclError(
                f"{flag(min(others))} is for one run. A comparison reads the runs' saved scores."
            )
        return
    scoring_only = {"data", "one_reference", *PROMPT_FLAGS}
    if action == "predict":
        scoring_only.remove("input_field")
    if action != "score" and (refused := values.keys() & scoring_only):
        reason = "The run knows its own template"
        if action == "prompt":
            reason = "--prompt takes the whole prompt, as it is"
        raise MiniclError(f"{flag(min(refused))} is for scoring files. {reason}.")
    if ("predict" in values) != ("output" in values):
        raise MiniclError("--predict IN and --output OUT go together.")
    if "choices" in values and action not in ANSWERING:
        raise MiniclError(
            "--choices goes with --predict, --input or --prompt. "
            "Scores always come from free answers."
        )
    if "min_confidence" in values and action not in ANSWERING:
        raise MiniclError("--min-confidence goes with --predict, --input or --prompt.")
    named = {*as_list(values.get("task")), *as_list(values.get("tasks"))}
    if action in ANSWERING and len(named) > 1:
        raise MiniclError(f"{flag(action)} uses one task. Name it with --task, and drop --tasks.")


def warn_about_flags(action: str, values: Mapping[str, Any]) -> None:
    if action == "compare":
        if "json" in values and values.get("format") != "json":
            warn_no_effect(values, ["format"], "with --json")
        return
    idle = {"max_train", "labels"} if action == "score" else set(READING)
    if action == "predict":
        idle = idle - set(FILE_OPTIONS) | {"json"}
    elif action in EXPORTING:
        idle |= {*DECODING, "json", "tasks", "token_budget", "reject_margin", "precision"}
    warn_no_effect(values, idle, "when scoring" if action == "score" else f"with {flag(action)}")
    if action in ("prompt", "input"):
        warn_no_effect(values, ("batch_size", "token_budget"), "on a single prompt")
    if action in ANSWERING and values.keys() & {"task", "tasks"}:
        warn_no_effect(values, ["reject_margin"], "when --task chooses the branch")
    if action not in EXPORTING and not Decoding.among(values).temperature:
        warn_no_effect(values, ("seed", "top_k", "top_p"), "without sampling (--temperature)")


def warn_about_ranking(values: Mapping[str, Any]) -> None:
    reason = "when the answer is chosen among labels. For a free answer, give --choices none"
    warn_no_effect(values, [*DECODING, "max_target_length"], reason)
