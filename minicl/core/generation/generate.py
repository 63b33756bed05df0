"""Batched text generation for both T5 and LLaMA."""

from collections import Counter
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..batching import STAND_IN, grouped, in_lockstep, map_batches
from ..messages import MiniclError
from ..models.cache import Cache
from ..models.matmul import product
from ..models.packing import upload
from ..models.tokens import Pair, Sequences
from ..network import Network
from ..settings import USUAL_ANSWER, Decoding
from ..utils.options import as_list
from ..utils.seeds import derive_seed
from .search import BeamSearch, SinglePath
from .steps import ROOM, Steps, joined

DEFAULT_BATCH_SIZE = 128
GREEDY = Decoding()


@torch.inference_mode(False)  # a kept cache from that mode could not be used outside it
@torch.no_grad()
def generate(
    network: Network,
    prompts: Sequences,
    decoding: Decoding = GREEDY,
    task: int | list[int] | None = None,
) -> list[list[int]]:
    """Return each prompt's answer as token ids, without the end token, on all processes.

    `task` is the index of a branch, or None to let the method choose. Under a method that uses
    one branch at a time, it may be a list with each prompt's branch, or -1 for none.
    """
    if any(isinstance(prompt, str | Pair) for prompt in prompts):
        raise MiniclError("generate takes lists of token ids, such as each pair's prompt.")
    if unknown := set(as_list(task)) - set(range(-1, network.task_count)):
        raise MiniclError(f"There is no task {min(unknown)}. They are counted from 0.")
    steps = decoding.max_new_tokens or USUAL_ANSWER
    network.vocabulary.check_context(max(map(len, prompts), default=0) + steps)
    stop_ids = [*network.vocabulary.stop_ids, *as_list(decoding.stop_ids)]
    decoding = replace(decoding, stop_ids=stop_ids)
    seeds = sampling_seeds(prompts, decoding)

    def answer(indices: list[int]) -> list[list[int]]:
        batch = [prompts[index] for index in indices] or [STAND_IN.prompt]
        own_seeds = [seeds[index] for index in indices] or [0]
        own_task = [task[index] for index in indices] or [0] if isinstance(task, list) else task
        return generate_batch(network, batch, own_seeds, own_task, decoding, steps)

    lengths = [decoding.num_beams * (len(prompt) + steps) for prompt in prompts]
    batch_size = decoding.batch_size or DEFAULT_BATCH_SIZE
    return map_batches(network, answer, lengths, network.cache_budget, "generating", batch_size)


def sampling_seeds(prompts: Sequences, decoding: Decoding) -> list[int]:
    """Derive a seed from each prompt's tokens, so that samples do not depend on the batching."""
    if not decoding.temperature:
        return [0] * len(prompts)
    seeds = []
    occurrences: Counter[tuple[int, ...]] = Counter()
    for prompt in map(tuple, prompts):
        occurrences[prompt] += 1  # a repeated prompt gets a new sample
        seeds.append(derive_seed(decoding.seed, occurrences[prompt], *prompt))
    return seeds


def prefill(
    network: Network, prompts: Sequences, task: int | list[int] | None, steps: int
) -> tuple[Steps, Tensor]:
    """Cache prompts, sorted longest first. Return what decodes them, and its first input."""
    backbone = network.backbone
    gates = network.rank_gates(prompts, task)
    prompts = network.with_learned(prompts, None if isinstance(task, list) else task)
    contexts, histories = zip(*(backbone.split_prompt(list(prompt)) for prompt in prompts))
    places = np.zeros((2, len(prompts)), np.int64)
    places[int(backbone.is_encoder_decoder)] = list(map(len, contexts))
    position, source_length = places.max(1).tolist()
    cache = Cache(len(prompts), position + min(steps, ROOM), source_length, network.device)
    shared = backbone.shareable(prompts, gates)
    groups = grouped(network, [len(prompt) - shared for prompt in prompts], network.token_budget)
    for group, _ in in_lockstep(network, groups, groups[-1]):
        part = slice(group[0], group[-1] + 1)
        part_gates = None if gates is None else gates[part]
        backbone.prefill(contexts[part], part_gates, cache, part)
    tokens = upload([history[-1] for history in histories], network.device)
    return Steps(network, gates, cache, places), tokens


def generate_batch(
    network: Network,
    prompts: Sequences,
    seeds: list[int],
    task: int | list[int] | None,
    decoding: Decoding,
    steps: int,
) -> list[list[int]]:
    """Generate up to `steps` tokens for one batch of prompts, sorted longest first."""
    device, head = network.device, network.backbone.head
    stepper, tokens = prefill(network, prompts, task, steps)
    if decoding.num_beams == 1:
        stepper = joined(network, [stepper])

    seen = None
    if decoding.repetition_penalty != 1:
        histories = [network.backbone.split_prompt(list(prompt))[1] for prompt in prompts]
        seen = token_mask(histories, len(head)).to(device, non_blocking=True)
    search_class = BeamSearch if decoding.num_beams > 1 else SinglePath
    search = search_class(seeds, decoding, set(as_list(decoding.stop_ids)))
    total = torch.zeros((), device=device)  # checked at the end, since each check is a wait

    # Decode. `search.owners` lists the unfinished prompts. A sharded process that has none left
    # must keep running the model until all the others have finished too.
    for step in range(steps):
        hidden = stepper.take(tokens)
        if search.owners:
            logits = product(hidden, head).float()
            total += 0 * logits.sum()
            kept, chosen = search.advance(logits, seen, step, step == steps - 1)

        unfinished = len(search.owners)
        if network.is_sharded:
            unfinished = network.dist.all_max(unfinished)
        if not unfinished:
            break

        if search.owners:
            rows, tokens = upload([kept, chosen], device)
            stepper.select(kept)
            if seen is not None:
                seen = seen[rows].scatter_(1, tokens[:, None], True)
    require_finite(total)
    return search.answers


def require_finite(scores: Tensor) -> Tensor:
    if not bool(scores.isfinite().all()):
        raise MiniclError(
            "The model's output is not finite. Check its weights, or use a higher precision."
        )
    return scores


def token_mask(sequences: Sequences, vocabulary: int) -> Tensor:
    """Return whether each token occurs in each sequence: [sequences, vocabulary]."""
    counts = [torch.bincount(torch.tensor(ids), minlength=vocabulary) for ids in sequences]
    return torch.stack(counts).bool()
