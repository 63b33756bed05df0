"""Rotary position embeddings (RoPE), and the ways of stretching them to a longer context."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..messages import MiniclError

YARN_KEYS = {
    *("type", "rope_type", "rope_theta", "partial_rotary_factor"),
    *("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate"),
    *("attention_factor", "mscale", "mscale_all_dim"),
}


@dataclass
class Rotation:
    """Rotates queries or keys by the angles of their positions."""

    cos: Tensor  # [tokens, 1, head size / 2]
    sin: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        # `roll` would need fewer operations, but compiles to a very slow kernel.
        first, second = x.chunk(2, -1)
        rotated_first = torch.addcmul(first * self.cos, second, self.sin, value=-1)
        rotated_second = torch.addcmul(second * self.cos, first, self.sin)
        return torch.cat([rotated_first, rotated_second], -1)


@dataclass(eq=False)
class Rope:
    frequencies: Tensor  # [head size / 2], the angle per position for each pair of channels
    context_length: int
    scale: float = 1.0  # of both queries and keys

    def at(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        self.frequencies = self.frequencies.to(positions.device)
        angles = positions[:, None, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        if self.scale != 1:
            cos, sin = cos * self.scale, sin * self.scale
        return Rotation(cos.to(dtype), sin.to(dtype))


def make_rope(settings: dict[str, Any], head_size: int, context: int) -> Rope:
    """`settings` has the keys of a config.json's `rope_parameters`."""
    for key, value in settings.items():
        if isinstance(value, dict):
            raise MiniclError(f"Separate RoPE settings for {key} are not supported in this place.")
    if settings.get("partial_rotary_factor") not in (None, 1):
        raise MiniclError("RoPE with partial_rotary_factor is not supported.")
    kind = settings.get("rope_type", settings.get("type", "default"))
    frequencies = 1.0 / settings["rope_theta"] ** (torch.arange(0, head_size, 2) / head_size)
    if kind == "default":
        return Rope(frequencies, context)
    if kind == "linear":
        return Rope(frequencies / settings["factor"], int(context * settings["factor"]))
    if kind == "llama3":
        # Low frequencies are scaled down, high ones are kept, and those between are interpolated.
        turns = settings["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        return Rope(torch.lerp(frequencies / settings["factor"], frequencies, kept), context)
    if kind == "yarn":
        return yarn(settings, frequencies, context)
    raise MiniclError(
        f"The RoPE type {kind!r} is not supported, only default, linear, llama3 and yarn."
    )


def yarn(settings: dict[str, Any], frequencies: Tensor, context: int) -> Rope:
    """YaRN (Peng et al., 2023) interpolates by the channel's index, and sharpens the attention."""
    if unknown := sorted(settings.keys() - YARN_KEYS):
        raise MiniclError(f"YaRN with {', '.join(unknown)} is not supported.")
    original = settings.get("original_max_position_embeddings") or context
    factor = settings.get("factor") or context / original
    if factor < 1:
        raise MiniclError(f"YaRN's factor must be at least 1, not {factor}.")
    pairs = len(frequencies)

    def pair_with(turns: float) -> float:
        """Returns the index of the pair that turns this often within the original context."""
        return pairs * math.log(original / (2 * math.pi * turns), settings["rope_theta"])

    first = pair_with(settings.get("beta_fast") or 32)
    last = pair_with(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = ((torch.arange(pairs) - first) / (last - first or 1e-3)).clamp(0, 1)

    growth = 0.1 * math.log(factor)
    scale = 1 + growth
    if settings.get("attention_factor") is not None:
        scale = settings["attention_factor"]
    elif settings.get("mscale") and settings.get("mscale_all_dim"):
        scale = (1 + growth * settings["mscale"]) / (1 + growth * settings["mscale_all_dim"])
    # Some files give the stretched length as max_position_embeddings, and some the original one.
    context = max(context, int(original * factor))
    return Rope(torch.lerp(frequencies, frequencies / factor, slowed), context, scale)
