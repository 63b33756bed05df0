"""Gemma 3's text models, as their differences from LLaMA."""

from typing import Any, ClassVar

from torch import Tensor

from ..messages import MiniclError
from .compiling import compilable
from .layers import RMSNorm
from .llama import FULL, SLIDING, Block, LLaMA, LLaMAConfig, sliding_layers
from .rope import Rope
from .tokens import Routing

UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
# Loading such a checkpoint directly as Gemma3ForCausalLM would give random weights.
SAVE_TEXT_MODEL = """\
from transformers import AutoModelForCausalLM, AutoTokenizer
whole = AutoModelForCausalLM.from_pretrained({source!r})
text = AutoModelForCausalLM.from_config(whole.config.text_config)
text.model, text.lm_head = whole.model.language_model, whole.lm_head
text.generation_config = whole.generation_config
text.save_pretrained("gemma3-text")
AutoTokenizer.from_pretrained({source!r}).save_pretrained("gemma3-text")"""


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
        for key in UNSUPPORTED:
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
