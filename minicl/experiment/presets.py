"""Published settings, and our best. Each preset gives those of the run, and those of each task."""

from collections.abc import Sequence
from typing import Any

from ..data.benchmarks import TRACE
from ..data.task import Task
from ..messages import MiniclError

Values = dict[str, Any]
OLORA6_LAMBDAS = {
    "lambda1": [0, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 5, 5, 5, 5, 5, 5],
    "lambda2": [0, 0, 0, 0, 0.1, 0.1, 0.3, 0, 0.1, 0, 0, 0.1, 0, 0.1, 0.3],
}


def paper_settings(is_t5: bool, layouts: set[str | None]) -> dict[str, Any]:
    """The GainLoRA paper's settings for a backbone and a benchmark."""
    common = {
        "lora_alpha": 32,
        "batch_size": 32,
        "max_target_length": 50,
        "select": "best",
        "dev_every": 5,
    }
    common |= {"trust_dev": True}
    if layouts == {"superni"} and is_t5:
        return common | {"lora_rank": 4, "lr": 3e-4, "epochs": 100, "max_source_length": 512}
    if layouts == {"superni"}:
        return common | {"lora_rank": 4, "lr": 5e-5, "epochs": 50, "max_source_length": 1024}
    if layouts <= {"long_sequence", "olora"} and is_t5:
        return common | {"lora_rank": 8, "lr": 3e-4, "epochs": 10, "max_source_length": 512}
    raise MiniclError(
        "--preset paper has settings for T5 on SuperNI or Long Sequence, and for LLaMA on SuperNI. "
        "This model and these tasks are none of those: drop the preset and give --epochs, --lr and so on."
    )


def paper(
    is_t5: bool, tasks: Sequence[Task], order: str | None, are_added: bool
) -> tuple[Values, list[Values]]:
    return paper_settings(is_t5, {task.layout for task in tasks}), []


def olora(
    is_t5: bool, tasks: Sequence[Task], order: str | None, are_added: bool
) -> tuple[Values, list[Values]]:
    run: Values = {
        "lora_rank": 8,
        "lora_alpha": 32,
        "lora_dropout": 0.1,
        "epochs": 1,
        "batch_size": 64,
    }
    run |= {"lr": 1e-3 if is_t5 else 1e-4, "max_source_length": 512, "max_target_length": 50}
    return run | (OLORA6_LAMBDAS if order == "olora6" else {}), [] if is_t5 or are_added else [
        {"lr": 1e-3}
    ]


def trace(
    is_t5: bool, tasks: Sequence[Task], order: str | None, are_added: bool
) -> tuple[Values, list[Values]]:
    run: Values = {
        "lora_rank": 8,
        "lora_alpha": 32,
        "lora_dropout": 0.1,
        "lr": 1e-4,
        "batch_size": 32,
        "chat": "off",
    }
    run |= {"max_source_length": 1024, "max_target_length": 512}
    return run, [{"epochs": TRACE[task.name][0]} if task.name in TRACE else {} for task in tasks]


def strong(
    is_t5: bool, tasks: Sequence[Task], order: str | None, are_added: bool
) -> tuple[Values, list[Values]]:
    return {"targets": "all-linear", "schedule": "linear"}, []


PRESETS = {"paper": paper, "olora": olora, "trace": trace, "strong": strong}
