"""The architectures, by the `model_type` of a config.json."""

from typing import Any

from .families import MT5, Gemma3, Mistral, Qwen2, Qwen3, SmolLM3
from .llama import LLaMA
from .t5 import T5

ARCHITECTURES: dict[str, Any] = {
    "t5": T5,
    "mt5": MT5,
    "llama": LLaMA,
    "mistral": Mistral,
    "ministral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "smollm3": SmolLM3,
    "gemma3_text": Gemma3,
}
