"""Keep the base model's general ability with `--base-kl`, by self-generated replay.

    L = L_task + C * KL(base || model), a mean over the answer tokens of general examples

The base model's hidden states are computed once, so no step runs it, and no copy of it is kept.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..core.adapters.state import as_notes, read_notes
from ..core.messages import MiniclError
from ..core.models.tokens import Pair
from ..core.network import Network
from ..core.training.handle import Loss, Model
from ..core.utils.seeds import shuffled
from ..data.example import Example, fingerprint
from ..store.history import History

FEWEST_PROMPTS, MOST_PROMPTS = 10, 500  # of one file
MOST_HELD_OUT = 32
TASK_EXAMPLES_PER_GENERAL = 4


@dataclass
class GeneralExample:
    prompt: Example
    is_given: bool  # by the user, rather than written by the model
    is_held_out: bool  # from training, to measure the drift
    added_after: int  # this many stages
    pair: Pair | None = None  # with the base model's answer, once it has written one
    states: Tensor = field(default_factory=lambda: torch.empty(0))  # its [answer tokens, width]


@dataclass
class General:
    examples: list[GeneralExample] = field(default_factory=list)

    def add(self, prompts: Sequence[Example], is_given: bool, stages: int) -> bool:
        """Add the prompts that are new, and return whether there were any."""
        known = {example.prompt.prompt for example in self.examples}
        new = {x.prompt: x for x in prompts if x.prompt not in known}.values()
        held_out = min(MOST_HELD_OUT, len(new) // 5)
        for index, prompt in enumerate(new):
            self.examples.append(GeneralExample(prompt, is_given, index < held_out, stages))
        return bool(new)

    def pairs(self, is_held_out: bool) -> list[Pair]:
        return [x.pair for x in self.examples if x.pair and x.is_held_out == is_held_out]

    def unanswered(self, to_train: bool) -> list[GeneralExample]:
        return [x for x in self.examples if not x.pair and (to_train or x.is_held_out)]

    def divergence(self, model: Model, base_head: Tensor, weight: float = 1.0) -> Loss:
        """Return the loss `weight * KL(base || model)`, for any of these examples' pairs."""
        targets = {id(example.pair): example.states for example in self.examples}

        def summed(pairs: Sequence[Pair]) -> Tensor:
            target = torch.cat([targets[id(pair)] for pair in pairs])
            target = target.to(base_head.device, non_blocking=True)
            return weight * model.kl(model.states(pairs), target, base_head)

        return summed

    def extra_loss(
        self, network: Network, weight: float, batch_size: int
    ) -> Callable[[Model, int], Tensor]:
        """Return what a `Trainer` adds at each step. The examples are shuffled for each pass."""
        pairs, base_head = self.pairs(is_held_out=False), network.base_head()
        size = min(len(pairs), math.ceil(batch_size / TASK_EXAMPLES_PER_GENERAL))

        def add_gradient(model: Model, step: int) -> Tensor:
            epoch, place = divmod(step, len(pairs) // size)
            order = shuffled(len(pairs), network.settings.seed, model.task or 0, "general", epoch)
            batch = [pairs[index] for index in order[place * size : (place + 1) * size]]
            return model.backward(batch, self.divergence(model, base_head, weight))

        return add_gradient

    def save(self, history: History) -> None:
        rows = [
            (x.prompt.to_json(), x.is_given, x.is_held_out, x.added_after, x.pair)
            for x in self.examples
        ]
        states = [example.states for example in self.examples if example.pair]
        state = {"notes": as_notes({"rows": rows}), "states": torch.cat(states or [torch.empty(0)])}
        name = history.store.put_tensors("general", state) if rows else None
        given = [example.prompt for example in self.examples if example.is_given]
        history.change(general=name, given_prompts=fingerprint(given)[:8] if given else None)

    @classmethod
    def of(cls, history: History) -> "General":
        state = history.store.get_tensors(history.manifest.general)
        examples, start = [], 0
        for prompt, *flags, pair in read_notes(state).get("rows", ()):
            examples.append(GeneralExample(Example.from_json(prompt), *flags))
            if pair:
                end = start + len(pair[1])
                examples[-1].pair, examples[-1].states = Pair(*pair), state["states"][start:end]
                start = end
        return cls(examples)


def add_prompts(history: History, prompts: Sequence[Example]) -> None:
    """Store a sample of the prompts that a user gives."""
    distinct = list({example.prompt: example for example in prompts}.values())
    if len(distinct) < FEWEST_PROMPTS:
        raise MiniclError(
            f"--keep-base needs at least {FEWEST_PROMPTS} different prompts, not {len(distinct)}."
        )
    chosen = [distinct[index] for index in shuffled(len(distinct), "general")[:MOST_PROMPTS]]
    general = General.of(history)
    if general.add(chosen, True, len(history.manifest.stages)):
        require_no_progress(history)
        general.save(history)


def require_no_progress(history: History) -> None:
    if progress := history.manifest.progress:
        raise MiniclError(f"Finish {progress.stage.name!r} before giving other prompts to keep.")


def remove_examples(history: History, is_removed: Callable[[GeneralExample], bool]) -> int:
    """Remove stored examples, and return their number."""
    examples = General.of(history).examples
    kept = [example for example in examples if not is_removed(example)]
    if len(kept) < len(examples):
        General(kept).save(history)
    return len(examples) - len(kept)
