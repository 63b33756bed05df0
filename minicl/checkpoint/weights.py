"""Between a network's weights and its history."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from ..engine.network import Network
from .history import History
from .manifest import File, Stage
from .patches import State


def split_state(network: Network) -> tuple[State, State]:
    """The weights, and the subspace memories, of which only the newest are worth keeping."""
    weights = network.adapters.state_dict()
    memory = {name: weights.pop(name) for name in network.adapters.memory_names()}
    weights |= {
        f"vocabulary.{name}": rows.to("cpu", copy=True) for name, rows in network.new_rows.items()
    }
    return weights, memory


def store_weights(
    network: Network, history: History, *, only_if_missing: bool = False, in_progress: bool = False
) -> tuple[File | None, File | None]:
    """Records the weights as those of the last stage. With `in_progress`, only returns their file and the memory's."""
    manifest, trains_backbone = history.manifest, network.adapters.method.trains_backbone
    is_stored = manifest.stages[-1].weights if manifest.stages else manifest.initial
    # A whole backbone for each task is too much to keep in memory for a folder that may never come.
    if only_if_missing and (is_stored or (trains_backbone and not manifest.run)):
        return None, None
    weights, memory = split_state(network)
    earlier = [] if trains_backbone else manifest.stages if in_progress else manifest.stages[:-1]
    weights_file = history.put_weights(weights, earlier)
    memory_file = (
        history.put_tensors("memory", memory) if memory and not history.lacks_memory else None
    )
    if not in_progress:
        manifest.memory = memory_file
        if manifest.stages:
            manifest.stages[-1].weights = weights_file
        else:
            manifest.initial = weights_file
        history.drop_unused_contents()
    return weights_file, memory_file


@torch.inference_mode(False)
def load_state(network: Network, weights: State, memory: State) -> None:
    weights = dict(weights)
    network.restore_vocabulary(
        {name: weights.pop(name) for name in list(weights) if name.startswith("vocabulary.")}
    )
    network.adapters.load_state_dict(weights | memory, with_memory=bool(memory))


def restore_weights(
    network: Network, history: History, stages: Sequence[Stage], memory: File | None
) -> None:
    load_state(network, history.weights_after(stages), history.get_tensors(memory))
    history.lacks_memory = bool(network.adapters.memory_names()) and not memory


def forget_task(network: Network, history: History, name: str) -> None:
    """Removes the task from the model, from each earlier stage's weights, and from the records."""
    adapters, manifest = network.adapters, history.manifest
    branches = [stage.name for stage in manifest.stages if stage.is_new]

    def forget_branches() -> None:
        for index in reversed(range(adapters.lora.task_count)):
            if branches[index] == name:
                adapters.forget(index)

    def other_stages() -> Iterator[tuple[Stage, State | None]]:
        for stage, weights in history.all_weights():
            if stage.name == name:
                continue
            if weights is not None and name in branches[: int(weights["task_count"])]:
                load_state(network, weights, {})
                forget_branches()
                weights = split_state(network)[0]
            yield (
                replace(stage, scores={key: x for key, x in stage.scores.items() if key != name}),
                weights,
            )

    with adapters.undone_on_error():
        forget_branches()
        restore_present = adapters.snapshot()
        adapters.reset()
        stages = network.dist.on_main(lambda: history.encode_stages(other_stages()))
        restore_present()
    manifest.stages, manifest.answers = stages, None
    manifest.tasks = [task for task in manifest.tasks if task.name != name]
    if stages:  # the present model is not quite the one that was scored
        stages[-1].scores = {}
    store_weights(network, history)
