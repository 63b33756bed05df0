"""Turn prompts and answers into the token ids that a backbone reads, and back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .messages import MiniclError
from .models.layers import Backbone
from .models.loading import grow_vocabulary
from .models.tokens import Pair, Sequences
from .tokenizers import Tokenizer

# A relative distance. SmolLM2's <|im_end|> is 0.014 from its nearest row before chat training,
# and 0.14 after it.
SAME_ROW = 0.05
ROWS_AT_ONCE = 4096


class Codec(NamedTuple):
    """How a task spells its text, for methods that read or write some."""

    encode: Callable[..., list[Pair]]  # takes prompts, and their answers or None
    decode: Callable[[Sequence[int]], str]
    end_id: int  # the token that ends an answer
    longest_answer: int  # in tokens


class Vocabulary:
    """A model's tokenizer, its special tokens, and the rows of its embedding table."""

    def __init__(self, tokenizer: Tokenizer, backbone: Backbone, seed: int) -> None:
        self.tokenizer, self.backbone, self.seed = tokenizer, backbone, seed
        self.is_encoder_decoder = backbone.is_encoder_decoder
        self.stop_ids = list(backbone.stop_ids)  # these end an answer in generation
        if tokenizer.eos_id is not None:
            self.stop_ids.insert(0, tokenizer.eos_id)
        if not self.stop_ids:
            raise MiniclError("The model names no EOS token. Set eos_token_id in its config.json.")
        self.eos_id = self.stop_ids[0]  # this ends an answer in training
        self.before: list[int] = []  # the tokens around every prompt
        self.after: list[int] = []
        if backbone.is_encoder_decoder:
            self.after = [self.eos_id]
        elif tokenizer.bos_id is not None:
            self.before = [tokenizer.bos_id]
        self.new_rows: dict[str, Tensor] = {}  # for tokens that the model's own tables lack

    def encode(self, prompts: Sequence[str], answers: Sequence[str] | None = None) -> list[Pair]:
        """Tokenize complete prompts, and their answers if there are any. Nothing is cut."""
        if isinstance(prompts, str) or (answers is not None and len(answers) != len(prompts)):
            raise MiniclError("encode takes a list of prompts, and a list of as many answers.")
        ids_of = self.tokenizer.encode
        pairs = []
        for index, prompt in enumerate(prompts):
            answer = [] if answers is None else [*ids_of(answers[index]), self.eos_id]
            pairs.append(Pair(self.framed(ids_of(prompt)), answer))
        self.check_pairs(pairs)
        return pairs

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)

    def framed(self, prompt: list[int]) -> list[int]:
        """Add the special tokens. A backbone cannot read a prompt with no token at all."""
        return self.before + prompt + self.after or [self.eos_id]

    def check_pairs(self, pairs: Sequence[Pair]) -> None:
        self.make_rows_for([ids for pair in pairs for ids in pair])
        self.check_context(max((len(x.prompt) + len(x.answer) for x in pairs), default=0))

    def check_context(self, length: int) -> None:
        context = self.backbone.context_length
        if length > context and not self.is_encoder_decoder:
            raise MiniclError(
                f"A prompt and its answer may take {length} tokens, past the model's context "
                f"length of {context}. Lower --max-source-length or the answers' length."
            )

    def can_write(self, token: int) -> bool:
        """Return whether the head can tell a token from all others.

        The rows of tokens that never occurred in training are nearly equal, and adapters do not
        change them.
        """
        head = self.backbone.head.detach()
        if token >= len(head):  # it will get a random row
            return True
        row = head[token].float()
        gaps = torch.cat([(rows.float() - row).norm(dim=1) for rows in head.split(ROWS_AT_ONCE)])
        return int((gaps <= SAME_ROW * row.norm()).sum()) == 1

    def make_rows_for(self, sequences: Sequences) -> None:
        """Grow the tables if a token lies past them. That moves all losses, so it is put off."""
        rows = len(self.backbone.embedding.weight)
        if self.tokenizer.size > rows and any(max(ids, default=0) >= rows for ids in sequences):
            self.grow()

    def grow(self) -> None:
        self.new_rows |= grow_vocabulary(self.backbone, self.tokenizer.size, self.seed)

    def shrink(self) -> None:
        """Take the added rows away, as before loading a state that may lack them."""
        for name, rows in self.new_rows.items():
            table: Any = self.backbone.get_submodule(name)
            own = table.weight.detach()[: -len(rows)].clone()
            table.weight = nn.Parameter(own, table.weight.requires_grad)
        self.new_rows = {}

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        if saved:
            self.grow()
        for name, rows in self.new_rows.items():
            rows.copy_(saved.get(name, rows))
