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
from .compiling import compilable
from .config import Config
from .kernels import aligned, attend, dropout, padding_bias
from .layers import Backbone, Embedding, Linear, RMSNorm
from .matmul import cast
from .packing import Packed, Routing, Sequences, Tree, bucket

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
    dense_act_fn: str = (
        ""  # this and the next follow from `feed_forward_proj`, unless the file says otherwise
    )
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
        self.dense_act_fn = self.dense_act_fn or (
            "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        )
        if self.dense_act_fn not in ACTIVATIONS:
            raise MiniclError(
                f"The activation {self.dense_act_fn!r} is not supported, only {', '.join(ACTIVATIONS)}."
            )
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

    def pad(self, x: Tensor, size: int) -> Tensor:
        """[tokens, heads * size] -> [rows, heads, width, size]"""
        return x.view(len(x), -1, 1, size) if self.tokens is None else self.tokens.pad(x, size)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        """From these tokens' packed queries to padded keys and values: [tokens, heads * size]."""
        mixed = attend(
            self.pad(q, k.shape[3]), k, v, bias, 1.0, self.rate
        )  # T5 does not scale its scores
        return mixed.flatten(1) if self.tokens is None else self.tokens.unpad(mixed)


class Attention(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        width, inner = config.d_model, config.num_heads * config.d_kv
        self.q, self.k, self.v = (Linear(width, inner) for _ in range(3))
        self.o = Linear(inner, width)
        self.o.overflows_fp16 = True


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

    def forward(self, x: Tensor, routing: Routing, rate: float) -> Tensor:
        if self.is_gated:
            x = cast(self.activation(self.wi_0(x, routing)), self.wo.compute_dtype) * self.wi_1(
                x, routing
            )
        else:
            x = self.activation(self.wi(x, routing))
        return self.wo(dropout(x, rate), routing)


class Block(nn.Module):
    def __init__(self, config: T5Config, is_decoder: bool) -> None:
        super().__init__()
        parts: dict[str, nn.Module] = {"SelfAttention": Attention(config)}
        if is_decoder:
            parts["EncDecAttention"] = Attention(config)
        parts["DenseReluDense"] = FeedForward(config)
        norms = [make_norm(config) for _ in parts]
        self.layer: Any = nn.ModuleList(
            nn.ModuleDict({name: part, "layer_norm": norm})
            for (name, part), norm in zip(parts.items(), norms)
        )
        # The same (norm, part) pairs by role. In the encoder, the first attention is also the last.
        roles = list(zip(norms, parts.values()))
        self.first_attention: Any = roles[0]
        self.last_attention: Any = roles[-2]
        self.feed_forward: Any = roles[-1]
        self.head_size = config.d_kv

    def forward(
        self,
        x: Tensor,
        side: Side,
        encoded: Tensor | None,
        source: Side | None,
        cache: Cache | None,
    ) -> Tensor:
        """x: [tokens, width]"""
        q, k, v = self.before_attention(side.routing, x)
        k, v = side.pad(k, self.head_size), side.pad(v, self.head_size)
        if cache is not None:
            k, v = cache.append(self, k, v)
        mixed = side.attend(q, k, v, side.bias)
        if source is not None:
            x, q = self.between_attentions(side.routing, x, mixed, side.rate)
            k, v = (
                self.source_keys(encoded, source) if cache is None else cache.read((self, "source"))
            )
            mixed = side.attend(q, k, v, source.bias)
        return self.after_attention(side.routing, x, mixed, side.rate)

    @compilable
    def before_attention(self, routing: Routing, x: Tensor) -> tuple[Tensor, ...]:
        norm, attention = self.first_attention
        normed = norm(x)
        # In this order: saved InfLoRA memories are named after the first projection that reads an input.
        k, v = attention.k(normed, routing), attention.v(normed, routing)
        return attention.q(normed, routing), k, v

    @compilable
    def between_attentions(
        self, routing: Routing, x: Tensor, mixed: Tensor, rate: float
    ) -> tuple[Tensor, Tensor]:
        (_, attention), (norm, cross_attention) = self.first_attention, self.last_attention
        x = dropout(attention.o(mixed, routing), rate, plus=x)
        return x, cross_attention.q(norm(x), routing)

    @compilable
    def after_attention(self, routing: Routing, x: Tensor, mixed: Tensor, rate: float) -> Tensor:
        (_, attention), (norm, feed_forward) = self.last_attention, self.feed_forward
        x = dropout(attention.o(mixed, routing), rate, plus=x)
        return dropout(feed_forward(norm(x), routing, rate), rate, plus=x)

    def source_keys(self, encoded: Tensor | None, source: Side) -> tuple[Tensor, Tensor]:
        _, attention = self.last_attention
        k, v = attention.k(encoded, source.routing), attention.v(encoded, source.routing)
        return source.pad(k, self.head_size), source.pad(v, self.head_size)

    def remember(self, encoded: Tensor, source: Side, cache: Cache, rows: slice) -> None:
        """Cross-attention's keys and values are computed once per prompt."""
        cache.fill((self, "source"), rows, *self.source_keys(encoded, source), will_grow=False)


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

    def bias_at(self, offset: Tensor) -> Tensor:
        """[offsets], each a key's place minus a query's -> [heads, offsets]. The decoder's hides later keys."""
        table = self.first_attention.relative_attention_bias
        buckets = self.buckets if self.is_decoder else self.buckets // 2
        exact = buckets // 2  # nearer tokens get a bucket each; farther ones share, on a log scale
        distance = offset.abs()
        spread = (
            (distance.clamp(min=exact) / exact).log()
            / math.log(self.max_distance / exact)
            * (buckets - exact)
        )
        row = torch.where(
            distance < exact, distance, (exact + spread.long()).clamp(max=buckets - 1)
        )
        if self.is_decoder:
            bias = table(row).T.masked_fill(offset > 0, -torch.inf)
        else:
            bias = table(row + buckets * (offset > 0)).T
        return bias.to(table.compute_dtype).contiguous()

    def position_bias(self, width: int) -> Tensor:
        """[1, heads, queries, keys], for `width` of each."""
        offset = torch.arange(1 - width, width, device=self.final_layer_norm.weight.device)
        return self.bias_at(offset).unfold(1, width, 1).flip(1).contiguous()[None]


class T5(Backbone):
    is_encoder_decoder = True
    embedding_names = (
        "shared.weight",
        "encoder.embed_tokens.weight",
        "decoder.embed_tokens.weight",
    )
    leftovers = r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"
    query_and_value = ("q", "v")

    def __init__(self, values: dict[str, Any], has_own_head: bool) -> None:
        super().__init__()
        config = T5Config.of(values)
        self.width, self.dropout = config.d_model, config.dropout_rate
        self.context_length, self.start_id = config.n_positions, config.decoder_start_token_id
        self.cached_per_token = 2 * config.num_decoder_layers * config.num_heads * config.d_kv
        self.output_scale = (
            self.width**-0.5 if config.scale_decoder_outputs else 1.0
        )  # a tied head expects it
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

    def _pack(
        self, sequences: Sequences, gates: Tensor | None, may_fill: bool
    ) -> tuple[Packed, Routing]:
        count = sum(map(len, sequences))
        tokens = Packed(sequences, self.device, bucket(count) - count if may_fill else 0)
        return tokens, Routing.of(tokens.owner, gates, self.is_compiled)

    def _encode(
        self, prompts: Sequences, gates: Tensor | None, may_fill: bool = True
    ) -> tuple[Tensor, Side]:
        tokens, routing = self._pack(prompts, gates, may_fill)
        padding = padding_bias(tokens.real, self.shared.compute_dtype)
        bias = self.encoder.position_bias(tokens.width)
        is_even = tokens.count == tokens.rows * tokens.width
        side = Side(
            tokens, routing, aligned(bias if is_even else bias + padding), self.dropout_rate
        )
        return self._run(self.encoder, tokens.ids, side, None, None, None), Side(
            tokens, routing, aligned(padding)
        )

    def forward(
        self, prompts: Sequences, answers: Sequences, gates: Tensor | None, all_tokens: bool = False
    ) -> Tensor:
        encoded, source = self._encode(prompts, gates, not all_tokens)
        tokens, routing = self._pack(
            [[self.start_id, *answer[:-1]] for answer in answers], gates, not all_tokens
        )
        bias = self.decoder.position_bias(tokens.width)  # being causal, it hides the padding too
        side = Side(tokens, routing, aligned(bias), self.dropout_rate)
        return (
            self._run(self.decoder, tokens.ids, side, encoded, source, None)[: tokens.count]
            * self.output_scale
        )

    def tree_states(self, prompts: Sequences, tree: Tree, gates: Tensor | None) -> Tensor:
        encoded, source = self._encode(prompts, gates)
        tokens = Packed([[self.start_id, *tree.tokens]] * len(prompts), self.device)
        depth = int(tree.depths.max()) + 1
        bias = self.decoder.position_bias(depth)[:, :, tree.depths[:, None], tree.depths]
        side = Side(
            tokens, Routing.of(tokens.owner, gates), bias.masked_fill(~tree.sees, -torch.inf)
        )
        states = (
            self._run(self.decoder, tokens.ids, side, encoded, source, None) * self.output_scale
        )
        return states.unflatten(0, (len(prompts), -1))

    def split_prompt(self, prompt: list[int]) -> tuple[list[int], list[int]]:
        return prompt, [self.start_id]

    def prefill(self, prompts: Sequences, gates: Tensor | None, cache: Cache, rows: slice) -> None:
        encoded, source = self._encode(prompts, gates)
        for block in self.decoder.block:
            block.remember(encoded, source, cache, rows)

    def step(self, tokens: Tensor, gates: Tensor | None, cache: Cache) -> Tensor:
        routing = Routing(torch.arange(len(tokens), device=self.device), gates)
        side = Side(
            None, routing, aligned(self.decoder.bias_at(-cache.answer_distances())[None, :, None])
        )
        source = Side(
            None, routing, aligned(padding_bias(cache.real_columns(), self.shared.compute_dtype))
        )
        return self._run(self.decoder, tokens, side, None, source, cache) * self.output_scale
