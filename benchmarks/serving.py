"""Measure `minicl serve` beside llama.cpp's llama-server, both in fp32 and on the same cores.

python -m benchmarks.serving FOLDER [--model ID] [--tokens N]

FOLDER gets a run with three barely trained adapters, whose answers are long. llama-server must
be on the path, and LLAMA_CPP must name llama.cpp's source folder.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

from minicl import Learner, Task

WORDINGS = {
    "stories": "Here is a very long story for children, number {} in the book. Once upon a",
    "recipes": "The following recipe, for {} hungry guests, has many steps. First, take the",
    "history": "Chapter {} of this history of the Roman empire tells in detail how the",
}


def make_run(folder: Path, model: str) -> None:
    learner = Learner(model, chat="off")
    for name, wording in WORDINGS.items():
        rows = [(wording.format(number), "end") for number in range(12)]
        learner.learn(Task(name, rows), epochs=1, batch_size=12, lr=1e-6)
    learner.save(folder / "run")
    learner.export_peft(folder / "export")


@contextmanager
def started(*command: object) -> Iterator[int]:
    """Start a server, and yield its port once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {"PYTHON": sys.executable, "TYPE": "f32"}
    words, status = [*map(str, command), "--port", str(port)], None
    process = subprocess.Popen(
        words, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
    )
    try:
        while status != 200:
            if process.poll() is not None:
                raise SystemExit(f"This command failed: {' '.join(words)}")
            time.sleep(0.5)
            with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("GET", "/health")
                status = connection.getresponse().status
        yield port
    finally:
        process.terminate()
        process.wait()


def ask(port: int, number: int, tokens: int, names_adapter: bool) -> tuple[float, float, int]:
    """Return the seconds to the first token and to the end, and the number of tokens."""
    task = number % len(WORDINGS)
    body = {"prompt": list(WORDINGS.values())[task].format(number), "max_tokens": tokens}
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    if names_adapter:
        body["lora"] = [{"id": id, "scale": float(id == task)} for id in range(len(WORDINGS))]
    start, times, count = time.perf_counter(), [], 0
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body).encode())
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                times.append(time.perf_counter() - start)
                event = json.loads(line[6:])
                count = (event.get("usage") or {}).get("completion_tokens", count)
                assert event["model"] != "base"
    return times[0], times[-1], count


def load(port: int, clients: int, tokens: int, names_adapter: bool) -> dict[str, float]:
    def client(first: int) -> list[tuple[float, float, int]]:
        numbers = range(first, max(3, 2 * clients), clients)
        return [ask(port, number, tokens, names_adapter) for number in numbers]

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        firsts, _, counts = zip(*(x for each in pool.map(client, range(clients)) for x in each))
    speed = sum(counts) / (time.perf_counter() - start)
    return {"clients": clients, "first token": median(firsts), "tokens a second": speed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=32)
    arguments = parser.parse_args()
    folder, threads = arguments.folder, len(os.sched_getaffinity(0))
    if not (folder / "export").exists():
        make_run(folder, arguments.model)

    def report(server: str, port: int, names_adapter: bool) -> None:
        ask(port, 0, 4, names_adapter)
        for clients in (1, 16):
            figures = load(port, clients, arguments.tokens, names_adapter)
            print(json.dumps({"server": server} | figures), flush=True)

    serve = sys.executable, "-m", "minicl", "serve", folder / "run"
    with started(*serve, "--precision", "fp32") as port:
        report("minicl", port, False)
    flags = "--threads", threads, "--parallel", 16, "--ctx-size", 4096
    flags += "--cache-type-k", "f32", "--cache-type-v", "f32", "--cache-ram", 0
    with started("sh", folder / "export/stories/serve_llama.sh", *flags) as upstream:
        report("llama-server", upstream, True)
        with started(*serve, "--upstream", f"http://127.0.0.1:{upstream}") as port:
            added = [ask(port, 0, 1, False)[1] - ask(upstream, 0, 1, True)[1] for _ in range(60)]
            print(json.dumps({"milliseconds added by --upstream": 1000 * median(added)}))


if __name__ == "__main__":
    main()
