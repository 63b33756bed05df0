"""Invalid settings are refused by name."""

import math

import pytest
from tiny import run_cli

from minicl import Learner, MiniclError


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_rank": 0}, "lora_rank .* from 1 to 4,096, not 0"),
        ({"lora_rank": 2.5}, "whole number"),
        ({"lora_alpha": math.nan}, "lora_alpha"),
        ({"precision": "fp8"}, "one of auto, fp32"),
        ({"lora_rnak": 2}, "Did you mean lora_rank"),
        ({"method": "lora"}, "Unknown method 'lora'"),
        ({"targets": ["query"]}, "named 'query'. The model has: k, o, q"),
        ({"device": "tpu"}, "'tpu' is not supported"),
    ],
)
def test_wrong_settings_are_named(t5, options, message):
    with pytest.raises(MiniclError, match=message):
        Learner(t5, **options)


@pytest.mark.parametrize("flags", [["--lora-rank", 10**9], ["--dp-epsilon", 1, "--dp-clip", 1e300]])
def test_sizes_past_a_limit_are_refused_at_once(tmp_path, capsys, flags):
    assert (
        f"({flags[-2]}) must be" in run_cli(capsys, "train", "--out", tmp_path, *flags, status=1)[1]
    )
    for flag in ("--max-new-tokens", "--num-beams"):
        assert f"({flag}) must be" in run_cli(capsys, "eval", tmp_path, flag, 10**9, status=1)[1]
