"""Choosing the next tokens. A search returns, at each step, the rows that go on and the token that each reads next."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ..settings import Decoding
from ..utils.seeds import derive_seed


def penalize(scores: Tensor, seen: Tensor | None, penalty: float) -> Tensor:
    if seen is None:
        return scores
    return torch.where(seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)


def draw(logits: Tensor, uniforms: Tensor, decoding: Decoding) -> Tensor:
    """One token per row, by the inverse of its cumulative distribution."""
    ranked, tokens = (logits.double() / (decoding.temperature or 1)).sort(
        descending=True, stable=True
    )
    chances = ranked[:, : decoding.top_k].softmax(-1)
    if decoding.top_p is not None:
        chances = chances * (chances.cumsum(-1) - chances < decoding.top_p)
    cumulative = chances.cumsum(-1)
    return tokens.gather(
        1, torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:])
    ).squeeze(1)


class SinglePath:
    """Greedy, or sampled from a stream of each prompt's own, so that the batch has no say."""

    def __init__(self, seeds: Sequence[int], decoding: Decoding, stop_ids: Collection[int]) -> None:
        self.seeds, self.decoding, self.stop_ids = seeds, decoding, stop_ids
        self.answers: list[list[int]] = [[] for _ in seeds]
        self.owners = list(range(len(seeds)))  # the prompt of each row

    def advance(
        self, logits: Tensor, seen: Tensor | None, step: int, is_last: bool
    ) -> tuple[list[int], list[int]]:
        logits = penalize(logits, seen, self.decoding.repetition_penalty)
        if self.decoding.temperature:
            uniforms = [derive_seed(self.seeds[owner], step) / 2**63 for owner in self.owners]
            tokens = draw(
                logits, logits.new_tensor(uniforms, dtype=torch.float64), self.decoding
            ).tolist()
        else:
            tokens = logits.argmax(-1).tolist()
        alive = [row for row, token in enumerate(tokens) if token not in self.stop_ids]
        for row in alive:
            self.answers[self.owners[row]].append(tokens[row])
        # The last rows fill the places of finished ones, so that little of the cache moves.
        count = len(alive)
        rows = [alive.pop() if tokens[row] in self.stop_ids else row for row in range(count)]
        self.owners = [self.owners[row] for row in rows]
        return rows, [tokens[row] for row in rows]


class BeamSearch:
    """An answer's score is its mean log-probability per token."""

    def __init__(self, seeds: Sequence[int], decoding: Decoding, stop_ids: Collection[int]) -> None:
        self.decoding, self.stop_ids = decoding, stop_ids
        self.finished: list[list[tuple[float, list[int]]]] = [
            [] for _ in seeds
        ]  # each prompt's best, best first
        self.owners = list(
            range(len(seeds))
        )  # the prompts still searched; each has equally many rows
        self.beams: list[tuple[float, list[int]]] = [(0.0, []) for _ in seeds]

    @property
    def answers(self) -> list[list[int]]:
        return [finished[0][1] for finished in self.finished]

    def advance(
        self, logits: Tensor, seen: Tensor | None, step: int, is_last: bool
    ) -> tuple[list[int], list[int]]:
        width, vocabulary, rows_each = (
            self.decoding.num_beams,
            logits.shape[1],
            len(logits) // len(self.owners),
        )
        totals = penalize(logits.log_softmax(-1), seen, self.decoding.repetition_penalty)
        totals = (totals + logits.new_tensor([total for total, _ in self.beams])[:, None]).view(
            len(self.owners), -1
        )
        best = totals.topk(
            min(totals.shape[1], width * (1 + len(self.stop_ids)))
        )  # enough that `width` go on
        owners, kept = [], []
        for place, (owner, values, cells) in enumerate(
            zip(self.owners, best.values.tolist(), best.indices.tolist())
        ):
            finished, running = self.finished[owner], []
            for position, (total, cell) in enumerate(zip(values, cells)):
                row, token = place * rows_each + cell // vocabulary, cell % vocabulary
                answer = self.beams[row][1] + [token] * (token not in self.stop_ids)
                if token not in self.stop_ids and not is_last:
                    running.append((row, total, answer))
                elif position < width:
                    finished.append((total / (step + 1), answer))
            finished[:] = sorted(finished, key=lambda entry: -entry[0])[:width]
            if running and (len(finished) < width or running[0][1] / (step + 1) > finished[-1][0]):
                owners.append(owner)
                kept += running[:width]
        self.owners, self.beams = owners, [(total, answer) for _, total, answer in kept]
        return [row for row, _, _ in kept], [answer[-1] for _, _, answer in kept]
