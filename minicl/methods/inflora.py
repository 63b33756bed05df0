"""InfLoRA (Liang and Li, 2024): A is computed, not trained, and lies outside what old tasks used."""

from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import nn

from ..adapters.lora import LoRA
from ..adapters.statistics import Moment, TaskData
from ..adapters.subspace import Coverage, Memory
from ..messages import MiniclError
from ..utils.keywords import Flag
from ..utils.options import POSITIVE, SHARE
from .base import Method

WIDEST_UNCHUNKED = 2048
Eps = Annotated[
    float,
    Flag("InfLoRA, GainLoRA: the share of a task that the memory covers", SHARE, "memory_eps"),
]
Horizon = Annotated[
    int, Flag("the task from which that share stops rising", POSITIVE, "memory_horizon")
]
Chunks = Annotated[
    int | None, Flag("InfLoRA: parts of an input (default: 4 above width 2048, else 1)", POSITIVE)
]
RandomStart = Annotated[bool, Flag("InfLoRA: A is random, as in the official plain InfLoRA")]


class InfLoRA(Method):
    def __init__(
        self,
        eps: Eps = 0.995,
        horizon: Horizon = 15,
        chunks: Chunks = None,
        random_start: RandomStart = False,
    ) -> None:
        super().__init__()
        self.eps, self.horizon, self.chunks, self.random_start = eps, horizon, chunks, random_start
        self.coverage = Coverage(eps, horizon)
        self.memories: Any = nn.ModuleDict()  # projection -> a memory per chunk of its input

    def memories_of(self, projection: str) -> nn.ModuleList:
        return self.memories[projection.replace(".", "/")]

    def grow(self, lora: LoRA, feature_width: int | None) -> None:
        lora.add_branch()
        for name, branches in lora.items():
            branches.A.requires_grad_(False)
            if lora.task_count == 1:
                width = branches.A.shape[1]
                chunks = self.chunks or (4 if width > WIDEST_UNCHUNKED else 1)
                if width % chunks:
                    raise MiniclError(
                        f"The {width} inputs of {name} do not divide into {chunks} chunks. Set chunks."
                    )
                if lora.rank > width // chunks:
                    raise MiniclError(
                        f"A rank of {lora.rank} is more than the {width // chunks} inputs of {name}."
                    )
                parts = nn.ModuleList(Memory(width // chunks, name) for _ in range(chunks))
                self.memories[name.replace(".", "/")] = parts

    def _measure(self, lora: LoRA, data: TaskData) -> list[tuple[Moment, Any]]:
        """Projections that read one tensor use the memories of the first of them."""
        moments = data.moments({name: len(self.memories_of(name)) for name in lora.projections})
        return [(moment, self.memories_of(moment.readers[0])) for moment in moments]

    def begin_task(self, lora: LoRA, data: TaskData) -> None:
        if self.random_start and lora.task_count == 1:
            return  # A keeps its uniform start
        branches_of = dict(lora.items())
        for moment, memories in self._measure(lora, data):
            if self.random_start:
                for A in (branches_of[name].A for name in moment.readers):
                    parts = [
                        memory.outside(part)
                        for memory, part in zip(memories, A.chunk(len(memories), 1))
                    ]
                    A.copy_(F.normalize(torch.cat(parts, 1), dim=1) / 3**0.5)
            else:
                generator = lora.generator(f"filler {moment.readers[0]}")
                parts = [
                    memory.new_directions(C, lora.rank, generator)
                    for memory, C in zip(memories, moment.mean)
                ]
                for name in moment.readers:
                    branches_of[name].A.copy_(torch.cat(parts, 1) / (3 * len(parts)) ** 0.5)

    def end_task(self, lora: LoRA, data: TaskData) -> None:
        for moment, memories in self._measure(lora, data):
            for memory, C in zip(memories, moment.mean):
                memory.extend(C, self.coverage, lora.task_count)
