"""The part of benchmarks/gpu.py that times entire commands."""

import json
import random
import string
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.ours import timed
from benchmarks.serving import started
from minicl import run
from minicl.cli.flags import SERVE_SETTINGS
from minicl.core.adapters.subspace import Memory
from minicl.core.utils.options import flag

Options = dict[str, Any]


def as_flags(options: Options) -> list[str]:
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif value is not None:
            words += [flag(name), value]
    return words


def write_tasks(folder: Path, rows: int) -> list[str]:
    """Write two tasks. A letter is a token, so their prompts have about 90 and 230 tokens."""
    rng, paths = random.Random(0), []

    def text(length: int) -> str:
        return "".join(
            rng.choices(string.ascii_lowercase, k=rng.randint(length // 2, 3 * length // 2))
        )

    for name, prompt, answer in (("short", 90, 3), ("medium", 230, 28)):
        paths.append(str(folder / name))
        (folder / name).mkdir(exist_ok=True)
        for split, count in (("train", rows), ("test", max(2, rows // 10))):
            lines = [
                json.dumps({"input": text(prompt), "output": text(answer)}) for _ in range(count)
            ]
            (folder / name / f"{split}.jsonl").write_text("\n".join(lines))
    return paths


def train_seconds(model: Path, rows: int, options: Options) -> float:
    script = Path(__file__).parents[1] / "train.py"
    command = [sys.executable, script, "--method", "gainlora_olora", "--model", model]
    command += ["--tasks", ",".join(write_tasks(model, rows)), "--out", model / "whole"]
    begun = time.perf_counter()
    done = subprocess.run([*command, *as_flags(options)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - begun


def decompositions(model: Path, rows: int, options: Options) -> tuple[float, float]:
    """Return the seconds of a run with InfLoRA, and the share of its decompositions."""
    parts, real = [], Memory._residual

    def residual(*arguments: Any) -> Any:
        found = []
        parts.append(timed(lambda: found.append(real(*arguments))))
        return found[0]

    tasks, settings = write_tasks(model, rows), {"epochs": 1, "batch_size": 32} | options
    with patch.object(Memory, "_residual", residual):
        total = timed(
            lambda: run(tasks, "gainlora_inflora", model=model, out=model / "inflora", **settings)
        )
    return total, sum(parts) / total


def serving_speed(folder: Path, options: Options) -> float:
    """Return the tokens a second that one client gets, after a first request."""
    flags = as_flags({name: x for name, x in options.items() if name in SERVE_SETTINGS})

    def ask(prompt: str) -> int:
        body = {"model": "auto", "prompt": prompt, "max_tokens": 100, "temperature": 0}
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body))
            return json.load(connection.getresponse())["usage"]["completion_tokens"]

    with started(sys.executable, "-m", "minicl", "serve", folder, *flags) as port:
        ask("z" * 90)
        begun = time.perf_counter()
        return sum(ask(letter * 90) for letter in "abc") / (time.perf_counter() - begun)
