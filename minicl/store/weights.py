"""Move weights between a network and its history."""

from collections.abc import Iterator, Sequence

import torch

from ..core.network import Network
from .history import History
from .manifest import File, Stage
from .patches import State


def split_state(network: Network) -> tuple[State, State]:
    """Return the weights, and the subspace memories, of which only the newest are kept."""
    weights = network.adapters.state_dict()
    memory = {name: weights.pop(name) for name in network.adapters.memory_names()}
    for name, rows in network.new_rows.items():
        weights[f"vocabulary.{name}"] = rows.to("cpu", copy=True)
    for name, weight in network.base_weights.state_dict().items():
        weights[f"base.{name}"] = weight
    return weights, memory


def put_state(
    network: Network,
    history: History,
    earlier: Sequence[Stage],
    state: tuple[State, State] | None = None,
) -> tuple[File, File | None]:
    """Store the present weights and memories as those that follow the `earlier` stages."""
    weights, memory = state or split_state(network)
    if network.adapters.method.trains_backbone:
        earlier = []  # every weight has changed, so a patch would save nothing
    weights_file = history.store.put_weights(weights, earlier)
    if not memory or history.lacks_memory:
        return weights_file, None
    return weights_file, history.store.put_tensors("memory", memory)


def store_weights(network: Network, history: History) -> None:
    """Record the present weights as those of the last stage."""
    state = split_state(network)
    history.set_weights(*put_state(network, history, history.manifest.stages[:-1], state))
    tensors = [x for part in state for x in part.values() if x.is_floating_point()]
    history.set_stored_parameters(sum(tensor.numel() for tensor in tensors))


def has_weights(history: History) -> bool:
    manifest = history.manifest
    return bool(manifest.stages[-1].weights if manifest.stages else manifest.initial)


@torch.inference_mode(False)
def load_state(network: Network, weights: State, memory: State) -> None:
    weights = dict(weights)

    def take(prefix: str) -> State:
        names = [name for name in weights if name.startswith(prefix)]
        return {name.removeprefix(prefix): weights.pop(name) for name in names}

    network.restore_vocabulary(take("vocabulary."))
    base = take("base.")
    network.adapters.load_state_dict(weights | memory, with_memory=bool(memory))
    # Runs of format 2 saved no base weights, and rely on `grow` to make its changes again.
    if base:
        network.base_weights.load_state_dict(base)


def restore_weights(
    network: Network, history: History, weights: State, memory: File | None
) -> None:
    load_state(network, weights, history.store.get_tensors(memory))
    history.lacks_memory = bool(network.adapters.memory_names()) and not memory


def reload_weights(network: Network, history: History) -> None:
    """Give the network the weights of the history's last stage, which may be an earlier one."""
    network.adapters.reset()
    network.base_weights.load_state_dict({})
    weights = network.dist.on_main(history.weights)  # which may have to be read from the folder
    restore_weights(network, history, weights, history.manifest.memory)


def forget_task(network: Network, history: History, name: str) -> None:
    """Remove a task from the model, from each earlier stage's weights, and from the records."""
    adapters, store, branches = network.adapters, history.store, history.manifest.branches

    def forget_branches() -> None:
        for index in reversed(range(adapters.lora.task_count)):
            if branches[index] == name:
                adapters.forget(index)

    def other_stages() -> Iterator[tuple[Stage, State | None]]:
        for stage, weights in store.all_weights(history.manifest.stages):
            if stage.name == name:
                continue
            if weights is not None and name in branches[: int(weights["task_count"])]:
                load_state(network, weights, {})
                forget_branches()
                weights = split_state(network)[0]
            yield stage, weights

    with network.undone_on_error():
        forget_branches()
        restore_present, base = adapters.snapshot(), network.base_weights.state_dict()
        adapters.reset()
        stages = network.dist.on_main(lambda: store.put_stages(other_stages()))
        restore_present()
        network.base_weights.load_state_dict(base)
    history.remove_task(name, stages)
    store_weights(network, history)
