"""A run's general examples, and how far its model has drifted from the base model on them."""

from collections.abc import Sequence

import torch

from ..core.messages import MiniclError, log
from ..core.methods import Method
from ..core.models.loading import ModelFiles
from ..core.network import Network
from ..core.training.handle import Model
from ..core.utils.seeds import shuffled
from ..data.example import Example
from ..general.examples import General, answer, general_tokenizer, own_prompts
from ..store.history import History

FEWEST_PROMPTS, MOST_PROMPTS = 10, 500  # of one file


def base_network(network: Network, history: History) -> Network:
    """Return a network with the original base weights. It is a new one if they have changed."""
    if not (history.manifest.stages and network.changes_base):
        return network
    return Network(ModelFiles(network.files.folder), Method(), network.settings, network.dist)


def sample_of(prompts: Sequence[Example]) -> list[Example]:
    """Choose the general prompts among those that a user gives."""
    distinct = list({example.prompt: example for example in prompts}.values())
    if len(distinct) < FEWEST_PROMPTS:
        raise MiniclError(
            f"--keep-base needs at least {FEWEST_PROMPTS} different prompts, not {len(distinct)}."
        )
    return [distinct[index] for index in shuffled(len(distinct), "general")[:MOST_PROMPTS]]


def add_prompts(history: History, prompts: Sequence[Example]) -> None:
    general = history.general()
    if not general.add(prompts, True, len(history.manifest.stages)):
        return
    if progress := history.manifest.progress:
        raise MiniclError(f"Finish {progress.stage.name!r} before giving other prompts to keep.")
    history.set_general(general)


def check_has_prompts(network: Network, history: History) -> None:
    if network.backbone.is_encoder_decoder and not history.manifest.given_prompts:
        raise MiniclError(
            "--base-kl needs general prompts, and T5 cannot write its own. Give a file of varied "
            "prompts with --keep-base FILE, or in Python call keep_base first."
        )


def general_examples(network: Network, history: History, to_train: bool) -> General:
    """Return the run's general examples. The base model first writes what the purpose needs."""
    general, seed = history.general(), network.settings.seed
    if not general.examples or general.unanswered(to_train):
        log.info("The base model is writing general examples, which the run needs only once.")
        base_model = base_network(network, history)
        tokenizer = general_tokenizer(base_model)
        base = Model(base_model, tokenizer, None)
        if not general.examples:
            check_has_prompts(network, history)
            general.add(own_prompts(base, tokenizer, seed), False, len(history.manifest.stages))
        answer(general.unanswered(to_train), base_model, base, seed)
        general = network.dist.on_main(lambda: general)  # unlike hardware rounds differently
        history.set_general(general)
    if to_train and not general.pairs(is_held_out=False):
        raise MiniclError("There are too few general prompts. Give more with --keep-base FILE.")
    return general


@torch.no_grad()
def measure_drift(network: Network, history: History) -> float | None:
    """Return KL(base || model) per token of the held-out general examples, if there are any."""
    manifest = history.manifest
    if not any(example.is_held_out for example in history.general().examples):
        return None
    general = general_examples(network, history, to_train=False)
    is_told = network.adapters.method.needs_task_id and manifest.stages
    branch = manifest.branch_of(manifest.stages[-1].name) if is_told else None
    tokenizer = general_tokenizer(network)
    for example in general.examples:
        if example.pair:  # a router reads a conversation's turns, and not only its tokens
            prompt = tokenizer.with_turns(list(example.pair.prompt), example.prompt)
            example.pair = example.pair._replace(prompt=prompt)
    model = Model(network, network.example_tokenizer, branch)
    divergence = general.divergence(model, network.base_head())
    drift = float(model.mean_loss(general.pairs(is_held_out=True), divergence))
    return max(drift, 0.0)  # rounding can leave a tiny negative number
