"""LLaMA 1, 2 and 3, and the families that differ little from it: Mistral, Qwen2 and Qwen3."""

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
from .layouts import Layout, Rows, Step, TreeRows
from .packing import Packed, Routing, Sequences, Tree, bucket, shared_prefix, upload


@dataclass(kw_only=True)
class LLaMAConfig(Config):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int = 0  # 0: one for each head
    head_dim: int = 0  # 0: the width, shared out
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
    # What sets the families apart. No file has these keys.
    qkv_bias: bool = False
    head_norms: bool = False
    windows: list[int | None] | None = (
        None  # for each layer, how many tokens one attends to, itself included
    )

    def __post_init__(self) -> None:
        if self.hidden_act != "silu":
            raise MiniclError(f"The activation {self.hidden_act!r} is not supported, only silu.")
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads


def rope_frequencies(config: LLaMAConfig) -> tuple[Tensor, int]:
    """The angle per position of each pair of channels, and the context length."""
    rope = {**(config.rope_parameters or {}), **(config.rope_scaling or {})}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if rope.get("partial_rotary_factor", config.partial_rotary_factor) not in (None, 1):
        raise MiniclError("RoPE with partial_rotary_factor is not supported.")
    if config.rope_interleaved:
        raise MiniclError("RoPE with rope_interleaved is not supported.")
    theta, context = rope.get("rope_theta", config.rope_theta), config.max_position_embeddings
    frequencies = 1.0 / theta ** (torch.arange(0, config.head_dim, 2).float() / config.head_dim)
    if kind == "default":
        return frequencies, context
    if kind == "linear":
        return frequencies / rope["factor"], int(context * rope["factor"])
    if kind == "llama3":  # slow channels are stretched, fast ones kept, and those between blended
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = (
            (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
        ).clamp(0, 1)
        return torch.lerp(frequencies / rope["factor"], frequencies, kept), context
    raise MiniclError(f"The RoPE type {kind!r} is not supported, only default, linear and llama3.")


@dataclass
class Rotation:
    cos: Tensor  # [tokens, 1, head size]
    sin: Tensor  # the same, with its first half negated

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, -1), self.sin)


class Attention(nn.Module):
    def __init__(self, config: LLaMAConfig, window: int | None) -> None:
        super().__init__()
        width, size, bias = (
            config.hidden_size,
            config.head_dim,
            config.attention_bias or config.qkv_bias,
        )
        self.head_size, self.window = size, window
        self.q_proj = Linear(width, config.num_attention_heads * size, bias)
        self.k_proj = Linear(width, config.num_key_value_heads * size, bias)
        self.v_proj = Linear(width, config.num_key_value_heads * size, bias)
        self.o_proj = Linear(config.num_attention_heads * size, width, config.attention_bias)
        self.q_norm = RMSNorm(size, config.rms_norm_eps) if config.head_norms else None
        self.k_norm = RMSNorm(size, config.rms_norm_eps) if config.head_norms else None

    def forward(self, x: Tensor, routing: Routing, rotate: Rotation) -> tuple[Tensor, ...]:
        """[tokens, width] -> q, k and v, each [tokens, heads, size]. The block attends, and applies `o_proj`."""
        shape = x.shape[0], -1, self.head_size
        q, k, v = (
            layer(x, routing).view(shape) for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q.float()), self.k_norm(k.float())
        return rotate(q), rotate(k), v


class FeedForward(nn.Module):
    def __init__(self, config: LLaMAConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size, config.mlp_bias)

    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        return self.down_proj(
            F.silu(self.gate_proj(x, routing)) * self.up_proj(x, routing), routing
        )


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
        """x: [tokens, width]. With `wanted`, only those tokens go on after attention."""
        q, k, v = self.before_attention(routing, x, rotate)
        mixed = layout.attend(self, q, k, v, self.self_attn.window)
        if wanted is not None:
            gates = None if routing.gates is None else routing.gates[wanted]
            x, mixed, routing = (
                x[wanted],
                mixed[wanted],
                Routing(routing.owner[wanted], gates, routing.is_compiled),
            )
        return self.after_attention(routing, x, mixed)

    @compilable
    def before_attention(self, routing: Routing, x: Tensor, rotate: Rotation) -> tuple[Tensor, ...]:
        return self.self_attn(self.input_layernorm(x), routing, rotate)

    @compilable
    def after_attention(self, routing: Routing, x: Tensor, mixed: Tensor) -> Tensor:
        x = x + self.self_attn.o_proj(mixed, routing)
        return x + self.mlp(self.post_attention_layernorm(x), routing)


class LLaMA(Backbone):
    is_encoder_decoder = False
    embedding_names = ("model.embed_tokens.weight",)
    leftovers = r".*\.rotary_emb\.inv_freq"
    query_and_value = ("q_proj", "v_proj")

    def __init__(self, values: dict[str, Any], has_own_head: bool) -> None:
        super().__init__()
        config = LLaMAConfig.of(values | self.differences(values))
        self.width, self.dropout = config.hidden_size, config.attention_dropout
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

    def differences(self, values: dict[str, Any]) -> dict[str, Any]:
        """From LLaMA, as fields of `LLaMAConfig`."""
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
        cos, sin = (part.to(self.embedding.compute_dtype) for part in (angles.cos(), angles.sin()))
        rotate = Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))
        x = self.embedding(ids)
        for block in self.model.layers:
            # Nothing reads the last block's other tokens.
            x = self.run_block(
                block,
                x,
                routing,
                rotate,
                layout,
                wanted if block is self.model.layers[-1] else None,
            )
        return self.model.norm(x)

    def _read(
        self,
        sequences: Sequences,
        first_wanted: list[int],
        shared: int,
        gates: Tensor | None,
        all_tokens: bool = False,
        store: tuple[Cache, slice] | None = None,
    ) -> Tensor:
        """The states of each sequence from its `first_wanted` on. The `shared` leading tokens run once for all."""
        rests = [sequence[shared:] for sequence in sequences]
        starts = list(accumulate(map(len, rests), initial=shared))
        own = Packed(rests, self.device, 0 if all_tokens else bucket(starts[-1]) - starts[-1])
        ids = torch.cat([upload(np.array(sequences[0][:shared], np.int64), self.device), own.ids])
        positions = torch.cat([torch.arange(shared, device=self.device), own.positions + shared])
        routing = Routing.of(F.pad(own.owner, (shared, 0)), gates, self.is_compiled)
        spans = zip(starts, first_wanted, starts[1:])
        places = np.concatenate(
            [np.arange(start + first - shared, end) for start, first, end in spans]
        )
        layout = Rows(own, shared, self.dropout_rate, store, self.flash_prefix)
        if all_tokens:
            return self._run(ids, positions, routing, layout, None)[upload(places, self.device)]
        wanted = np.pad(places, (0, bucket(len(places)) - len(places)))
        return self._run(ids, positions, routing, layout, upload(wanted, self.device))[
            : len(places)
        ]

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
        shared = self.shareable(prompts, gates) if not all_tokens else 0
        return self._read(
            sequences, [len(prompt) - 1 for prompt in prompts], shared, gates, all_tokens
        )

    def tree_states(self, prompts: Sequences, tree: Tree, gates: Tensor | None) -> Tensor:
        contexts = [list(prompt[:-1]) for prompt in prompts]
        cache = Cache(list(map(len, contexts)), 0, self.device)
        self.prefill(contexts, gates, cache, slice(None))
        tokens = Packed([[prompt[-1], *tree.tokens] for prompt in prompts], self.device)
        positions = cache.lengths[:, None] + tree.depths  # [prompts, nodes]
        layout = TreeRows(tokens, cache, positions, tree.sees)
        states = self._run(
            tokens.ids, positions.flatten(), Routing.of(tokens.owner, gates), layout, None
        )
        return states.unflatten(0, (len(prompts), -1))

    def split_prompt(self, prompt: list[int]) -> tuple[list[int], list[int]]:
        return prompt[:-1], prompt

    def prefill(self, prompts: Sequences, gates: Tensor | None, cache: Cache, rows: slice) -> None:
        prompts = [
            prompt or [0] for prompt in prompts
        ]  # the cache masks the stand-in of an empty one
        self._read(
            prompts,
            list(map(len, prompts)),
            self.shareable(prompts, gates),
            gates,
            store=(cache, rows),
        )

    def step(self, tokens: Tensor, gates: Tensor | None, cache: Cache) -> Tensor:
        routing = Routing(torch.arange(len(tokens), device=self.device), gates)
        return self._run(tokens, cache.lengths + cache.steps, routing, Step(cache), None)


class Mistral(LLaMA):
    """A window in every layer."""

    def differences(self, values: dict[str, Any]) -> dict[str, Any]:
        return {"windows": [values.get("sliding_window", 4096)] * values["num_hidden_layers"]}


class Qwen2(LLaMA):
    """Biases on q, k and v, and perhaps windows in the later layers."""

    def differences(self, values: dict[str, Any]) -> dict[str, Any]:
        return {"qkv_bias": True, "attention_bias": False, "windows": qwen_windows(values)}


class Qwen3(LLaMA):
    """A norm over each head of q and k."""

    def differences(self, values: dict[str, Any]) -> dict[str, Any]:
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
