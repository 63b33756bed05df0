"""Measure the most memory that this process has used."""

import re
from contextlib import suppress
from pathlib import Path

import torch


def peak_memory(device: torch.device) -> int | None:
    """Return the bytes of a GPU's tensors, or on a CPU those of the process, which needs Linux."""
    if device.type != "cpu":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError, IndexError):
        return 1024 * int(re.findall(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())[0])
    return None


def reset_peak_memory() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
