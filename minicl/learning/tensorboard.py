"""TensorBoard logging. Each task has its own folder, so that --forget can delete its curves."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..core.messages import MiniclError
from ..export.writers import folder_names

SUFFIX = ".minicl"


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise MiniclError(
            "--tensorboard needs that package. Run `pip install tensorboard`, or drop the flag."
        )


def folder_of(run: Path, task: str) -> Path:
    return run / "tensorboard" / folder_names([task])[0]


@contextmanager
def curves(run: Path, task: str) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a function that writes one log record to the task's TensorBoard folder."""
    from torch.utils.tensorboard import SummaryWriter

    def add(line: dict[str, Any]) -> None:
        for name in ("loss", "penalty", "lr", "dev"):
            if line.get(name) is not None:
                writer.add_scalar(name, line[name], line["step"])

    with SummaryWriter(str(folder_of(run, task)), flush_secs=10, filename_suffix=SUFFIX) as writer:
        yield add


def remove_curves(run: Path, task: str | None = None) -> None:
    """Delete the event files that minicl wrote for one task, or for all tasks."""
    folders = list(run.glob("tensorboard/*")) if task is None else [folder_of(run, task)]
    for folder in folders:
        for path in list(folder.glob(f"events.*{SUFFIX}")):
            path.unlink()
            with suppress(OSError):  # the folder may still hold other files
                folder.rmdir()
