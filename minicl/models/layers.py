"""What the backbones share. The residual stream is always fp32; a layer casts to its own `compute_dtype`."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import kernels
from .cache import Cache
from .matmul import cast, linear
from .nf4 import NF4Product
from .packing import Routing, Sequences, Tree


def placeholder(*shape: int) -> nn.Parameter:
    """Takes no memory, and cannot be computed with until the loader replaces it."""
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


class Layer(nn.Module):
    compute_dtype = torch.float32
    overflows_fp16 = False


class Linear(Layer):
    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = placeholder(out_features, in_features)
        self.bias = placeholder(out_features) if bias else None
        self.absmax: nn.Parameter | None = None  # with it, `weight` holds NF4 codes

    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        x = cast(x, self.compute_dtype)
        if self.absmax is None:
            y = linear(x, cast(self.weight, self.compute_dtype))
        else:
            y = NF4Product.apply(x, self.weight, self.absmax, (self.out_features, self.in_features))
        return y if self.bias is None else y + self.bias.to(y.dtype)


class Embedding(Layer):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = placeholder(rows, width)

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight).float()


class RMSNorm(Layer):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = placeholder(width), eps

    def forward(self, x: Tensor) -> Tensor:
        return cast(
            kernels.rms_norm(x, cast(self.weight, torch.float32), self.eps), self.compute_dtype
        )


class Backbone(nn.Module):
    """A language model on packed tokens. Parameters carry their Hugging Face names.

    `gates` is [examples, any width] or None, and reaches each projection in its `Routing`.
    """

    is_encoder_decoder: bool
    embedding_names: tuple[
        str, ...
    ]  # what a file may call the input embedding, the parameter's own name first
    leftovers: str  # a pattern for unused tensors that published files hold
    query_and_value: tuple[str, str]
    width: int
    context_length: int
    cached_per_token: int  # numbers that generation keeps for a token
    stop_ids: list[int]
    dropout: float
    lm_head: Embedding | None
    checkpointing = False
    flash_prefix = False
    is_compiled = False

    @property
    def embedding(self) -> Embedding:
        return self.get_submodule(self.embedding_names[0].removesuffix(".weight"))  # type: ignore[return-value]

    @property
    def head(self) -> Tensor:
        table = self.embedding if self.lm_head is None else self.lm_head
        return table.weight.to(table.compute_dtype)

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    @property
    def dropout_rate(self) -> float:
        return self.dropout if self.training else 0.0

    def run_block(self, block: nn.Module, x: Tensor, *arguments: Any) -> Tensor:
        if self.is_compiled and not x.requires_grad:
            x = (
                x.detach().requires_grad_()
            )  # or the first block would be compiled apart from the others
        if self.checkpointing and torch.is_grad_enabled():
            from torch.utils.checkpoint import checkpoint

            # The reentrant kind passes no gradient through a frozen embedding.
            return checkpoint(block, x, *arguments, use_reentrant=False)
        return block(x, *arguments)

    def blocks(self) -> Iterable[nn.Module]:
        raise NotImplementedError

    def shareable(self, prompts: Sequences, gates: Tensor | None) -> int:
        """How many leading tokens of these prompts need computing only once."""
        return 0

    def forward(
        self, prompts: Sequences, answers: Sequences, gates: Tensor | None, all_tokens: bool = False
    ) -> Tensor:
        """The states that predict the answers' tokens: [answer tokens, width].

        With `all_tokens`, every projection sees every token of every example, and no filler.
        """
        raise NotImplementedError

    def tree_states(self, prompts: Sequences, tree: Tree, gates: Tensor | None) -> Tensor:
        """The state at each node of a tree of answers, after each prompt, which runs once: [prompts, nodes, width]."""
        raise NotImplementedError

    def split_prompt(self, prompt: list[int]) -> tuple[list[int], list[int]]:
        """What `prefill` reads, and the history that decoding starts from; `step` gets its last token."""
        raise NotImplementedError

    def prefill(self, prompts: Sequences, gates: Tensor | None, cache: Cache, rows: slice) -> None:
        raise NotImplementedError

    def step(self, tokens: Tensor, gates: Tensor | None, cache: Cache) -> Tensor:
        """Reads one more token per row: [rows] -> [rows, width]."""
        raise NotImplementedError
