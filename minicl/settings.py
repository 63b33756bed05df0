"""Every setting, with its default, its limits and its help. Each is a keyword in Python and a flag of the same name."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from .messages import MiniclError
from .methods.registry import OPTIONS
from .methods.settings import AdapterSettings
from .utils.options import (
    BELOW_ONE,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    TWO_OR_MORE,
    Options,
    option,
    within,
)

RULES = 2  # of reading, tokenising and scoring. A task keeps those that it was learned under.
LONGEST_ANSWER = 32_768
CHAT = ("auto", "on", "off")


@dataclass(frozen=True)
class Settings(AdapterSettings):
    """A `Learner`. What is marked `per_task` is a default, and `learn` may be given another value."""

    max_source_length: int = option(512, int, "tokens of a prompt", TWO_OR_MORE, per_task=True)
    max_target_length: int = option(
        50, int, "tokens of an answer", within(2, LONGEST_ANSWER), per_task=True
    )
    special_tokens: bool = option(
        False, bool, "read text that spells a special token as that token", per_task=True
    )
    chat: str = option(
        "auto", str, "use the chat template; auto: for conversations", choices=CHAT, per_task=True
    )
    rules: int = option(
        RULES, int, "the version of the rules of tokenising", hidden=True, per_task=True
    )
    quantize: str | None = option(None, str, "keep the frozen weights in 4 bits", choices=("nf4",))
    dropout: float | None = option(
        None, float, "overrides the backbone's dropout", BELOW_ONE, per_task=True
    )
    precision: str = option(
        "auto", str, "of the backbone's arithmetic", choices=("auto", "fp32", "bf16", "fp16")
    )
    device: str | None = option(
        None, str, "cpu, cuda or cuda:N (default: a GPU if there is one)", local=True
    )
    grad_checkpointing: bool = option(
        False, bool, "recompute activations to save memory", local=True
    )
    shard: bool = option(
        False, bool, "spread the backbone's weights over the processes", local=True
    )
    token_budget: int | None = option(
        None, int, "tokens per micro-batch (default: by device)", POSITIVE, local=True
    )
    compile: bool = option(
        False, bool, "compile the blocks for training, which takes minutes at first", local=True
    )
    cuda_graphs: bool = option(
        False, bool, "replay the decoding step as a CUDA graph (untried on GPUs)", local=True
    )
    flash_prefix: bool = option(
        False, bool, "flash attention after a shared prefix (untried on GPUs)", local=True
    )


@dataclass(frozen=True)
class Training(Options):
    """How one task is learned."""

    epochs: int = option(6, int, "passes over a task", POSITIVE)
    lr: float = option(
        1e-3, float, "learning rate", ("above 0 and at most 1e30", lambda value: 0 < value <= 1e30)
    )
    batch_size: int = option(8, int, "examples per optimiser step, over all processes", POSITIVE)
    optimizer: str = option(
        "adamw", str, "a new one for each task", choices=("adamw", "adafactor", "muon")
    )
    schedule: str = option(
        "constant", str, "the rate after warm-up", choices=("constant", "linear", "cosine")
    )
    warmup_steps: int = option(0, int, "steps over which the rate rises", NOT_NEGATIVE)
    max_grad_norm: float = option(
        1.0, float, "a longer gradient is scaled to this length", POSITIVE
    )
    select: str = option(
        "last", str, "keep a task's last weights, or the best on dev", choices=("last", "best")
    )
    dev_every: int = option(1, int, "epochs between dev scores, when selecting the best", POSITIVE)
    trust_dev: bool = option(
        False, bool, "select on dev even if it is a copy of test, as the papers do"
    )
    dp_epsilon: float | None = option(
        None, float, "train privately, with this budget per task", POSITIVE
    )
    dp_delta: float = option(
        1e-5, float, "the budget's delta", ("between 0 and 1", lambda value: 0 < value < 1)
    )
    dp_clip: float = option(
        1.0, float, "the longest gradient that one example may add", within(1e-12, 1_000_000)
    )


@dataclass(frozen=True)
class Decoding(Options):
    """How answers are generated."""

    max_new_tokens: int | None = option(
        None, int, "default: the target length", within(1, LONGEST_ANSWER)
    )
    num_beams: int = option(1, int, "above 1: beam search", within(1, 256))
    temperature: float | None = option(
        None, float, "above 0: sample (default: 1 with top-k or top-p)", NOT_NEGATIVE
    )
    top_k: int | None = option(None, int, "sample among this many tokens", POSITIVE)
    top_p: float | None = option(
        None, float, "sample among the tokens that hold this probability", SHARE
    )
    repetition_penalty: float = option(
        1.0, float, "above 1: discourage tokens already seen", POSITIVE
    )
    stop_ids: int | list[int] | None = option(
        None, int, "tokens that also end an answer", NOT_NEGATIVE, many=True
    )
    seed: int = option(0, int, "of sampling")
    batch_size: int | None = option(None, int, "prompts at a time (default: by memory)", POSITIVE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature is None and (self.top_k or self.top_p):
            object.__setattr__(self, "temperature", 1.0)
        if self.temperature and self.num_beams > 1:
            raise MiniclError(
                "Beam search does not sample. Give num_beams, or temperature, top_k and top_p."
            )


# What each task keeps for itself. Of `Settings`, the rest holds for a whole run.
PER_TASK = [
    entry.name
    for entry in fields(Settings)
    if entry.metadata.get("per_task") and entry.name not in OPTIONS
]
TASK_SETTINGS = [*PER_TASK, *(entry.name for entry in fields(Training))]


def task_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in TASK_SETTINGS if name in values}
