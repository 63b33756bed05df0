"""A run's general examples, and how far its model has drifted from the base model on them."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from .checkpoint.history import History
from .data.example import Example
from .data.tokenizing import ExampleTokenizer
from .engine.network import Network
from .messages import MiniclError, log
from .methods import Method
from .models.loading import ModelFiles
from .training.general import General, own_prompts
from .training.handle import Model
from .utils.seeds import shuffled

FEWEST_PROMPTS, MOST_PROMPTS = 10, 500  # of one file


def base_network(network: Network, history: History) -> Network:
    """Return a network with the original base weights. It is a new one if they have changed."""
    if not (history.manifest.stages and network.changes_base):
        return network
    return Network(ModelFiles(network.files.folder), Method(), network.settings, network.dist)


def general_tokenizer(network: Network) -> ExampleTokenizer:
    """General prompts go through the chat template if there is one, unless the run has it off."""
    settings = network.settings.tokenization
    has_template = network.tokenizer.chat_template()[0] and settings.chat != "off"
    return ExampleTokenizer(
        network.vocabulary, replace(settings, chat="on" if has_template else "off")
    )


def load_general(network: Network, history: History) -> General:
    if not (name := history.manifest.general):
        return General()
    return General.from_state(network.dist.on_main(lambda: history.store.get_tensors(name)))


def with_prompts(network: Network, history: History, prompts: Sequence[Example]) -> General | None:
    """Return the general examples with a sample of these prompts, or None if none is new."""
    distinct = list({example.prompt: example for example in prompts}.values())
    if len(distinct) < FEWEST_PROMPTS:
        raise MiniclError(
            f"--keep-base needs at least {FEWEST_PROMPTS} different prompts, not {len(distinct)}."
        )
    chosen = [distinct[index] for index in shuffled(len(distinct), "general")[:MOST_PROMPTS]]
    pairs = general_tokenizer(network).encode(chosen, "--keep-base", answers=False)
    general = load_general(network, history)
    return general if general.add([pair.prompt for pair in pairs]) else None


def check_has_prompts(network: Network, history: History) -> None:
    if network.backbone.is_encoder_decoder and not load_general(network, history).examples:
        raise MiniclError(
            "--base-kl needs general prompts, and T5 cannot write its own. Give a file of 100 or "
            "more varied prompts with --keep-base FILE, or in Python call keep_base first."
        )


def general_examples(network: Network, history: History, to_train: bool) -> General:
    """Return the run's general examples. The base model first writes what the purpose needs."""
    general, seed = load_general(network, history), network.settings.seed
    if to_train and 0 < len(general.examples) <= general.held_out:
        raise MiniclError("There are too few general prompts. Give more with --keep-base FILE.")
    needed = len(general.examples) if to_train else general.held_out
    if general.examples and len(general.states) >= needed:
        return general
    log.info("The base model is writing general examples, which the run needs only once.")
    base_model = base_network(network, history)
    tokenizer = general_tokenizer(base_model)
    base = Model(base_model, tokenizer, None)
    if not general.examples:
        check_has_prompts(network, history)
        general.add(own_prompts(base, tokenizer, seed))
        if len(general.examples) < FEWEST_PROMPTS:
            raise MiniclError(
                "The model wrote too few different prompts. Give some with --keep-base FILE."
            )
    base.encode([""])  # which tells the tokenizer whether answers end as turns of a chat do
    general.complete(base, seed, len(general.examples) if to_train else general.held_out)
    state = network.dist.on_main(general.state_dict)  # unlike hardware rounds differently
    history.set_general(state)
    return General.from_state(state)


@torch.no_grad()
def measure_drift(network: Network, history: History) -> float | None:
    """Return KL(base || model) per token of the held-out general examples, if there are any."""
    manifest = history.manifest
    if not load_general(network, history).held_out:
        return None
    general = general_examples(network, history, to_train=False)
    is_told = network.adapters.method.needs_task_id and manifest.stages
    branch = manifest.branches.index(manifest.stages[-1].name) if is_told else None
    model = Model(network, network.example_tokenizer, branch)
    divergence = general.divergence(model, network.base_head())
    drift = float(model.mean_loss(general.examples[: general.held_out], divergence))
    return max(drift, 0.0)  # rounding can leave a tiny negative number
