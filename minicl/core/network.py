"""A backbone with its adapters, on all processes of a run. It works on token ids."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import accumulate, chain
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.tokenizing import ExampleTokenizer, Vocabulary
from ..settings import Settings
from .adapters.fusing import fuse
from .adapters.topics import Reader
from .attach import Adapters
from .base_weights import BaseWeights
from .distributed import Distributed
from .messages import MiniclError, progress, warn
from .methods import Method, make_method
from .methods.base import hook_of
from .methods.baselines import Separate
from .methods.registry import KEYWORDS
from .methods.settings import AdapterSettings
from .models.fast_paths import FastPaths
from .models.kernels import token_losses
from .models.layers import Backbone
from .models.loading import (
    ModelFiles,
    grow_vocabulary,
    load_backbone,
)
from .models.packing import group_by_length, upload
from .models.placement import (
    DTYPES,
    cache_budget,
    choose_precision,
    default_token_budget,
    shard,
)
from .models.tokens import Pair, Sequences
from .tokenizers import load_tokenizer
from .tuning import Tuning, allowed_paths

T = TypeVar("T")
CPU = torch.device("cpu")
STAND_IN = Pair([0], [0])  # what a process computes when it has no example of its own


def check_placement(settings: Settings, method: Method, dist: Distributed) -> None:
    if settings.shard and method.trains_backbone:
        raise MiniclError(
            "--shard spreads frozen weights only, and this method trains them. Drop --shard."
        )
    if settings.quantize and (settings.shard or method.trains_backbone):
        cause = "--shard" if settings.shard else "a method that trains the backbone"
        raise MiniclError(
            f"--quantize {settings.quantize} cannot be used with {cause}. Drop one of them."
        )
    if settings.shard and dist.size == 1:
        warn("--shard does nothing with one process. Start several with torchrun --nproc-per-node.")


class Network:
    def __init__(
        self, files: ModelFiles, method: str | Method, settings: Settings, dist: Distributed
    ) -> None:
        self.files, self.settings, self.dist = files, settings, dist
        self.device = dist.device(settings.device)
        self.precision = choose_precision(settings.precision, self.device, files)
        method = make_method(method, settings)
        check_placement(settings, method, dist)
        self.is_sharded = settings.shard and dist.size > 1

        home = CPU if self.is_sharded else self.device
        self.backbone = backbone = load_backbone(
            files, DTYPES[self.precision], home, method.trains_backbone, settings.quantize
        )
        backbone.checkpointing = settings.grad_checkpointing
        backbone.allow(FastPaths(allowed_paths(settings, method, self.device, self.is_sharded)))
        self.own_dropout = backbone.dropout

        self.tokenizer = load_tokenizer(files.folder)
        self.new_rows: dict[str, Tensor] = {}  # of the vocabulary
        self.vocabulary = Vocabulary(
            self.tokenizer,
            backbone.is_encoder_decoder,
            backbone.stop_ids,
            backbone.context_length,
            settings.seed,
            rows=len(backbone.embedding.weight),
            on_new_token=self.grow_vocabulary,
        )
        # For examples that belong to no task.
        self.example_tokenizer = ExampleTokenizer(self.vocabulary, settings.tokenization)

        if self.is_sharded:
            shard(backbone, self.device, dist.size)
        options = AdapterSettings.among(vars(settings)).saved()
        options["targets"] = settings.targets or backbone.query_and_value
        # The built-in methods leave frozen weights alone, so only a user's needs watching.
        parts = [type(part) for part in method.modules() if isinstance(part, Method)]
        is_watched = not method.trains_backbone and any(cls not in KEYWORDS for cls in parts)
        for fused in backbone.fused() if is_watched else ():
            fused.joined()  # later, it would leave the method's views of the weights behind
        self.base_weights = BaseWeights(backbone, self._reload, is_watched, self.is_sharded)
        self.adapters = Adapters(backbone, method, feature_width=backbone.width, **options)
        self.adapters.follow_model()
        self.adapters.lora.fuse = fuse

        copies = 1 / dist.size if self.is_sharded else 1
        if method.trains_backbone:
            copies = 4  # with the gradient and AdamW's two moments
        self.token_budget = settings.token_budget or default_token_budget(
            backbone, self.device, copies
        )
        self.token_limit = math.inf  # of any batch, while a pass is repeated with less memory
        self.largest_batch = 0  # in tokens, among those of the current pass that can be split
        self.cache_budget = cache_budget(backbone, self.device, copies)
        self.tuning = Tuning(backbone, self.adapters.lora, self.device)

    def _reload(self) -> Backbone:
        # The files are opened again, since a change to a weight also shows in their memory map.
        files = ModelFiles(self.files.folder)
        return load_backbone(files, DTYPES[self.precision], CPU, False, self.settings.quantize)

    # State

    def grow_vocabulary(self) -> None:
        """Add rows for tokens past the table. It moves all losses, so it waits for a first use."""
        self.new_rows |= grow_vocabulary(self.backbone, self.tokenizer.size, self.settings.seed)

    def restore_vocabulary(self, saved: Mapping[str, Tensor]) -> None:
        if saved:
            self.grow_vocabulary()
        for name, rows in self.new_rows.items():
            rows.copy_(saved.get(name, rows))

    @property
    def changes_base(self) -> bool:
        """Whether the base model's weights may differ from those in its files."""
        return self.adapters.method.trains_backbone or bool(self.base_weights.changed())

    def base_head(self) -> Tensor:
        """Return the output matrix as the model's files have it, with any rows added since."""
        head = self.backbone.head.detach()
        if not self.changes_base:
            return head
        original = self._reload().head.to(head)
        return torch.cat([original, head[len(original) :]])

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        before = self.base_weights.state_dict()
        try:
            with self.adapters.undone_on_error():
                yield
        except BaseException:
            self.base_weights.load_state_dict(before)
            raise

    def broadcast_state(self) -> None:
        """Copy the first process's state to all, since unlike hardware rounds differently."""
        if self.dist.size > 1 and not self.adapters.method.trains_backbone:
            self.adapters.load_state_dict(self.dist.on_main(self.adapters.state_dict))
            if self.base_weights.changed():
                self.base_weights.load_state_dict(self.dist.on_main(self.base_weights.state_dict))

    # Forward passes. `task` is the index of a branch, or None to let the method choose.

    def features(self, prompts: Sequences) -> Tensor:
        """Return what gates read, each prompt's mean input embedding: [prompts, width]."""
        prompts = [getattr(prompt, "opening", ()) or prompt for prompt in prompts]
        tokens = np.fromiter(chain.from_iterable(prompts), np.int64)
        ids, places = np.unique(tokens, return_inverse=True)
        starts = upload([0, *accumulate(map(len, prompts))], self.device)[:-1]
        rows = self.backbone.embedding(upload(ids, self.device)).detach()  # fp32
        return F.embedding_bag(upload(places, self.device), rows, starts, mode="mean")

    def gates(self, prompts: Sequences, task: int | None) -> Tensor | None:
        """Return [prompts, branches], or None for all ones."""
        if not self.adapters.method.has_gates:
            return None
        is_by_task = type(self.adapters.method).gates is Separate.gates and task is not None
        if is_by_task and len(prompts) > 1:
            row = self.gates(prompts[:1], task)
            return row if row is None else row.expand(len(prompts), -1)
        with nullcontext() if self.backbone.training else self.adapters.seeded("gates"):
            gates = self.adapters.gates(self.features(prompts), task, prompts)
        from_turns = hook_of(self.adapters.method, "gates_from_turns")
        if from_turns and task is None and gates is not None:
            return from_turns(prompts, gates, self.reader)
        return gates

    @property
    def reader(self) -> Reader:
        def ids(text: str) -> list[int]:
            words = re.findall(r"\w+", text.casefold())
            return self.tokenizer.encode(" ".join(["", *words])) or [0]

        def embed(ids: Sequence[int]) -> Tensor:
            rows = len(self.backbone.embedding.weight)  # a tokenizer may have more tokens
            return self.backbone.embedding(upload(list(ids), self.device) % rows).detach()

        return Reader(ids, embed)

    def states(self, pairs: Sequence[Pair], task: int | None, all_tokens: bool = False) -> Tensor:
        """Return the states that predict the answers' tokens: [answer tokens, width]."""
        prompts, answers = zip(*pairs)
        gates = self.adapters.per_rank(self.gates(prompts, task))
        return self.backbone(self.with_learned(prompts, task), answers, gates, all_tokens)

    def with_learned(self, prompts: Sequences, task: int | None) -> Sequences:
        """Put the method's learned positions, if it has any, before each prompt as negative ids."""
        lora, hook = self.adapters.lora, hook_of(self.adapters.method, "prompt_embeddings")
        if hook is None:
            return prompts
        rows = hook(task) if lora.is_on and lora.task_count else None
        if rows is not None and (rows.dim() != 2 or rows.shape[1] != self.backbone.width):
            raise MiniclError(
                f"prompt_embeddings must return [positions, {self.backbone.width}], "
                f"not {list(rows.shape)}."
            )
        count = 0 if rows is None else len(rows)
        self.backbone.embedding.learned[0] = rows if count else None
        self.example_tokenizer.check_context(count + max(map(len, prompts)))
        return [[*range(-count, 0), *prompt] for prompt in prompts]

    def labels(self, pairs: Sequence[Pair]) -> Tensor:
        return upload([token for pair in pairs for token in pair.answer], self.device)

    def token_losses(
        self, pairs: Sequence[Pair], task: int | None, all_tokens: bool = False
    ) -> Tensor:
        states = self.states(pairs, task, all_tokens)
        return token_losses(states, self.backbone.head, self.labels(pairs))

    def example_losses(
        self, pairs: Sequence[Pair], task: int | None, all_tokens: bool = False
    ) -> Tensor:
        """Return the mean loss over each answer's tokens."""
        lengths = upload([len(pair.answer) for pair in pairs], self.device)
        losses = self.token_losses(pairs, task, all_tokens)
        return torch.segment_reduce(losses, "mean", lengths=lengths, unsafe=True)  # does not wait

    @torch.no_grad()
    def nll(self, pairs: Sequence[Pair], task: int | None) -> list[float]:
        return self.map_pairs(lambda batch: self.example_losses(batch, task).tolist(), pairs, task)

    # Dividing work into batches, and among the processes

    def map_batches(
        self,
        work: Callable[[list[int]], Sequence[T]],
        lengths: Sequence[int],
        budget: int,
        description: str,
        most_rows: int | None = None,
    ) -> list[T]:
        """Return `work`'s result for each item. It gets a batch of indices, longest first.

        Under sharding it may get none, and must then run the model on `STAND_IN`.
        """
        mine = self.dist.share(sorted(range(len(lengths)), key=lengths.__getitem__))

        def batches() -> list[list[int]]:
            groups = self.groups([lengths[index] for index in mine], budget, most_rows)
            return [[mine[place] for place in group] for group in groups]

        return self._mapped(work, batches, description)

    def map_pairs(
        self, work: Callable[[list[Pair]], Sequence[T]], pairs: Sequence[Pair], task: int | None
    ) -> list[T]:
        return self._mapped(
            lambda indices: work([pairs[index] for index in indices] or [STAND_IN]),
            lambda: [indices for indices, _ in self.micro_batches(pairs, task)],
            "reading",
        )

    def _mapped(
        self,
        work: Callable[[list[int]], Sequence[T]],
        make_batches: Callable[[], list[list[int]]],
        description: str,
    ) -> list[T]:
        def compute() -> list[tuple[int, T]]:
            batches, found = make_batches(), list[tuple[int, T]]()
            with progress(None, description, total=sum(map(len, batches)), delay=2) as bar:
                for indices, _ in self.padded_for_sync(batches, []):
                    found += zip(indices, work(indices))
                    bar.update(len(indices))
            return found

        with self.adapters.lora.unchanging():
            return self.in_order(self.retrying(compute))

    def groups(
        self, lengths: Sequence[int], budget: int, most_rows: int | None = None
    ) -> list[list[int]]:
        """Like `group_by_length`, within any limit that `retrying` has set."""
        groups = group_by_length(lengths, int(min(budget, self.token_limit)), most_rows)
        sizes = [len(group) * lengths[group[0]] for group in groups if len(group) > 1]
        self.largest_batch = max([self.largest_batch, *sizes])
        return groups

    def retrying(self, compute: Callable[[], T]) -> T:
        """Repeat a pass with batches of half the size, until it fits in memory.

        The pass must not communicate, so that one process can repeat it while the others wait.
        """
        limit, largest = self.token_limit, self.largest_batch
        is_first = True
        try:
            while True:
                self.largest_batch = 0
                try:
                    return compute()
                except torch.OutOfMemoryError:
                    may_fit_now = self.tuning.make_room() and is_first
                    # Sharded passes run in lockstep, and a single example cannot be split.
                    if self.is_sharded or not (self.largest_batch or may_fit_now):
                        raise
                is_first = False
                if not may_fit_now:
                    self.token_limit = self.largest_batch // 2
                    warn("Out of memory. Repeating a pass with smaller batches.")
        finally:
            self.token_limit, self.largest_batch = limit, largest

    def padded_for_sync(self, work: Sequence[T], stand_in: T) -> Iterator[tuple[T, bool]]:
        """Yield each item and whether it is real. Sharded processes need equally many passes."""
        rounds = self.dist.all_max(len(work)) if self.is_sharded else len(work)
        for item in work:
            yield item, True
        for _ in range(len(work), max(rounds, 1)):
            yield stand_in, False

    def micro_batches(
        self,
        pairs: Sequence[Pair],
        task: int | None,
        all_tokens: bool = False,
        most_rows: int | None = None,
    ) -> list[tuple[list[int], list[Pair]]]:
        """Split this process's share of the pairs into (indices, pairs) within the token budget."""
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
        for places in self.groups([lengths[index] - shared for index in mine], budget, most_rows):
            indices = [mine[place] for place in places]
            batches.append((indices, [pairs[index] for index in indices]))
        return batches

    def in_order(self, found: list[tuple[int, T]]) -> list[T]:
        """Gather (index, result) pairs from all processes, and return the results by index."""
        return [value for _, value in sorted(chain.from_iterable(self.dist.all_gather(found)))]
