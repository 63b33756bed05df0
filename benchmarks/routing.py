"""The error rates of routed_lora's router. It needs no training, so this takes seconds."""

from pathlib import Path

import torch

from minicl import Learner
from minicl.data.benchmarks import ORDERS
from minicl.data.loading import DataOptions, TaskNotFound, find_task, load_task
from minicl.data.task import Task
from minicl.training.passes import task_data


def load_order(order: str, data: Path, no_instruction: bool) -> list[Task]:
    tasks = []
    for name in ORDERS[order]:
        try:
            tasks.append(load_task(find_task(name, data), DataOptions(no_instruction=no_instruction, max_train=500)))
        except TaskNotFound:
            continue  # the table says how many there were
    return tasks


def routing_row(model: str, data: Path, order: str, other: str, no_instruction: bool) -> list[str]:
    """Learns `order`. The test prompts of `other` stand for prompts that belong to no task."""
    learner, tasks = Learner(model, "routed_lora", device="cpu"), load_order(order, data, no_instruction)
    network, adapters = learner.network, learner.adapters
    for task in tasks:
        adapters.grow()
        adapters.consult(adapters.method.begin_task, task_data(network, network.encoder.encode(task.train, None), 0))

    def routes(task: Task) -> torch.Tensor:
        gates = learner.gates([example.prompt for example in task.test])
        return torch.where(gates.any(1), gates.argmax(1), -1)

    own = [routes(task) for task in tasks]
    chosen, right = torch.cat(own), torch.cat([torch.full_like(each, index) for index, each in enumerate(own)])
    foreign = torch.cat([routes(task) for task in load_order(other, data, no_instruction)])
    shares = (chosen == right, (chosen != right) & (chosen >= 0), chosen < 0, foreign >= 0)
    label = f"`{order}`, {len(tasks)} tasks" + ", `--no-instruction`" * no_instruction
    return [label, *(f"{100 * share.double().mean():.1f}%" for share in shares)]


def routing_rows(model: str, data: Path) -> list[list[str]]:
    pairs = (("superni1", "long3"), ("long3", "superni1"))
    return [routing_row(model, data, *pair, no_instruction) for pair in pairs for no_instruction in (False, True)]
