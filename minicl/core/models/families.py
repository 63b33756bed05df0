"""The other model families, as their differences from T5 or LLaMA."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..messages import MiniclError
from .compiling import compilable
from .config import LLaMAConfig
from .layers import RMSNorm
from .llama import Block, LLaMA
from .rope import Rope
from .t5 import T5
from .tokens import Routing

FULL, SLIDING = "full_attention", "sliding_attention"  # the values in `layer_types`
NOT_IN_GEMMA = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
# Loading such a checkpoint directly as Gemma3ForCausalLM would give random weights.
SAVE_TEXT_MODEL = """\
from transformers import AutoModelForCausalLM, AutoTokenizer
whole = AutoModelForCausalLM.from_pretrained({source!r})
text = AutoModelForCausalLM.from_config(whole.config.text_config)
text.model, text.lm_head = whole.model.language_model, whole.lm_head
text.generation_config = whole.generation_config
text.save_pretrained("gemma3-text")
AutoTokenizer.from_pretrained({source!r}).save_pretrained("gemma3-text")"""


class MT5(T5):
    """T5 v1.1, whose outputs are never scaled: transformers 5 marks even an untied mT5 as tied."""

    defaults: ClassVar = T5.defaults | {"feed_forward_proj": "gated-gelu"}

    def __init__(self, values: dict[str, Any], has_own_head: bool) -> None:
        super().__init__(values | {"scale_decoder_outputs": False}, has_own_head)


class Mistral(LLaMA):
    """LLaMA with sliding-window attention in every layer, or in those of `layer_types`."""

    def config_overrides(self, values: dict[str, Any]) -> dict[str, Any]:
        window = values.get("sliding_window", 4096)
        sliding = sliding_layers(values, lambda layer: True)
        return {"windows": [window if slides else None for slides in sliding]}


class Qwen2(LLaMA):
    """LLaMA with biases on q, k and v, and optional sliding windows in the later layers."""

    def config_overrides(self, values: dict[str, Any]) -> dict[str, Any]:
        return {"qkv_bias": True, "attention_bias": False, "windows": qwen_windows(values)}


class Qwen3(LLaMA):
    """LLaMA with an RMSNorm over each head of q and k."""

    def config_overrides(self, values: dict[str, Any]) -> dict[str, Any]:
        return {
            "head_norms": True,
            "head_dim": values.get("head_dim", 128),
            "windows": qwen_windows(values),
        }


class SmolLM3(LLaMA):
    """LLaMA without RoPE in every fourth layer. Only those layers may get a window by default."""

    defaults: ClassVar = {
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        "max_position_embeddings": 32768,
        "no_rope_layer_interval": 4,
    }

    @staticmethod
    def uses_rope(values: dict[str, Any], layer: int) -> bool:
        if "no_rope_layers" not in values:
            return (layer + 1) % values["no_rope_layer_interval"] != 0
        if layer >= len(values["no_rope_layers"]):
            raise MiniclError("no_rope_layers must have an entry for each layer.")
        return bool(values["no_rope_layers"][layer])  # despite the name, 1 means RoPE

    def config_overrides(self, values: dict[str, Any]) -> dict[str, Any]:
        is_on = bool(values.get("use_sliding_window"))
        sliding = sliding_layers(values, lambda layer: is_on and not self.uses_rope(values, layer))
        return {"windows": [values.get("sliding_window") if slides else None for slides in sliding]}

    def layer_ropes(self, config: LLaMAConfig, values: dict[str, Any]) -> list[Rope]:
        ropes = super().layer_ropes(config, values)
        # A rotation by 0 changes nothing, and lets all blocks share one compiled graph.
        still = Rope(torch.zeros(config.head_dim // 2), ropes[0].context_length)
        return [rope if self.uses_rope(values, i) else still for i, rope in enumerate(ropes)]


def sliding_layers(values: dict[str, Any], by_default: Callable[[int], bool]) -> list[bool]:
    """Returns whether each layer has a window. `by_default` decides without `layer_types`."""
    count, kinds = values["num_hidden_layers"], values.get("layer_types")
    if not kinds:
        return [by_default(layer) for layer in range(count)]
    if len(kinds) != count:
        raise MiniclError(f"layer_types lists {len(kinds)} layers, but the model has {count}.")
    for kind in kinds:
        if kind not in (FULL, SLIDING):
            raise MiniclError(f"The layer type {kind!r} is not supported, only {FULL}, {SLIDING}.")
    return [kind == SLIDING for kind in kinds]


def qwen_windows(values: dict[str, Any]) -> list[int | None]:
    window = values.get("sliding_window", 4096) if values.get("use_sliding_window") else None
    sliding = sliding_layers(values, lambda layer: layer >= values.get("max_window_layers", 28))
    return [window if slides else None for slides in sliding]


class GemmaBlock(Block):
    """Normalises the output of attention and of the feed-forward layer, as well as their input."""

    def __init__(self, config: LLaMAConfig, window: int | None) -> None:
        super().__init__(config, window)
        self.pre_feedforward_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_feedforward_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        # What a block adds to the residual stream can exceed the range of fp16.
        self.self_attn.o_proj.overflows_fp16 = self.post_attention_layernorm.overflows_fp16 = True
        self.mlp.down_proj.overflows_fp16 = self.post_feedforward_layernorm.overflows_fp16 = True

    @compilable
    def after_attention(self, routing: Routing, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.post_attention_layernorm(self.self_attn.o_proj(attended, routing).float())
        output = self.mlp(self.pre_feedforward_layernorm(x), routing)
        return x + self.post_feedforward_layernorm(output.float())


class Gemma3(LLaMA):
    """Five of six layers have a sliding window, and a RoPE of their own."""

    block_class = GemmaBlock
    defaults: ClassVar = {
        "tie_word_embeddings": True,
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }

    def __init__(self, values: dict[str, Any], has_own_head: bool) -> None:
        super().__init__(values, has_own_head)
        self.embedding.scale = self.width**0.5
        for module in self.modules():
            if isinstance(module, RMSNorm):
                module.adds_one = True

    @staticmethod
    def sliding(values: dict[str, Any]) -> list[bool]:
        pattern = values["sliding_window_pattern"]
        return sliding_layers(values, lambda layer: (layer + 1) % pattern != 0)

    def config_overrides(self, values: dict[str, Any]) -> dict[str, Any]:
        for key in NOT_IN_GEMMA:
            if values.get(key):
                raise MiniclError(f"Gemma 3 with {key} is not supported.")
        window = values["sliding_window"]
        return {
            "head_norms": True,
            "hidden_act": values["hidden_activation"],
            "query_scale": (values["head_dim"] / values["query_pre_attn_scalar"]) ** 0.5,
            "windows": [window if slides else None for slides in self.sliding(values)],
        }

    def layer_ropes(self, config: LLaMAConfig, values: dict[str, Any]) -> list[Rope]:
        by_kind = config.rope_parameters or {}
        if others := sorted(by_kind.keys() - {FULL, SLIDING}):
            raise MiniclError(
                f"Gemma 3's rope_parameters must give {', '.join(others)} "
                f"under {FULL} or {SLIDING}."
            )
        # In older files, rope_theta and rope_scaling apply only to the layers without a window.
        full = config.rope((by_kind.get(FULL) or {}) | (config.rope_scaling or {}))
        local_theta = {"rope_theta": values["rope_local_base_freq"]}
        local = config.rope(local_theta | (by_kind.get(SLIDING) or {}))
        return [local if slides else full for slides in self.sliding(values)]
