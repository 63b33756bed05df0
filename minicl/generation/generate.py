"""One generation loop for both backbones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from ..data.tokenizing import ExampleTokenizer
from ..engine.network import STAND_IN, Network
from ..messages import MiniclError, progress
from ..models.cache import Cache
from ..models.matmul import product
from ..models.packing import Pair, Sequences, group_by_length
from ..settings import Decoding
from ..utils.options import as_list
from ..utils.seeds import derive_seed
from .search import BeamSearch, SinglePath
from .steps import GraphedSteps, Steps

MOST_ROWS = 128
CPU_CACHE_BYTES = 1 << 30
GREEDY = Decoding()


def generate(
    network: Network,
    pairs: Sequence[Pair],
    task: int | None,
    decoding: Decoding = GREEDY,
    tokenizer: ExampleTokenizer | None = None,
) -> list[str]:
    """`tokenizer` is the one that made the pairs, if it is not the network's."""
    tokenizer = tokenizer or network.example_tokenizer
    return [
        tokenizer.decode(ids) for ids in generate_ids(network, pairs, task, decoding, tokenizer)
    ]


@torch.no_grad()
def generate_ids(
    network: Network,
    pairs: Sequence[Pair],
    task: int | None,
    decoding: Decoding,
    tokenizer: ExampleTokenizer,
) -> list[list[int]]:
    """Without the end token."""
    prompts = [pair.prompt for pair in pairs]
    steps = decoding.max_new_tokens or tokenizer.settings.max_target_length
    tokenizer.check_context(max(map(len, prompts), default=0) + steps)
    decoding = replace(decoding, stop_ids=[*tokenizer.stop_ids, *as_list(decoding.stop_ids)])
    seeds, occurrences = [], Counter[tuple[int, ...]]()
    for prompt in map(tuple, prompts if decoding.temperature else []):
        occurrences[prompt] += 1  # a repeated prompt gets a new sample
        seeds.append(derive_seed(decoding.seed, occurrences[prompt], *prompt))
    mine = network.dist.share(sorted(range(len(prompts)), key=lambda index: len(prompts[index])))
    lengths = [decoding.num_beams * (len(prompts[index]) + steps) for index in mine]
    groups = group_by_length(lengths, cache_budget(network), decoding.batch_size or MOST_ROWS)
    found: list[tuple[int, list[int]]] = []
    with (
        progress(None, "generating", total=len(mine), delay=2) as bar,
        network.adapters.lora.unchanging(),
    ):
        for group, is_real in network.padded_for_sync(groups, []):
            indices = [mine[place] for place in group]
            batch = [prompts[index] for index in indices] if is_real else [STAND_IN.prompt]
            batch_seeds = (
                [seeds[index] for index in indices] if seeds and is_real else [0] * len(batch)
            )
            answers = generate_batch(network, batch, batch_seeds, task, decoding, steps)
            found += zip(indices, answers)
            bar.update(len(indices))
    return network.in_order(found)


def cache_budget(network: Network) -> int:
    """In tokens."""
    room = CPU_CACHE_BYTES
    if network.device.type == "cuda":
        room = (
            torch.cuda.mem_get_info()[0]
            + torch.cuda.memory_reserved()
            - torch.cuda.memory_allocated()
        ) // 3
    return room // (
        network.backbone.cached_per_token * network.backbone.embedding.compute_dtype.itemsize
    )


def generate_batch(
    network: Network,
    prompts: Sequences,
    seeds: list[int],
    task: int | None,
    decoding: Decoding,
    steps: int,
) -> list[list[int]]:
    """The prompts come longest first."""
    backbone, device, head = network.backbone, network.device, network.backbone.head
    gates = network.adapters.per_rank(network.gates(prompts, task))
    contexts, histories = zip(*(backbone.split_prompt(list(prompt)) for prompt in prompts))
    is_graphed = network.uses_graphs and decoding.num_beams == 1
    cache = Cache(list(map(len, contexts)), steps, device, is_fixed=is_graphed)
    shared = backbone.shareable(prompts, gates)
    groups = group_by_length([len(prompt) - shared for prompt in prompts], network.token_budget)
    for group, _ in network.padded_for_sync(groups, groups[-1]):
        part = slice(group[0], group[-1] + 1)
        backbone.prefill(contexts[part], None if gates is None else gates[part], cache, part)

    seen = None
    if decoding.repetition_penalty != 1:
        marks = [
            torch.bincount(torch.tensor(history), minlength=len(head)) for history in histories
        ]
        seen = torch.stack(marks).bool().to(device)  # [rows, vocabulary]
    stop_ids = set(as_list(decoding.stop_ids))
    search = (BeamSearch if decoding.num_beams > 1 else SinglePath)(seeds, decoding, stop_ids)
    tokens = torch.tensor([history[-1] for history in histories], device=device)
    stepper = (GraphedSteps if is_graphed else Steps)(backbone, gates, cache)
    for step in range(steps):
        hidden = stepper.take(tokens)
        if search.owners:  # if not, this process only keeps its sharded peers company
            logits = product(hidden, head).float()
            if not bool(logits.sum().isfinite()):
                raise MiniclError(
                    "The model's output is not finite. Check its weights, or use a higher precision."
                )
            kept, chosen = search.advance(logits, seen, step, step == steps - 1)
        if not (network.dist.all_max(len(search.owners)) if network.is_sharded else search.owners):
            break
        if search.owners:
            rows, tokens = torch.tensor([kept, chosen], device=device)
            stepper.select(rows)
            seen = None if seen is None else seen[rows].scatter_(1, tokens[:, None], True)
    return search.answers
