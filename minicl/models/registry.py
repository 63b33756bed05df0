"""The architectures, by the `model_type` of a config.json."""

from typing import Any

from .llama import LLaMA, Mistral, Qwen2, Qwen3
from .t5 import T5

ARCHITECTURES: dict[str, Any] = {
    "t5": T5,
    "llama": LLaMA,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}
