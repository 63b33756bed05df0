"""Keep the base model's general ability with `--base-kl`, by self-generated replay.

    L = L_task + C * KL(base || model), a mean over the answer tokens of general examples

The base model's hidden states are computed once, so no step runs it, and no copy of it is kept.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..core.adapters.state import as_notes
from ..core.messages import log
from ..core.models.tokens import Pair
from ..core.network import Network
from ..core.training.handle import Loss, Model
from ..core.utils.seeds import shuffled
from ..data.example import Example, fingerprint
from ..data.tokenizing import ExampleTokenizer

OWN_PROMPTS = 160
PROMPT_TOKENS, ANSWER_TOKENS = 32, 24
MOST_HELD_OUT = 32
TASK_EXAMPLES_PER_GENERAL = 4
MARKER = "zqpromptqz"
# Left to itself, a chat model writes long requests. These openings lead it to small talk too.
SMALL_TALK = ["Hi", "Hello,", "Good", "Thank", "Are you", "Do you", "Who", "What's your"]
SMALL_TALK += ["What", "Why", "How", "Where", "Tell me", "I"]
SMALL_TALK_TOKENS = 10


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

    def fingerprint(self) -> str | None:
        """Identify the prompts that the user gave."""
        given = [example.prompt for example in self.examples if example.is_given]
        return fingerprint(given)[:8] if given else None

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

    def batch(self, step: int, batch_size: int, *seed: int) -> list[Pair]:
        """Return a step's examples. They are shuffled anew for each pass."""
        pairs = self.pairs(is_held_out=False)
        size = min(len(pairs), math.ceil(batch_size / TASK_EXAMPLES_PER_GENERAL))
        epoch, place = divmod(step, len(pairs) // size)
        order = shuffled(len(pairs), *seed, "general", epoch)
        return [pairs[index] for index in order[place * size : (place + 1) * size]]

    def state_dict(self) -> dict[str, Tensor]:
        rows = [
            (x.prompt.to_json(), x.is_given, x.is_held_out, x.added_after, x.pair)
            for x in self.examples
        ]
        states = [example.states for example in self.examples if example.pair]
        return {"notes": as_notes({"rows": rows}), "states": torch.cat(states or [torch.empty(0)])}

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> "General":
        examples, start = [], 0
        for prompt, *flags, pair in json.loads(state["notes"].numpy().tobytes())["rows"]:
            examples.append(GeneralExample(Example.from_json(prompt), *flags))
            if pair:
                end = start + len(pair[1])
                examples[-1].pair, examples[-1].states = Pair(*pair), state["states"][start:end]
                start = end
        return cls(examples)


@torch.no_grad()
def answer(examples: Sequence[GeneralExample], network: Network, base: Model, seed: int) -> None:
    """Have the base model answer these examples, and record its states."""

    def states_of(batch: list[Pair]) -> list[Tensor]:
        parts = base.states(batch).cpu().split([len(pair.answer) for pair in batch])
        return [part.clone() for part in parts]  # a view would be sent with the whole batch

    with base.branches_off():
        prompts = base.encode([example.prompt for example in examples])
        pairs = base.generate(prompts, temperature=1.0, max_new_tokens=ANSWER_TOKENS, seed=seed)
        states = network.map_pairs(states_of, pairs, None)
    for example, pair, own in zip(examples, pairs, states):
        example.pair, example.states = pair, own


def general_tokenizer(network: Network) -> ExampleTokenizer:
    """General prompts go through the chat template if there is one, unless the run has it off."""
    settings = network.settings.tokenization
    has_template = network.tokenizer.chat_template()[0] and settings.chat != "off"
    return ExampleTokenizer(
        network.vocabulary, replace(settings, chat="on" if has_template else "off")
    )


def own_prompts(base: Model, tokenizer: ExampleTokenizer, seed: int) -> list[Example]:
    texts = continued(base, tokenizer, [""] * OWN_PROMPTS, PROMPT_TOKENS, seed)
    return [Example(text, ("",)) for text in texts]


def general_turns(network: Network) -> list[str]:
    """Have a chat model write users' turns for a router, both requests and short small talk."""
    if network.backbone.is_encoder_decoder or not network.tokenizer.chat_template()[0]:
        return []
    log.info("The base model is writing general chat, which the router will leave to it.")
    settings = replace(network.settings.tokenization, chat="on")
    tokenizer, seed = ExampleTokenizer(network.vocabulary, settings), network.settings.seed
    base = Model(network, tokenizer, None)
    requests = continued(base, tokenizer, [""] * OWN_PROMPTS, PROMPT_TOKENS, seed)
    return requests + continued(base, tokenizer, SMALL_TALK * 12, SMALL_TALK_TOKENS, seed)


def continued(
    base: Model, tokenizer: ExampleTokenizer, openings: Sequence[str], length: int, seed: int
) -> list[str]:
    """Have a decoder continue texts: as users' turns if it is a chat model, or else freely."""
    starts = [tokenizer.before or [tokenizer.eos_id]] * len(openings)
    if tokenizer.settings.chat == "on":
        before_turn = tokenizer.chat.render((("user", MARKER),)).partition(MARKER)[0]
        starts = [tokenizer.tokenizer.encode_markup(before_turn + text) for text in openings]
        tokenizer.turns_of(
            Example(MARKER, ())
        )  # from now on, the end of a turn stops the generation
    with base.branches_off():
        sampling = {"temperature": 1.0, "max_new_tokens": length, "seed": seed}
        written = base.generate([Pair(start, []) for start in starts], **sampling)
    rests = [tokenizer.tokenizer.decode(example.answer) for example in written]
    return [text for each in zip(openings, rests) if (text := "".join(each).strip())]
