"""Replay a pass as a CUDA graph, so that the host need not launch its kernels one by one."""

import copy
import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .models.fast_paths import DIFFERS, FastPaths, are_finite, is_near
from .utils.contexts import without_collections
from .utils.seeds import forked

Work = Callable[[], Sequence[Tensor]]
MOST_GRAPHS = 24
MOST_MEMORY = 0.25  # of the card. Once the graphs hold this share, no larger pass is captured.


@dataclass
class Shape:
    """The first pass of some shape. A graph keeps reading its inputs, wherever they lie."""

    work: Work
    inputs: Sequence[Tensor]
    passes: int = 0
    graph: Any = None
    outputs: Sequence[Tensor] = ()

    @property
    def size(self) -> int:
        return sum(tensor.numel() for tensor in self.inputs)

    def replay(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        for own, new in zip(self.inputs, inputs):
            own.copy_(new)
        self.graph.replay()
        return self.outputs


class Graphs:
    """Graphs that share their memory, so the outputs of one are valid only until the next runs."""

    def __init__(self, name: str, fast: FastPaths, device: torch.device, tolerance: float) -> None:
        self.name, self.fast, self.device, self.tolerance = name, fast, device, tolerance
        self.stream: Any = None
        self.release()

    def __deepcopy__(self, memo: Any) -> "Graphs":
        return Graphs(self.name, copy.deepcopy(self.fast, memo), self.device, self.tolerance)

    def release(self) -> None:
        """Free all graphs. They go together, since one may use a workspace that another made."""
        self.shapes: dict[Hashable, Shape] = {}
        self.pool: Any = None
        self.bytes = 0

    @property
    def captured(self) -> list[Shape]:
        return [shape for shape in self.shapes.values() if shape.graph]

    def run(
        self, key: Hashable, work: Work, inputs: Sequence[Tensor], warm_ups: float = 1
    ) -> Sequence[Tensor]:
        """Return `work()`, from a graph once `warm_ups` passes with this key have run without.

        Passes with one key may differ only in the values of `inputs`, which may be overwritten
        later. Running one twice must do no harm.
        """
        if not self.fast.is_on(self.name):
            return work()
        shape = self.shapes.setdefault(key, Shape(work, inputs))
        shape.passes += 1
        if shape.graph is None and shape.passes > warm_ups and self.has_room(shape):
            self.try_capture(shape, work, inputs)
        if shape.graph is None:
            return work()
        self.fast.used.add(self.name)
        return shape.replay(inputs)

    def has_room(self, shape: Shape) -> bool:
        share = self.bytes / torch.cuda.get_device_properties(self.device).total_memory
        largest = max((x.size for x in self.captured), default=0)
        # A pass that is no larger than one before mostly reuses that one's memory.
        limit = MOST_MEMORY if shape.size > largest else 2 * MOST_MEMORY
        return len(self.captured) < MOST_GRAPHS and share < limit

    def try_capture(self, shape: Shape, work: Work, inputs: Sequence[Tensor]) -> None:
        """Capture the shape's first pass, and check it on this one, to show any frozen value."""
        with forked(self.device), noting_waits() as waits:
            expected = work()
        if not are_finite(expected):  # as after an overflow in fp16
            return
        cause: str | Exception = "would wait for the device"
        try:
            if not waits:
                with forked(self.device):
                    shape.graph, shape.outputs = self.capture(shape.work)
                with forked(self.device):
                    pairs = zip(shape.replay(inputs), expected)
                if all(is_near(ours, theirs, self.tolerance) for ours, theirs in pairs):
                    return
                cause = DIFFERS
        except Exception as error:
            cause = error.with_traceback(None)
        self.fast.give_up(self.name, cause)
        shape.graph, shape.outputs = None, ()
        self.release()
        if isinstance(cause, Exception):
            # After a capture that was interrupted, random numbers fail until another one ends.
            with suppress(RuntimeError), forked(self.device):
                self.capture(lambda: [torch.zeros(1, device=self.device)])
            self.release()

    def capture(self, work: Work) -> tuple[Any, Sequence[Tensor]]:
        if torch.is_grad_enabled() and not self.captured:
            gc.collect()  # a dead autograd graph would tie the weights to the usual stream
        # The stream is set again on exit, which a capture that fails does not do.
        with torch.cuda.device(self.device), torch.cuda.stream(torch.cuda.current_stream()):
            self.stream = self.stream or torch.cuda.Stream()
            self.pool = self.pool or torch.cuda.graph_pool_handle()
            graph = torch.cuda.CUDAGraph()
            # Other threads, such as NCCL's, may use the GPU meanwhile.
            capturing = torch.cuda.graph(graph, self.pool, self.stream, "thread_local")
            # A collection could free the graph of a deleted model, which would spoil the capture.
            with without_collections(), capturing:
                before = torch.cuda.memory_reserved(self.device)
                outputs = work()
        self.bytes += torch.cuda.memory_reserved(self.device) - before
        return graph, outputs


@contextmanager
def noting_waits() -> Iterator[list[str]]:
    """Yield a list that afterwards has an entry for each time that the host waited for the GPU."""
    waits: list[str] = []
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")  # "error" would also stop other threads
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    waits += [str(x.message) for x in caught if "called a synchronizing" in str(x.message)]
