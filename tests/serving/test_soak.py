"""Ten minutes of good, malformed, oversize and abandoned requests, with two updates of the run."""

import json
import os
import random
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from routed_run import PETS, texts, write
from served import Served, until
from tiny import ROOT, run_cli

from minicl import Learner

SECONDS = 600
PROMPTS = [PETS.format(text=text) for text, _ in texts("pets", 12, 7)] + ["the dog", "a fox"]


@pytest.mark.slow
def test_ten_minutes_of_load(own_run, tmp_path, capsys):
    def answers_now():
        return dict(zip(PROMPTS, Learner.load(own_run).generate(PROMPTS, max_new_tokens=30)))

    def megabytes():
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(re.search(r"VmRSS:\s+(\d+)", status)[1]) / 1000

    def client(seed):
        rng, seen, counts = random.Random(seed), set(), Counter()
        while time.monotonic() < end:
            kind, prompt = rng.choice(["good"] * 5 + ["bad", "large", "left"]), rng.choice(PROMPTS)
            content = json.dumps({"prompt": prompt, "max_tokens": 500, "stream": seed % 2 > 0})
            counts[kind] += 1
            time.sleep(rng.random())
            if kind == "good":
                before = len(switched)
                answer = server.complete(prompt, max_tokens=30, stream=rng.random() < 0.5)
                seen.add((before, len(switched), prompt, answer))
            elif kind == "left":
                with socket.create_connection(("127.0.0.1", port)) as connection:
                    head = (
                        f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(content)}\r\n\r\n"
                    )
                    connection.sendall((head + content).encode()[: rng.randrange(1, 400)])
                    time.sleep(rng.random() / 10)
            else:
                body = content[: rng.randrange(len(content))] if kind == "bad" else " " * 300_000
                status, _ = server.send("/v1/completions", body.encode())
                assert status == (400 if kind == "bad" else 413)
        return seen, counts

    command, log = (
        [sys.executable, "-m", "minicl", "serve", own_run, "--port", "0"],
        tmp_path / "log",
    )
    versions, switched, memory = [answers_now()], [], []
    with log.open("w") as file:
        process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, stderr=file)
    try:
        until(lambda: "/v1" in log.read_text(), 300)
        port, end = int(re.search(r":(\d+)/v1", log.read_text())[1]), time.monotonic() + SECONDS
        server = Served(None, port)
        more = write(
            tmp_path / "a.csv", [("Text", "Label"), *[(f"cat {n}", "a") for n in range(9)]]
        )
        with ThreadPoolExecutor(8) as pool:
            clients = [pool.submit(client, seed) for seed in range(8)]
            for count, flags in (
                (3, ["--add", more, "--into", "pets", "--lr", 0.1]),
                (2, ["--undo"]),
            ):
                time.sleep(SECONDS / 4)
                memory.append(megabytes())
                run_cli(capsys, "train", "--out", own_run, *flags)
                versions.append(answers_now())
                until(lambda n=count: server.send("/health")[1]["stages"] == n, 60)
                switched.append(count)
            results = [each.result() for each in clients]
        memory.append(megabytes())
    finally:
        process.terminate()
    print(sum((counts for _, counts in results), Counter()), memory)
    assert versions[0] == versions[2] != versions[1]
    assert "Traceback" not in log.read_text()
    for first, last, prompt, answer in set().union(*(seen for seen, _ in results)):
        assert answer in [version[prompt] for version in versions[first : last + 2]]
    assert memory[-1] < 1.05 * memory[0]
    assert " 500 " not in log.read_text()
