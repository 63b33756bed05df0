"""The processes of a run. With one process, every operation here does nothing."""

import atexit
import os
import platform
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
import torch.distributed as c10d
from torch import Tensor

from ..messages import MiniclError

T = TypeVar("T")
LONGEST_WAIT = timedelta(
    days=1
)  # the others wait while one downloads; the heartbeat notices a death
LONGEST_SILENCE = timedelta(minutes=5)

# A gloo thread that frees a message while Python shuts down aborts the process, and the threads end only when nothing
# holds their group. Parts of torch hold the default group for good, so messages on the CPU use one of our own.
_own_groups: "WeakValueDictionary[str, c10d.ProcessGroup]" = WeakValueDictionary()


def _end_own_group() -> None:
    if "cpu" in _own_groups and c10d.is_initialized():
        c10d.destroy_process_group(_own_groups.pop("cpu"))


@contextmanager
def quiet_output() -> Iterator[None]:
    """Standard output goes to standard error. In torch 2.10, gloo announces each group there, which spoils --json."""
    sys.stdout.flush()
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(output, 1)
        os.close(output)


class Distributed:
    def __init__(self, distributed: bool = False) -> None:
        """If `distributed`, joins the process group, starting it from torchrun's variables if need be."""
        if distributed and int(os.environ.get("WORLD_SIZE", 1)) > 1 and not c10d.is_initialized():
            has_gpu = torch.cuda.is_available() and c10d.is_nccl_available()
            with quiet_output():
                c10d.init_process_group(
                    "cpu:gloo,cuda:nccl" if has_gpu else "gloo", timeout=LONGEST_WAIT
                )
        is_joined = distributed and c10d.is_available() and c10d.is_initialized()
        self.rank, self.size = (c10d.get_rank(), c10d.get_world_size()) if is_joined else (0, 1)
        if self.size > 1 and "cpu" not in _own_groups:
            with quiet_output():
                _own_groups["cpu"] = c10d.new_group(backend="gloo", timeout=LONGEST_WAIT)
            atexit.register(_end_own_group)
        self.is_main = self.rank == 0
        self.left_alone = False  # whether the heartbeat ended while other processes went on

    def device(self, name: str | None) -> torch.device:
        try:
            device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        except RuntimeError:
            device = torch.device("meta")
        if device.type not in ("cpu", "cuda"):
            raise MiniclError(f"The device {name!r} is not supported. Choose cpu, cuda or cuda:N.")
        if device.type == "cuda":
            if (
                device.index is not None
                and self.size > 1
                and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1
            ):
                asked = self.all_gather(
                    (platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES"), device.index)
                )
                if len(set(asked)) < len(asked):
                    raise MiniclError(
                        f"--device {name} puts several processes on one GPU. Give --device cuda."
                    )
            index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
            if index >= torch.cuda.device_count():
                raise MiniclError(
                    f"This process needs GPU {index}, but torch sees {torch.cuda.device_count()} GPUs. "
                    "Start at most one process per GPU, or pass --device cpu."
                )
            device = torch.device("cuda", index)
            torch.cuda.set_device(device)
        return device

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def all_reduce(self, *tensors: Tensor) -> None:
        if self.size > 1:
            for tensor in tensors:
                c10d.all_reduce(tensor, group=_own_groups["cpu"] if tensor.is_cpu else None)

    def all_gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        c10d.all_gather_object(values, value, group=_own_groups["cpu"])
        return values

    def all_max(self, number: int) -> int:
        return max(self.all_gather(number))

    def on_main(self, work: Callable[[], T]) -> T:
        """Only the first process works. All get its result, or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = work()
            except MiniclError as error:
                outcome[1] = str(error)
        c10d.broadcast_object_list(outcome, src=0, group=_own_groups["cpu"])
        if outcome[1] is not None:
            raise MiniclError(outcome[1])
        return outcome[0]

    @contextmanager
    def heartbeat(self, on_death: Callable[[], None]) -> Iterator[None]:
        """Calls `on_death` from a thread if a peer is gone. NCCL would wait for it until the timeout."""
        if self.size == 1:
            yield
            return
        with quiet_output():
            group, leaving = (
                c10d.new_group(backend="gloo", timeout=LONGEST_SILENCE),
                threading.Event(),
            )

        def beat() -> None:
            staying = torch.ones(1)
            try:
                while staying.item():
                    staying.fill_(not leaving.wait(1))
                    c10d.all_reduce(staying, group=group)
            except RuntimeError:
                on_death()

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        patience: float | None = 3  # seconds; after an error, the peers may never come
        try:
            yield
            patience = None
        finally:
            leaving.set()
            thread.join(patience)
            self.left_alone = thread.is_alive()
            if not self.left_alone:
                c10d.destroy_process_group()
