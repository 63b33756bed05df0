"""Keep the base model's general ability with `--base-kl`, by self-generated replay.

    L = L_task + C * KL(base || model), a mean over the answer tokens of general examples

The base model's hidden states are computed once, so no step runs it, and no copy of it is kept.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..data.tokenizing import ExampleTokenizer
from ..messages import progress
from ..models.packing import Pair
from ..utils.seeds import shuffled
from .handle import Loss, Model

OWN_PROMPTS = 160
PROMPT_TOKENS, ANSWER_TOKENS = 32, 24
MOST_HELD_OUT = 32
TASK_EXAMPLES_PER_GENERAL = 4
STATES_AT_A_TIME = 8  # examples
MARKER = "zqpromptqz"


@dataclass
class General:
    """General examples. The first `held_out` are never trained on, and measure the drift."""

    examples: list[Pair] = field(default_factory=list)  # the newest may still lack their answers
    states: list[Tensor] = field(default_factory=list)  # the base model's: [answer tokens, width]
    held_out: int = 0

    def add(self, prompts: Sequence[Sequence[int]]) -> bool:
        """Add the prompts that are new, and return whether there were any."""
        known = {tuple(example.prompt) for example in self.examples}
        new = [ids for ids in dict.fromkeys(map(tuple, prompts)) if ids not in known]
        self.held_out = self.held_out or min(MOST_HELD_OUT, math.ceil(len(new) / 5))
        self.examples += [Pair(list(ids), []) for ids in new]
        return bool(new)

    def remove(self, is_removed: Callable[[Pair], bool]) -> int:
        kept = [index for index, example in enumerate(self.examples) if not is_removed(example)]
        count = len(self.examples) - len(kept)
        self.held_out = sum(index < self.held_out for index in kept)
        self.states = [self.states[index] for index in kept if index < len(self.states)]
        self.examples = [self.examples[index] for index in kept]
        return count

    def complete(self, base: Model, seed: int, count: int) -> None:
        """Have the base model answer the first `count` prompts, and record its states."""
        done = len(self.states)
        with base.branches_off():
            sampling = {"temperature": 1.0, "max_new_tokens": ANSWER_TOKENS, "seed": seed}
            self.examples[done:count] = base.generate(self.examples[done:count], **sampling)
            for start in progress(range(done, count, STATES_AT_A_TIME), "general examples"):
                part = self.examples[start : min(start + STATES_AT_A_TIME, count)]
                self.states += base.states(part).cpu().split([len(x.answer) for x in part])

    def divergence(self, model: Model, base_head: Tensor, weight: float = 1.0) -> Loss:
        """Return the loss `weight * KL(base || model)`, for any of these examples."""
        targets = {id(example): states for example, states in zip(self.examples, self.states)}

        def summed(pairs: Sequence[Pair]) -> Tensor:
            target = torch.cat([targets[id(pair)] for pair in pairs])
            return weight * model.kl(model.states(pairs), target, base_head)

        return summed

    def batch(self, step: int, batch_size: int, *seed: int) -> list[Pair]:
        """Return a step's examples. They are shuffled anew for each pass."""
        count = len(self.examples) - self.held_out
        size = min(count, math.ceil(batch_size / TASK_EXAMPLES_PER_GENERAL))
        epoch, place = divmod(step, count // size)
        chosen = shuffled(count, *seed, "general", epoch)[place * size : (place + 1) * size]
        return [self.examples[self.held_out + index] for index in chosen]

    def state_dict(self) -> dict[str, Tensor]:
        notes = json.dumps({"examples": self.examples, "held_out": self.held_out})
        state = {"notes": torch.frombuffer(bytearray(notes.encode()), dtype=torch.uint8)}
        return state | {"states": torch.cat(self.states or [torch.empty(0)])}

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> "General":
        notes = json.loads(state["notes"].numpy().tobytes())
        examples = [Pair(*example) for example in notes["examples"]]
        lengths = [len(example.answer) for example in examples if example.answer]
        states = list(state["states"].split(lengths)) if lengths else []
        return cls(examples, states, notes["held_out"])


def own_prompts(base: Model, tokenizer: ExampleTokenizer, seed: int) -> list[Sequence[int]]:
    """Have a decoder write prompts: users' turns if it is a chat model, and otherwise any text."""
    is_chat = tokenizer.settings.chat == "on"
    opening = tokenizer.before or [tokenizer.eos_id]
    if is_chat:
        before_turn = tokenizer.chat.render((("user", MARKER),)).partition(MARKER)[0]
        opening = tokenizer.tokenizer.encode_markup(before_turn)
        base.encode([MARKER])  # from now on, the end of a turn stops the generation
    with base.branches_off():
        sampling = {"temperature": 1.0, "max_new_tokens": PROMPT_TOKENS, "seed": seed}
        written = base.generate([Pair(opening, [])] * OWN_PROMPTS, **sampling)
    texts = [text for example in written if (text := base.decode(example.answer).strip())]
    return [example.prompt for example in base.encode(texts)]
