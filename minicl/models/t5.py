"""T5, original and v1.1 (Flan)."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..messages import MiniclError
from .cache import Cache
from .config import Config
from .kernels import attend, causal_bias, dropout, padding_bias
from .layers import Backbone, Embedding, Linear, RMSNorm
from .packing import Packed, Routing, Sequences, Tree

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


@dataclass(kw_only=True)
class T5Config(Config):
    d_model: int
    d_kv: int
    d_ff: int
    num_heads: int
    num_layers: int
    num_decoder_layers: int = 0  # 0: as the encoder
    feed_forward_proj: str = "relu"
    dense_act_fn: str = ""  # this and the next follow from `feed_forward_proj`, unless the file says otherwise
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
        self.dense_act_fn = self.dense_act_fn or ("gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
        if self.dense_act_fn not in ACTIVATIONS:
            raise MiniclError(f"The activation {self.dense_act_fn!r} is not supported, only {', '.join(ACTIVATIONS)}.")
        if self.is_gated_act is None:
            self.is_gated_act = kind.startswith("gated-")
        if self.scale_decoder_outputs is None:
            self.scale_decoder_outputs = self.tie_word_embeddings


@dataclass
class Side:
    """What the blocks know of the encoder's or the decoder's tokens."""

    tokens: Packed | None  # None while generating, when each row is one token
    routing: Routing
    bias: Tensor  # added to the scores of whatever attends to these tokens
    rate: float = 0.0

    def pad(self, x: Tensor) -> Tensor:
        return x[:, :, None] if self.tokens is None else self.tokens.pad(x)

    def unpad(self, x: Tensor) -> Tensor:
        return x.flatten(1) if self.tokens is None else self.tokens.unpad(x)


class Attention(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.heads = config.num_heads
        width, inner = config.d_model, self.heads * config.d_kv
        self.q, self.k, self.v = (Linear(width, inner) for _ in range(3))
        self.o = Linear(inner, width)
        self.o.overflows_fp16 = True

    def split(self, projection: Linear, x: Tensor, side: Side) -> Tensor:
        return side.pad(projection(x, side.routing).unflatten(1, (self.heads, -1)))

    def keys_values(self, x: Tensor, side: Side) -> tuple[Tensor, ...]:
        return self.split(self.k, x, side), self.split(self.v, x, side)

    def forward(self, x: Tensor, side: Side, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        mixed = attend(self.split(self.q, x, side), k, v, bias, 1.0, side.rate)  # T5 does not scale its scores
        return self.o(side.unpad(mixed), side.routing)


class FeedForward(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.activation, self.is_gated = ACTIVATIONS[config.dense_act_fn], config.is_gated_act
        width, inner = config.d_model, config.d_ff
        if self.is_gated:
            self.wi_0, self.wi_1 = Linear(width, inner), Linear(width, inner)
        else:
            self.wi = Linear(width, inner)
        self.wo = Linear(inner, width)
        self.wo.overflows_fp16 = True

    def forward(self, x: Tensor, side: Side) -> Tensor:
        if self.is_gated:
            gate = self.activation(self.wi_0(x, side.routing))
            x = gate.to(self.wo.compute_dtype) * self.wi_1(x, side.routing)
        else:
            x = self.activation(self.wi(x, side.routing))
        return self.wo(dropout(x, side.rate), side.routing)


class Block(nn.Module):
    def __init__(self, config: T5Config, is_decoder: bool) -> None:
        super().__init__()
        parts: dict[str, nn.Module] = {"SelfAttention": Attention(config)}
        if is_decoder:
            parts["EncDecAttention"] = Attention(config)
        parts["DenseReluDense"] = FeedForward(config)
        self.layer: Any = nn.ModuleList(
            nn.ModuleDict({name: part, "layer_norm": make_norm(config)}) for name, part in parts.items()
        )

    def forward(
        self, x: Tensor, side: Side, encoded: Tensor | None, source: Side | None, cache: Cache | None
    ) -> Tensor:
        attention, normed = self.layer[0].SelfAttention, self.layer[0].layer_norm(x)
        k, v = attention.keys_values(normed, side)
        if cache is not None:
            k, v = cache.append(attention, k, v)
        x = dropout(attention(normed, side, k, v, side.bias), side.rate, plus=x)
        if source is not None:
            attention, normed = self.layer[1].EncDecAttention, self.layer[1].layer_norm(x)
            k, v = attention.keys_values(encoded, source) if cache is None else cache.read(attention)
            x = dropout(attention(normed, side, k, v, source.bias), side.rate, plus=x)
        last = self.layer[len(self.layer) - 1]
        return dropout(last.DenseReluDense(last.layer_norm(x), side), side.rate, plus=x)

    def remember(self, encoded: Tensor, source: Side, cache: Cache, rows: slice) -> None:
        """Cross-attention's keys and values are computed once per prompt."""
        attention = self.layer[1].EncDecAttention
        k, v = attention.keys_values(encoded, source)
        cache.fill(attention, rows, k, v, will_grow=False)


def make_norm(config: T5Config) -> RMSNorm:
    return RMSNorm(config.d_model, config.layer_norm_epsilon)


class Stack(nn.Module):
    def __init__(self, config: T5Config, depth: int, is_decoder: bool) -> None:
        super().__init__()
        self.is_decoder = is_decoder
        self.buckets = config.relative_attention_num_buckets
        self.max_distance = config.relative_attention_max_distance
        self.block: Any = nn.ModuleList(Block(config, is_decoder) for _ in range(depth))
        self.first_attention.relative_attention_bias = Embedding(self.buckets, config.num_heads)
        self.final_layer_norm = make_norm(config)

    @property
    def first_attention(self) -> Any:
        """It holds the position table that all blocks use."""
        return self.block[0].layer[0].SelfAttention

    def position_bias(self, queries: int, keys: int) -> Tensor:
        """[1, heads, queries, keys], where the queries are the last of the keys. The decoder's is causal."""
        table = self.first_attention.relative_attention_bias
        offset = torch.arange(1 - keys, queries, device=table.weight.device)  # key minus query
        buckets = self.buckets if self.is_decoder else self.buckets // 2
        exact = buckets // 2  # nearer tokens get a bucket each; farther ones share, on a log scale
        distance = offset.abs()
        spread = (distance.clamp(min=exact) / exact).log() / math.log(self.max_distance / exact) * (buckets - exact)
        bucket = torch.where(distance < exact, distance, (exact + spread.long()).clamp(max=buckets - 1))
        if not self.is_decoder:
            bucket = bucket + buckets * (offset > 0)
        bias = table(bucket).T.contiguous().unfold(1, keys, 1).flip(1).contiguous()[None]
        return (bias + causal_bias(queries, keys, bias.device) if self.is_decoder else bias).to(table.compute_dtype)


class T5(Backbone):
    is_encoder_decoder = True
    embedding_names = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
    leftovers = r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"
    query_and_value = ("q", "v")

    def __init__(self, values: dict[str, Any], has_own_head: bool) -> None:
        super().__init__()
        config = T5Config.of(values)
        self.width, self.dropout = config.d_model, config.dropout_rate
        self.context_length, self.start_id = config.n_positions, config.decoder_start_token_id
        self.cached_per_token = 2 * config.num_decoder_layers * config.num_heads * config.d_kv
        self.output_scale = self.width**-0.5 if config.scale_decoder_outputs else 1.0  # a tied head expects it
        self.shared = Embedding(config.vocab_size, self.width)
        self.encoder = Stack(config, config.num_layers, is_decoder=False)
        self.decoder = Stack(config, config.num_decoder_layers, is_decoder=True)
        self.lm_head = Embedding(config.vocab_size, self.width) if has_own_head else None

    def blocks(self) -> Iterable[nn.Module]:
        return [*self.encoder.block, *self.decoder.block]

    def _run(self, stack: Stack, ids: Tensor, side: Side, *context: Any) -> Tensor:
        x = dropout(self.shared(ids), side.rate)
        for block in stack.block:
            x = self.run_block(block, x, side, *context)
        return dropout(stack.final_layer_norm(x), side.rate)

    def _encode(self, prompts: Sequences, gates: Tensor | None) -> tuple[Tensor, Side]:
        tokens = Packed(prompts, self.device)
        routing = Routing.of(tokens.owner, gates)
        padding = padding_bias(tokens.real, self.shared.compute_dtype)
        bias = self.encoder.position_bias(tokens.width, tokens.width)
        side = Side(tokens, routing, bias if tokens.is_full else bias + padding, self.dropout_rate)
        return self._run(self.encoder, tokens.ids, side, None, None, None), Side(tokens, routing, padding)

    def forward(self, prompts: Sequences, answers: Sequences, gates: Tensor | None, all_tokens: bool = False) -> Tensor:
        encoded, source = self._encode(prompts, gates)
        tokens = Packed([[self.start_id, *answer[:-1]] for answer in answers], self.device)
        bias = self.decoder.position_bias(tokens.width, tokens.width)  # being causal, it hides the padding too
        side = Side(tokens, Routing.of(tokens.owner, gates), bias, self.dropout_rate)
        return self._run(self.decoder, tokens.ids, side, encoded, source, None) * self.output_scale

    def tree_states(self, prompts: Sequences, tree: Tree, gates: Tensor | None) -> Tensor:
        encoded, source = self._encode(prompts, gates)
        tokens = Packed([[self.start_id, *tree.tokens]] * len(prompts), self.device)
        depth = int(tree.depths.max()) + 1
        bias = self.decoder.position_bias(depth, depth)[:, :, tree.depths[:, None], tree.depths]
        side = Side(tokens, Routing.of(tokens.owner, gates), bias.masked_fill(~tree.sees, -torch.inf))
        states = self._run(self.decoder, tokens.ids, side, encoded, source, None) * self.output_scale
        return states.unflatten(0, (len(prompts), -1))

    def split_prompt(self, prompt: list[int]) -> tuple[list[int], list[int]]:
        return prompt, [self.start_id]

    def prefill(self, prompts: Sequences, gates: Tensor | None, cache: Cache, rows: slice) -> None:
        encoded, source = self._encode(prompts, gates)
        for block in self.decoder.block:
            block.remember(encoded, source, cache, rows)

    def step(self, tokens: Tensor, gates: Tensor | None, cache: Cache) -> Tensor:
        routing = Routing(torch.arange(len(tokens), device=self.device), gates)
        side = Side(None, routing, self.decoder.position_bias(1, cache.steps + 1))
        source = Side(None, routing, padding_bias(cache.real_columns(0), self.shared.compute_dtype))
        return self._run(self.decoder, tokens, side, None, source, cache) * self.output_scale
