"""Typed views of a config.json."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields
from functools import partial
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor

from ..messages import MiniclError
from .rope import Rope, make_rope

Activation = Callable[[Tensor], Tensor]
TANH_GELU = partial(F.gelu, approximate="tanh")
T5_ACTIVATIONS: dict[str, Activation] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": TANH_GELU,
    "silu": F.silu,
}
LLAMA_ACTIVATIONS: dict[str, Activation] = {"silu": F.silu, "gelu_pytorch_tanh": TANH_GELU}


def activation_named(name: str, known: Mapping[str, Activation]) -> Activation:
    if name not in known:
        raise MiniclError(f"The activation {name!r} is not supported, only {', '.join(known)}.")
    return known[name]


@dataclass(kw_only=True)
class Config:
    """Fields are named after the keys of config.json."""

    vocab_size: int

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        """Ignores keys that are not fields. A key that is needed and absent is a `KeyError`."""
        names = [x.name for x in fields(cls) if x.name in values or x.default is MISSING]
        return cls(**{name: values[name] for name in names})


@dataclass(kw_only=True)
class T5Config(Config):
    d_model: int
    d_kv: int
    d_ff: int
    num_heads: int
    num_layers: int
    num_decoder_layers: int = 0  # 0 means num_layers
    feed_forward_proj: str = "relu"
    # The next two follow from `feed_forward_proj`, unless the file sets them.
    dense_act_fn: str = ""
    is_gated_act: bool | None = None
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    layer_norm_epsilon: float = 1e-6
    dropout_rate: float = 0.1
    n_positions: int = 512
    decoder_start_token_id: int = 0
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool | None = None

    def __post_init__(self) -> None:
        kind = self.feed_forward_proj
        self.num_decoder_layers = self.num_decoder_layers or self.num_layers
        if not self.dense_act_fn:
            self.dense_act_fn = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        self.activation = activation_named(self.dense_act_fn, T5_ACTIVATIONS)
        if self.is_gated_act is None:
            self.is_gated_act = kind.startswith("gated-")
        if self.scale_decoder_outputs is None:
            self.scale_decoder_outputs = self.tie_word_embeddings


@dataclass(kw_only=True)
class LLaMAConfig(Config):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int = 0  # 0 means num_attention_heads
    head_dim: int = 0  # 0 means hidden_size // num_attention_heads
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    attention_dropout: float = 0.0
    attention_bias: bool = False
    mlp_bias: bool = False
    max_position_embeddings: int = 2048
    rope_theta: float = 10000.0
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    partial_rotary_factor: float = 1
    rope_interleaved: bool = False
    # The rest are not keys of config.json. Each family sets them in `config_overrides`.
    qkv_bias: bool = False
    head_norms: bool = False
    query_scale: float = 1.0  # in addition to attention's own head_dim ** -0.5
    # For each layer, how many tokens a token attends to, including itself.
    windows: list[int | None] | None = None

    def __post_init__(self) -> None:
        self.activation = activation_named(self.hidden_act, LLAMA_ACTIVATIONS)
        if self.rope_interleaved:
            raise MiniclError("RoPE with rope_interleaved is not supported.")
        for window in self.windows or []:
            if window is not None and (type(window) is not int or window < 1):
                raise MiniclError(f"sliding_window must be a positive number, not {window!r}.")
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads

    def rope(self, settings: dict[str, Any]) -> Rope:
        """Returns the RoPE of `settings`, whose missing keys are taken from this configuration."""
        own = {"rope_theta": self.rope_theta, "partial_rotary_factor": self.partial_rotary_factor}
        return make_rope(own | settings, self.head_dim, self.max_position_embeddings)
