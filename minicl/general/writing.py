"""Have the base model write general prompts and answers."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..core.batching import map_pairs
from ..core.messages import MiniclError, log
from ..core.methods import Method
from ..core.models.tokens import Pair
from ..core.network import Network
from ..core.training.handle import Model
from ..data.example import Example
from ..data.tokenizing import ExampleTokenizer
from ..store.run import Run
from .examples import General, GeneralExample

OWN_PROMPTS = 160
PROMPT_TOKENS, ANSWER_TOKENS = 32, 24
MARKER = "zqpromptqz"
# Left to itself, a chat model writes long requests. These openings lead it to small talk too.
SMALL_TALK = ["Hi", "Hello,", "Good", "Thank", "Are you", "Do you", "Who", "What's your"]
SMALL_TALK += ["What", "Why", "How", "Where", "Tell me", "I"]
SMALL_TALK_TOKENS = 10


def base_of(run: Run) -> Run:
    """Return the run with the original base weights. They are loaded again if they have changed."""
    network = run.network
    if not (run.manifest.stages and network.changes_base):
        return run
    return Run(Network(network.files.folder, Method(), network.settings, network.dist), run.history)


def require_prompts(run: Run) -> None:
    has_prompts = run.manifest.given_prompts or run.kept_prompts
    if run.network.backbone.is_encoder_decoder and not has_prompts:
        raise MiniclError(
            "--base-kl needs general prompts, and T5 cannot write its own. Give a file of varied "
            "prompts with --keep-base FILE, or in Python call keep_base first."
        )


def general_examples(run: Run, to_train: bool) -> General:
    """Return the run's general examples. The base model first writes what the purpose needs."""
    general = General.of(run.history)
    if not general.examples or general.unanswered(to_train):
        log.info("The base model is writing general examples, which the run needs only once.")
        # General prompts go through the chat template if there is one, unless the run has it off.
        is_chat = run.network.tokenizer.chat_template()[0] and run.settings.chat != "off"
        network, tokenizer = base_of(run).network, tokenizer_with(run, "on" if is_chat else "off")
        if not general.examples:
            require_prompts(run)
            texts = continued(network, tokenizer, [""] * OWN_PROMPTS, PROMPT_TOKENS)
            general.add([Example(text, ("",)) for text in texts], False, len(run.manifest.stages))
        write_answers(network, tokenizer, general.unanswered(to_train))
        general = network.dist.on_main(lambda: general)  # unlike hardware rounds differently
        general.save(run.history)
    if to_train and not general.pairs(is_held_out=False):
        raise MiniclError("There are too few general prompts. Give more with --keep-base FILE.")
    return general


def tokenizer_with(run: Run, chat: str) -> ExampleTokenizer:
    settings = replace(run.settings.tokenization, chat=chat)
    return ExampleTokenizer(run.network.vocabulary, settings).for_prompt(Example(MARKER, ()))


@torch.no_grad()
def write_answers(
    network: Network, tokenizer: ExampleTokenizer, examples: Sequence[GeneralExample]
) -> None:
    """Have the base model answer these examples, and record its states."""
    base, seed = Model(network, tokenizer.codec, None), network.settings.seed

    def states_of(batch: list[Pair]) -> list[Tensor]:
        parts = base.states(batch).cpu().split([len(pair.answer) for pair in batch])
        return [part.clone() for part in parts]  # a view would be sent with the whole batch

    with base.branches_off():
        prompts = base.encode([example.prompt for example in examples])
        network.vocabulary.check_pairs(prompts)  # they were tokenized for the run's own network
        pairs = base.generate(prompts, temperature=1.0, max_new_tokens=ANSWER_TOKENS, seed=seed)
        states = map_pairs(network, states_of, pairs, None)
    for example, pair, own in zip(examples, pairs, states):
        example.pair, example.states = pair, own


def general_turns(run: Run) -> list[str]:
    """Have a chat model write users' turns for a router, both requests and short small talk."""
    network = run.network
    if network.backbone.is_encoder_decoder or not network.tokenizer.chat_template()[0]:
        return []
    log.info("The base model is writing general chat, which the router will leave to it.")
    tokenizer = tokenizer_with(run, chat="on")
    requests = continued(network, tokenizer, [""] * OWN_PROMPTS, PROMPT_TOKENS)
    return requests + continued(network, tokenizer, SMALL_TALK * 12, SMALL_TALK_TOKENS)


def continued(
    network: Network, tokenizer: ExampleTokenizer, openings: Sequence[str], length: int
) -> list[str]:
    """Have a decoder continue texts: as users' turns if it is a chat model, or else freely."""
    starts = [network.vocabulary.framed([])] * len(openings)
    if tokenizer.is_chatting:
        before_turn = tokenizer.chat.render((("user", MARKER),)).partition(MARKER)[0]
        starts = [network.tokenizer.encode_markup(before_turn + text) for text in openings]
    base = Model(network, tokenizer.codec, None)
    with base.branches_off():
        sampling = {"temperature": 1.0, "max_new_tokens": length, "seed": network.settings.seed}
        written = base.generate([Pair(start, []) for start in starts], **sampling)
    rests = [network.tokenizer.decode(example.answer) for example in written]
    return [text for each in zip(openings, rests) if (text := "".join(each).strip())]
