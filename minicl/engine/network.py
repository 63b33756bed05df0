"""A backbone with its adapters and its tokenizer, on the processes of a run. It works on token ids."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..attach import Adapters
from ..data.tokenizing import ExampleTokenizer, make_example_tokenizer
from ..hub import resolve_model
from ..messages import MiniclError, warn
from ..methods import Method, make_method
from ..methods.base import hook_of
from ..models.compiling import has_compiler
from ..models.kernels import token_losses
from ..models.loading import (
    ModelFiles,
    check_architecture,
    check_config,
    grow_vocabulary,
    load_backbone,
)
from ..models.packing import Pair, Sequences, group_by_length, upload
from ..models.placement import DTYPES, choose_precision, default_token_budget, shard
from ..settings import PER_TASK, AdapterSettings, Settings
from ..tokenizers import load_tokenizer
from .distributed import Distributed

T = TypeVar("T")
STAND_IN = Pair([0], [0])


def open_model(
    model: str | os.PathLike, dist: Distributed, revision: str | None = None
) -> ModelFiles:
    def fetch() -> Path:
        # A model that will be refused is refused before its weights download.
        folder = resolve_model(model, weights=False, revision=revision, check=check_architecture)
        if not os.path.isdir(os.path.expanduser(model)) and not any(folder.glob("*.safetensors")):
            check_config(folder)
            load_tokenizer(folder)
        return resolve_model(model, revision=revision).absolute()

    folder = dist.on_main(fetch)
    return ModelFiles(
        folder if Path(folder, "config.json").exists() else fetch()
    )  # on another node


class Network:
    def __init__(
        self, files: ModelFiles, method: str | Method, settings: Settings, dist: Distributed
    ) -> None:
        self.files, self.dist = files, dist
        self.device = dist.device(settings.device)
        self.precision = choose_precision(settings.precision, self.device, files)
        method = make_method(method, settings)
        if settings.shard and method.trains_backbone:
            raise MiniclError(
                "--shard spreads frozen weights only, and this method trains them. Drop --shard."
            )
        if settings.quantize and (settings.shard or method.trains_backbone):
            cause = "--shard" if settings.shard else "a method that trains the backbone"
            raise MiniclError(
                f"--quantize {settings.quantize} cannot be used with {cause}. Drop one of them."
            )
        self.is_sharded = settings.shard and dist.size > 1
        if settings.shard and not self.is_sharded:
            warn(
                "--shard does nothing with one process. Start several with torchrun --nproc-per-node."
            )
        home = torch.device("cpu") if self.is_sharded else self.device
        self.backbone = backbone = load_backbone(
            files, DTYPES[self.precision], home, method.trains_backbone, settings.quantize
        )
        backbone.checkpointing, backbone.flash_prefix = (
            settings.grad_checkpointing,
            settings.flash_prefix,
        )
        self.own_dropout = backbone.dropout
        self.settings, self.tokenizer = settings, load_tokenizer(files.folder)
        self.example_tokenizer = self.encoder_for({})
        self.new_rows: dict[str, Tensor] = {}
        if self.is_sharded:
            shard(backbone, self.device, dist.size)
        options = AdapterSettings.among(vars(settings)).saved()
        options["targets"] = settings.targets or backbone.query_and_value
        self.adapters = Adapters(backbone, method, feature_width=backbone.width, **options)
        copies = (
            4 if method.trains_backbone else 1 / dist.size if self.is_sharded else 1
        )  # 4: with gradient and AdamW
        self.token_budget = settings.token_budget or default_token_budget(
            backbone, self.device, copies
        )
        self.compiles = settings.compile and self._allows("--compile") and has_compiler(self.device)
        self.uses_graphs = settings.cuda_graphs and self._allows("--cuda-graphs")

    def _allows(self, flag: str) -> bool:
        """Compiled code and graphs need weights that stay as they are, and layers that run no foreign code."""
        has_hooks = any(
            hook_of(self.adapters.method, name) for name in ("adapt_layer", "observe_layer")
        )
        causes = {
            "--shard": self.is_sharded,
            "--quantize": self.settings.quantize,
            "this method": has_hooks,
        }
        if cause := next((name for name, holds in causes.items() if holds), None):
            warn(f"{flag} does not work with {cause}. Going on without {flag}.")
        return cause is None

    def encoder_for(self, values: Mapping[str, Any]) -> ExampleTokenizer:
        """With a task's own settings, where `values` has them."""
        settings = replace(
            self.settings, **{name: values[name] for name in PER_TASK if name in values}
        )
        backbone = self.backbone
        encoder = make_example_tokenizer(
            self.tokenizer,
            settings,
            backbone.is_encoder_decoder,
            backbone.stop_ids,
            backbone.context_length,
        )
        encoder.rows, encoder.on_new_token = len(backbone.embedding.weight), self.grow_vocabulary
        return encoder

    def grow_vocabulary(self) -> None:
        """Only once a token past the table is used, since new rows move every loss and rule out an adapter."""
        self.new_rows |= grow_vocabulary(self.backbone, self.tokenizer.size, self.settings.seed)

    def restore_vocabulary(self, saved: Mapping[str, Tensor]) -> None:
        if saved:
            self.grow_vocabulary()
        for name, rows in self.new_rows.items():
            rows.copy_(saved.get(f"vocabulary.{name}", rows))

    def features(self, prompts: Sequences) -> Tensor:
        """What gates read, the mean frozen input embedding of each prompt: [prompts, width]."""
        ids, places = np.unique(
            np.fromiter(chain.from_iterable(prompts), np.int64), return_inverse=True
        )
        starts = upload([0, *accumulate(map(len, prompts))], self.device)[:-1]
        rows = self.backbone.embedding(upload(ids, self.device)).detach()  # fp32
        return F.embedding_bag(upload(places, self.device), rows, starts, mode="mean")

    def gates(self, prompts: Sequences, task: int | None) -> Tensor | None:
        """[prompts, branches], or None for all ones."""
        if not self.adapters.method.has_gates:
            return None
        with nullcontext() if self.backbone.training else self.adapters.seeded("gates"):
            return self.adapters.gates(self.features(prompts), task, prompts)

    def states(self, pairs: Sequence[Pair], task: int | None, all_tokens: bool = False) -> Tensor:
        prompts, answers = zip(*pairs)
        return self.backbone(
            prompts, answers, self.adapters.per_rank(self.gates(prompts, task)), all_tokens
        )

    def labels(self, pairs: Sequence[Pair]) -> Tensor:
        return upload([token for pair in pairs for token in pair.answer], self.device)

    def token_losses(
        self, pairs: Sequence[Pair], task: int | None, all_tokens: bool = False
    ) -> Tensor:
        return token_losses(
            self.states(pairs, task, all_tokens), self.backbone.head, self.labels(pairs)
        )

    def example_losses(
        self, pairs: Sequence[Pair], task: int | None, all_tokens: bool = False
    ) -> Tensor:
        """The mean over each answer's tokens."""
        lengths = torch.tensor([len(pair.answer) for pair in pairs], device=self.device)
        return torch.segment_reduce(
            self.token_losses(pairs, task, all_tokens), "mean", lengths=lengths
        )

    def padded_for_sync(self, work: Sequence[T], stand_in: T) -> Iterator[tuple[T, bool]]:
        """Each item, and whether it is real. Sharded processes must all run the backbone equally often."""
        rounds = self.dist.all_max(len(work)) if self.is_sharded else len(work)
        for index in range(max(rounds, 1)):
            yield (work[index], True) if index < len(work) else (stand_in, False)

    def micro_batches(
        self, pairs: Sequence[Pair], task: int | None, all_tokens: bool = False
    ) -> list[tuple[list[int], list[Pair]]]:
        """This process's part of the pairs, in groups that fit the token budget, each with its indices."""
        lengths = [len(pair.prompt) + len(pair.answer) for pair in pairs]
        mine = self.dist.share(sorted(range(len(pairs)), key=lengths.__getitem__))
        shared = 0  # leading tokens that are computed once for all rows
        if mine and not all_tokens and not self.backbone.is_encoder_decoder:
            stride = 1 + len(mine) // 256  # a sample is enough for an estimate
            prompts = [pairs[index].prompt for index in mine[::stride]]
            shared = self.backbone.shareable(prompts, self.gates(prompts, task))
            shared = min(shared, lengths[mine[0]] - 1)
        shared -= shared // 8  # each row still keeps its own copy of the prefix's keys and values
        budget = max(self.token_budget - shared, self.token_budget // 2)
        batches = []
        for places in group_by_length([lengths[index] - shared for index in mine], budget):
            indices = [mine[place] for place in places]
            batches.append((indices, [pairs[index] for index in indices]))
        return batches

    @torch.no_grad()
    def nll(self, pairs: Sequence[Pair], task: int | None) -> list[float]:
        found: list[tuple[int, float]] = []
        for (indices, batch), _ in self.padded_for_sync(
            self.micro_batches(pairs, task), ([], [STAND_IN])
        ):
            found += zip(indices, self.example_losses(batch, task).tolist())
        return self.in_order(found)

    def in_order(self, found: list[tuple[int, T]]) -> list[T]:
        """All processes' results, by index."""
        return [value for _, value in sorted(chain.from_iterable(self.dist.all_gather(found)))]

    def broadcast_state(self) -> None:
        """Gives every process the first one's state: on unlike hardware, a decomposition rounds differently."""
        if self.dist.size > 1 and not self.adapters.method.trains_backbone:
            self.adapters.load_state_dict(self.dist.on_main(self.adapters.state_dict))
