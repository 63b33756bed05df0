"""InfLoRA (Liang and Li, 2024): A is computed, not trained, and lies outside what old tasks used."""

from typing import Any

import torch
from torch import nn

from ..adapters.lora import LoRA
from ..adapters.statistics import Moment, TaskData
from ..adapters.subspace import Coverage, Memory
from ..messages import MiniclError
from .base import Method

WIDEST_UNCHUNKED = 2048


class InfLoRA(Method):
    def __init__(self, eps: float = 0.995, horizon: int = 15, chunks: int | None = None) -> None:
        super().__init__()
        self.coverage, self.chunks = Coverage(eps, horizon), chunks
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
                    raise MiniclError(f"The {width} inputs of {name} do not divide into {chunks} chunks. Set chunks.")
                if lora.rank > width // chunks:
                    raise MiniclError(f"A rank of {lora.rank} is more than the {width // chunks} inputs of {name}.")
                parts = nn.ModuleList(Memory(width // chunks, name) for _ in range(chunks))
                self.memories[name.replace(".", "/")] = parts

    def _measure(self, lora: LoRA, data: TaskData) -> list[tuple[Moment, Any]]:
        """Projections that read one tensor use the memories of the first of them."""
        moments = data.moments({name: len(self.memories_of(name)) for name in lora.projections})
        return [(moment, self.memories_of(moment.readers[0])) for moment in moments]

    def begin_task(self, lora: LoRA, data: TaskData) -> None:
        branches_of = dict(lora.items())
        for moment, memories in self._measure(lora, data):
            generator = lora.generator(f"filler {moment.readers[0]}")
            parts = [memory.new_directions(C, lora.rank, generator) for memory, C in zip(memories, moment.mean)]
            for name in moment.readers:
                branches_of[name].A.copy_(torch.cat(parts, 1) / (3 * len(parts)) ** 0.5)

    def end_task(self, lora: LoRA, data: TaskData) -> None:
        for moment, memories in self._measure(lora, data):
            for memory, C in zip(memories, moment.mean):
                memory.extend(C, self.coverage, lora.task_count)
