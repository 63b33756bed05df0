"""LLaMA 1, 2 and 3."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..messages import MiniclError
from .cache import Cache
from .kernels import attend, causal_bias, padding_bias
from .layers import Backbone, Embedding, Linear, RMSNorm
from .packing import Packed, Routing, Sequences, shared_prefix


def rope_frequencies(config: dict[str, Any], head_size: int) -> tuple[Tensor, int]:
    """The angle per position of each pair of channels, and the context length."""
    rope = {**(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        raise MiniclError("RoPE with partial_rotary_factor is not supported.")
    if config.get("rope_interleaved"):
        raise MiniclError("RoPE with rope_interleaved is not supported.")
    theta = rope.get("rope_theta", config.get("rope_theta", 10000.0))
    frequencies = 1.0 / theta ** (torch.arange(0, head_size, 2).float() / head_size)
    context = config.get("max_position_embeddings", 2048)
    if kind == "default":
        return frequencies, context
    if kind == "linear":
        return frequencies / rope["factor"], int(context * rope["factor"])
    if kind == "llama3":  # slow channels are stretched, fast ones kept, and those between blended
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        return torch.lerp(frequencies / rope["factor"], frequencies, kept), context
    raise MiniclError(f"The RoPE type {kind!r} is not supported, only default, linear and llama3.")


@dataclass
class Context:
    """What the blocks know of their tokens."""

    routing: Routing
    cos: Tensor  # [tokens, 1, head size]
    sin: Tensor  # the same, with its first half negated
    mix: Callable[[nn.Module, Tensor, Tensor, Tensor], Tensor]  # attention over [tokens, heads, size]

    def rotate(self, x: Tensor) -> Tensor:
        return torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, -1), self.sin)


class Block(nn.Module):
    def __init__(self, config: dict[str, Any], heads: int, key_heads: int, head_size: int) -> None:
        super().__init__()
        self.head_size = head_size
        width, inner, eps = config["hidden_size"], config["intermediate_size"], config.get("rms_norm_eps", 1e-6)
        bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(width, eps), RMSNorm(width, eps)
        self.self_attn = nn.ModuleDict(
            {
                "q_proj": Linear(width, heads * head_size, bias),
                "k_proj": Linear(width, key_heads * head_size, bias),
                "v_proj": Linear(width, key_heads * head_size, bias),
                "o_proj": Linear(heads * head_size, width, bias),
            }
        )
        self.mlp = nn.ModuleDict(
            {
                "gate_proj": Linear(width, inner, mlp_bias),
                "up_proj": Linear(width, inner, mlp_bias),
                "down_proj": Linear(inner, width, mlp_bias),
            }
        )

    def forward(self, x: Tensor, context: Context, wanted: Tensor | None = None) -> Tensor:
        """x: [tokens, width]. With `wanted`, only those tokens go on after attention."""
        routing, normed = context.routing, self.input_layernorm(x)
        q, k, v = (
            self.self_attn[name](normed, routing).unflatten(1, (-1, self.head_size))
            for name in ("q_proj", "k_proj", "v_proj")
        )
        mixed = context.mix(self, context.rotate(q), context.rotate(k), v)
        if wanted is not None:
            gates = None if routing.gates is None else routing.gates[wanted]
            x, mixed, routing = x[wanted], mixed[wanted], Routing(routing.owner[wanted], gates)
        x = x + self.self_attn["o_proj"](mixed, routing)
        normed = self.post_attention_layernorm(x)
        inner = F.silu(self.mlp["gate_proj"](normed, routing)) * self.mlp["up_proj"](normed, routing)
        return x + self.mlp["down_proj"](inner, routing)


class LLaMA(Backbone):
    is_encoder_decoder = False
    embedding_names = ("model.embed_tokens.weight",)
    leftovers = r".*\.rotary_emb\.inv_freq"
    query_and_value = ("q_proj", "v_proj")

    def __init__(self, config: dict[str, Any], has_own_head: bool) -> None:
        super().__init__()
        if config.get("hidden_act", "silu") != "silu":
            raise MiniclError(f"The activation {config['hidden_act']!r} is not supported, only silu.")
        self.width, self.dropout = config["hidden_size"], config.get("attention_dropout", 0.0)
        heads, depth = config["num_attention_heads"], config["num_hidden_layers"]
        self.key_heads = config.get("num_key_value_heads") or heads
        head_size = config.get("head_dim") or self.width // heads
        self.scale = head_size**-0.5
        self.frequencies, self.context_length = rope_frequencies(config, head_size)
        self.cached_per_token = 2 * depth * self.key_heads * head_size
        self.model: Any = nn.Module()
        self.model.embed_tokens = Embedding(config["vocab_size"], self.width)
        self.model.layers = nn.ModuleList(Block(config, heads, self.key_heads, head_size) for _ in range(depth))
        self.model.norm = RMSNorm(self.width, config.get("rms_norm_eps", 1e-6))
        self.lm_head = Embedding(config["vocab_size"], self.width) if has_own_head else None

    def blocks(self) -> Iterable[nn.Module]:
        return self.model.layers

    def _run(
        self, ids: Tensor, positions: Tensor, routing: Routing, mix: Callable[..., Tensor], wanted: Tensor | None
    ) -> Tensor:
        angles = positions[:, None, None] * self.frequencies.to(self.device)
        cos, sin = (part.to(self.embedding.compute_dtype) for part in (angles.cos(), angles.sin()))
        context = Context(routing, torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1), mix)
        x = self.embedding(ids)
        for block in self.model.layers:
            x = self.run_block(block, x, context, wanted if block is self.model.layers[-1] else None)
        return self.model.norm(x)

    def _read(
        self,
        sequences: Sequences,
        first_wanted: list[int],
        shared: int,
        gates: Tensor | None,
        all_tokens: bool = False,
        remember: Callable[[nn.Module, Tensor, Tensor], None] | None = None,
    ) -> Tensor:
        """The states of each sequence from its `first_wanted` on. The `shared` leading tokens run once for all."""
        own = Packed([sequence[shared:] for sequence in sequences], self.device)
        prefix = torch.tensor(sequences[0][:shared], dtype=torch.long, device=self.device)
        ids = torch.cat([prefix, own.ids])
        positions = torch.cat([torch.arange(shared, device=self.device), own.positions + shared])
        routing = Routing.of(F.pad(own.owner, (shared, 0)), gates)
        is_wanted = own.positions + shared >= torch.tensor(first_wanted, device=self.device)[own.owner]
        wanted = is_wanted.nonzero().squeeze(1) + shared
        rate = self.dropout_rate
        # Padding follows the real tokens, so being causal hides it.
        bias = causal_bias(own.width, shared + own.width, self.device).to(self.embedding.compute_dtype)

        def mix(block: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if shared:
                (first_q, q), (first_k, k), (first_v, v) = (x.split([shared, len(x) - shared]) for x in (q, k, v))
                first_q, first_k, first_v = (x.transpose(0, 1)[None] for x in (first_q, first_k, first_v))
                first = attend(first_q, first_k, first_v, None, self.scale, causal=True)[0].transpose(0, 1).flatten(1)
                k = torch.cat([first_k.expand(own.rows, -1, -1, -1), own.pad(k)], 2)
                v = torch.cat([first_v.expand(own.rows, -1, -1, -1), own.pad(v)], 2)
            else:
                k, v = own.pad(k), own.pad(v)
            if remember is not None:
                remember(block, k, v)
            mixed = own.unpad(attend(own.pad(q), k, v, bias if shared else None, self.scale, rate, causal=not shared))
            return torch.cat([first, mixed]) if shared else mixed

        if not all_tokens:
            return self._run(ids, positions, routing, mix, wanted)
        return self._run(ids, positions, routing, mix, None)[wanted]

    def shareable(self, prompts: Sequences, gates: Tensor | None) -> int:
        # Equal tokens have equal states only under equal gates and without dropout.
        if len(prompts) == 1 or self.dropout_rate:
            return 0
        if gates is not None and (gates.requires_grad or not bool((gates == gates[0]).all())):
            return 0
        return shared_prefix(prompts)

    def forward(self, prompts: Sequences, answers: Sequences, gates: Tensor | None, all_tokens: bool = False) -> Tensor:
        sequences = [[*prompt, *answer[:-1]] for prompt, answer in zip(prompts, answers)]
        shared = self.shareable(prompts, gates) if not all_tokens else 0
        return self._read(sequences, [len(prompt) - 1 for prompt in prompts], shared, gates, all_tokens)

    def split_prompt(self, prompt: list[int]) -> tuple[list[int], list[int]]:
        return prompt[:-1], prompt

    def prefill(self, prompts: Sequences, gates: Tensor | None, cache: Cache, rows: slice) -> None:
        def remember(block: nn.Module, k: Tensor, v: Tensor) -> None:
            cache.fill(block, rows, k, v, will_grow=True)

        prompts = [prompt or [0] for prompt in prompts]  # the cache masks the stand-in of an empty one
        self._read(prompts, list(map(len, prompts)), self.shareable(prompts, gates), gates, remember=remember)

    def step(self, tokens: Tensor, gates: Tensor | None, cache: Cache) -> Tensor:
        bias = padding_bias(cache.real_columns(cache.steps + 1), self.embedding.compute_dtype)

        def mix(block: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            k, v = cache.append(block, k[:, :, None], v[:, :, None])
            # Heads that share a key head act as its several queries, so the cache is read once.
            return attend(q.unflatten(1, (self.key_heads, -1)), k, v, bias, self.scale).flatten(1)

        routing = Routing(torch.arange(len(tokens), device=self.device), gates)
        return self._run(tokens, cache.lengths + cache.steps, routing, mix, None)
