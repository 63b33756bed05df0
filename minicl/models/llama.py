"""LLaMA 1, 2 and 3, and their close relatives Mistral, Qwen2 and Qwen3."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..messages import MiniclError
from .cache import Cache
from .compiling import compilable
from .config import Config
from .layers import Backbone, Embedding, Linear, RMSNorm
from .layouts import Layout, SequenceLayout, StepLayout, TreeLayout
from .packing import Packed, Routing, Sequences, Tree, bucket, shared_prefix, upload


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
    # For each layer, how many tokens a token attends to, including itself.
    windows: list[int | None] | None = None

    def __post_init__(self) -> None:
        if self.hidden_act != "silu":
            raise MiniclError(f"The activation {self.hidden_act!r} is not supported, only silu.")
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads


def rope_frequencies(config: LLaMAConfig) -> tuple[Tensor, int]:
    """Returns the angle per position for each pair of channels, and the context length."""
    rope = {**(config.rope_parameters or {}), **(config.rope_scaling or {})}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if rope.get("partial_rotary_factor", config.partial_rotary_factor) not in (None, 1):
        raise MiniclError("RoPE with partial_rotary_factor is not supported.")
    if config.rope_interleaved:
        raise MiniclError("RoPE with rope_interleaved is not supported.")
    theta = rope.get("rope_theta", config.rope_theta)
    context = config.max_position_embeddings
    frequencies = 1.0 / theta ** (torch.arange(0, config.head_dim, 2).float() / config.head_dim)
    if kind == "default":
        return frequencies, context
    if kind == "linear":
        return frequencies / rope["factor"], int(context * rope["factor"])
    if kind == "llama3":
        # Low frequencies are scaled down, high ones are kept, and those between are interpolated.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        return torch.lerp(frequencies / rope["factor"], frequencies, kept), context
    raise MiniclError(f"The RoPE type {kind!r} is not supported, only default, linear and llama3.")


@dataclass
class Rotation:
    """Applies rotary position embeddings (RoPE)."""

    cos: Tensor  # [tokens, 1, head size]
    sin: Tensor  # [tokens, 1, head size], with the first half negated

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, -1), self.sin)


class Attention(nn.Module):
    def __init__(self, config: LLaMAConfig, window: int | None) -> None:
        super().__init__()
        width, size = config.hidden_size, config.head_dim
        bias = config.attention_bias or config.qkv_bias
        self.head_size = size
        self.window = window
        self.q_proj = Linear(width, config.num_attention_heads * size, bias)
        self.k_proj = Linear(width, config.num_key_value_heads * size, bias)
        self.v_proj = Linear(width, config.num_key_value_heads * size, bias)
        self.o_proj = Linear(config.num_attention_heads * size, width, config.attention_bias)
        self.q_norm = self.k_norm = None
        if config.head_norms:
            self.q_norm = RMSNorm(size, config.rms_norm_eps)
            self.k_norm = RMSNorm(size, config.rms_norm_eps)

    def forward(self, x: Tensor, routing: Routing, rotate: Rotation) -> tuple[Tensor, ...]:
        """Projects x: [tokens, width] to q, k and v: [tokens, heads, head size].

        `Block` computes the attention itself and applies `o_proj`.
        """
        shape = (x.shape[0], -1, self.head_size)
        q = self.q_proj(x, routing).view(shape)
        k = self.k_proj(x, routing).view(shape)
        v = self.v_proj(x, routing).view(shape)
        if self.q_norm and self.k_norm:
            q = self.q_norm(q.float())
            k = self.k_norm(k.float())
        return rotate(q), rotate(k), v


class FeedForward(nn.Module):
    def __init__(self, config: LLaMAConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size, config.mlp_bias)

    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        hidden = F.silu(self.gate_proj(x, routing)) * self.up_proj(x, routing)
        return self.down_proj(hidden, routing)


class Block(nn.Module):
    def __init__(self, config: LLaMAConfig, window: int | None) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, window)
        self.mlp = FeedForward(config)

    def forward(
        self, x: Tensor, routing: Routing, rotate: Rotation, layout: Layout, wanted: Tensor | None
    ) -> Tensor:
        """x: [tokens, width]. With the indices `wanted`, other tokens stop after attention."""
        q, k, v = self.before_attention(routing, x, rotate)
        attended = layout.attend(self, q, k, v, self.self_attn.window)
        if wanted is not None:
            routing = routing.select(wanted)
            x = x[wanted]
            attended = attended[wanted]
        return self.after_attention(routing, x, attended)

    @compilable
    def before_attention(self, routing: Routing, x: Tensor, rotate: Rotation) -> tuple[Tensor, ...]:
        return self.self_attn(self.input_layernorm(x), routing, rotate)

    @compilable
    def after_attention(self, routing: Routing, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.self_attn.o_proj(attended, routing)
        return x + self.mlp(self.post_attention_layernorm(x), routing)


class LLaMA(Backbone):
    is_encoder_decoder = False
    embedding_names = ("model.embed_tokens.weight",)
    ignored_tensors = r".*\.rotary_emb\.inv_freq"
    query_and_value = ("q_proj", "v_proj")

    def __init__(self, values: dict[str, Any], has_own_head: bool) -> None:
        super().__init__()
        config = LLaMAConfig.of(values | self.config_overrides(values))
        self.width = config.hidden_size
        self.dropout = config.attention_dropout
        self.frequencies, self.context_length = rope_frequencies(config)
        self.cached_per_token = (
            2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        )
        windows = config.windows or [None] * config.num_hidden_layers
        self.model: Any = nn.Module()
        self.model.embed_tokens = Embedding(config.vocab_size, self.width)
        self.model.layers = nn.ModuleList(Block(config, window) for window in windows)
        self.model.norm = RMSNorm(self.width, config.rms_norm_eps)
        self.lm_head = Embedding(config.vocab_size, self.width) if has_own_head else None

    def config_overrides(self, values: dict[str, Any]) -> dict[str, Any]:
        """Returns the fields of `LLaMAConfig` in which this family differs from LLaMA."""
        return {}

    def blocks(self) -> Iterable[nn.Module]:
        return self.model.layers

    def _run(
        self,
        ids: Tensor,
        positions: Tensor,
        routing: Routing,
        layout: Layout,
        wanted: Tensor | None,
    ) -> Tensor:
        self.frequencies = self.frequencies.to(self.device)
        angles = positions[:, None, None] * self.frequencies
        dtype = self.embedding.compute_dtype
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        rotate = Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))
        x = self.embedding(ids)
        *blocks, last_block = self.model.layers
        for block in blocks:
            x = self.run_block(block, x, routing, rotate, layout, None)
        # No later block attends to the other tokens, so the last block can drop them.
        x = self.run_block(last_block, x, routing, rotate, layout, wanted)
        return self.model.norm(x)

    def _run_sequences(
        self,
        sequences: Sequences,
        first_wanted: list[int],
        prefix_length: int,
        gates: Tensor | None,
        all_tokens: bool = False,
        store: tuple[Cache, slice] | None = None,
    ) -> Tensor:
        """Returns the hidden states of each sequence, from its position in `first_wanted` on.

        The first `prefix_length` tokens are the same in all sequences, and are computed once.
        """
        device = self.device
        tails = [sequence[prefix_length:] for sequence in sequences]
        starts = list(accumulate(map(len, tails), initial=prefix_length))
        fillers = 0 if all_tokens else bucket(starts[-1]) - starts[-1]
        suffixes = Packed(tails, device, fillers)

        prefix = np.array(sequences[0][:prefix_length], np.int64)
        ids = torch.cat([upload(prefix, device), suffixes.ids])
        prefix_positions = torch.arange(prefix_length, device=device)
        positions = torch.cat([prefix_positions, suffixes.positions + prefix_length])
        routing = Routing.of(F.pad(suffixes.owner, (prefix_length, 0)), gates, self.is_compiled)
        layout = SequenceLayout(
            suffixes, prefix_length, self.dropout_rate, store, self.flash_prefix
        )

        spans = [
            np.arange(start + first - prefix_length, end)
            for start, first, end in zip(starts, first_wanted, starts[1:])
        ]
        wanted = np.concatenate(spans)
        if all_tokens:
            return self._run(ids, positions, routing, layout, None)[upload(wanted, device)]
        count = len(wanted)
        wanted = np.pad(wanted, (0, bucket(count) - count))
        return self._run(ids, positions, routing, layout, upload(wanted, device))[:count]

    def shareable(self, prompts: Sequences, gates: Tensor | None) -> int:
        # Equal tokens have equal states only under equal gates and without dropout.
        if len(prompts) == 1 or self.dropout_rate:
            return 0
        if gates is not None and (gates.requires_grad or not bool((gates == gates[0]).all())):
            return 0
        return shared_prefix(prompts)

    def forward(
        self, prompts: Sequences, answers: Sequences, gates: Tensor | None, all_tokens: bool = False
    ) -> Tensor:
        sequences = [[*prompt, *answer[:-1]] for prompt, answer in zip(prompts, answers)]
        first_wanted = [len(prompt) - 1 for prompt in prompts]
        prefix_length = 0 if all_tokens else self.shareable(prompts, gates)
        return self._run_sequences(sequences, first_wanted, prefix_length, gates, all_tokens)

    def prompt_states(self, prompts: Sequences) -> Tensor:
        return self._run_sequences(prompts, [0] * len(prompts), 0, None)

    def tree_states(self, prompts: Sequences, tree: Tree, gates: Tensor | None) -> Tensor:
        contexts = [list(prompt[:-1]) for prompt in prompts]
        cache = Cache(list(map(len, contexts)), 0, self.device)
        self.prefill(contexts, gates, cache, slice(None))
        tokens = Packed([[prompt[-1], *tree.tokens] for prompt in prompts], self.device)
        positions = cache.lengths[:, None] + tree.depths  # [prompts, nodes]
        layout = TreeLayout(tokens, cache, positions, tree.attention_mask)
        routing = Routing.of(tokens.owner, gates)
        states = self._run(tokens.ids, positions.flatten(), routing, layout, None)
        return states.unflatten(0, (len(prompts), -1))

    def split_prompt(self, prompt: list[int]) -> tuple[list[int], list[int]]:
        return prompt[:-1], prompt

    def prefill(self, prompts: Sequences, gates: Tensor | None, cache: Cache, rows: slice) -> None:
        # An empty prompt gets a dummy token, which the cache masks.
        prompts = [prompt or [0] for prompt in prompts]
        ends = [len(prompt) for prompt in prompts]  # no hidden states are needed
        prefix_length = self.shareable(prompts, gates)
        self._run_sequences(prompts, ends, prefix_length, gates, store=(cache, rows))

    def step(self, tokens: Tensor, gates: Tensor | None, cache: Cache) -> Tensor:
        routing = Routing(torch.arange(len(tokens), device=self.device), gates)
        return self._run(tokens, cache.lengths + cache.steps, routing, StepLayout(cache), None)


class Mistral(LLaMA):
    """LLaMA with sliding-window attention in every layer."""

    def config_overrides(self, values: dict[str, Any]) -> dict[str, Any]:
        return {"windows": [values.get("sliding_window", 4096)] * values["num_hidden_layers"]}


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


def qwen_windows(values: dict[str, Any]) -> list[int | None]:
    window = values.get("sliding_window", 4096) if values.get("use_sliding_window") else None
    if kinds := values.get("layer_types"):
        return [window if kind == "sliding_attention" else None for kind in kinds]
    first = values.get("max_window_layers", 28)
    return [window if layer >= first else None for layer in range(values["num_hidden_layers"])]
