"""Fetching the benchmarks from a loopback server, and reading the real files."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from minicl.core.messages import MiniclError
from minicl.data.benchmarks import fetch
from minicl.data.benchmarks.fetch import fetch_order
from minicl.data.benchmarks.orders import ORDERS
from minicl.data.benchmarks.published import HASHES
from minicl.data.files.paths import find_task, list_tasks
from minicl.data.loading import load_task

pytestmark = pytest.mark.filterwarnings("error::minicl.core.messages.MiniclWarning")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        body = self.server.files.get(self.path)
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.seen = {}, []
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(fetch, "BASE_URL", f"{url}/default")
        monkeypatch.setenv("MINICL_DATA_URL", f"{url}/")
        monkeypatch.setenv("MINICL_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


CB = "/CL_Benchmark/Long_Sequence/cb"


@pytest.fixture
def tiny(server, monkeypatch):
    """A benchmark of one task."""
    for split in ("train", "test"):
        content = {"Definition": ["Do."], "Instances": [{"input": split, "output": "a"}]}
        server.files[f"{CB}/{split}.json"] = json.dumps(content).encode()
    server.files[f"{CB}/labels.json"] = b'["a"]'
    hashes = [
        hashlib.sha1(b"blob %d\0%b" % (len(body), body)).hexdigest()
        for body in server.files.values()
    ]
    monkeypatch.setattr(fetch, "HASHES", {"Long_Sequence": " ".join(["cb", *hashes])})
    return server


def test_files_are_fetched_once(tiny, tmp_path):
    folder = fetch_order("long3")
    assert folder == tmp_path / "cache/CL_Benchmark/Long_Sequence"
    task = load_task(find_task("cb", folder))
    assert task.train[0].prompt == "Do.\ntrain\nOutput: "
    assert task.dev == task.test
    assert fetch_order("long4") == folder
    assert tiny.seen == list(tiny.files)


def test_only_damaged_files_are_fetched_again(tiny):
    folder = fetch_order("long3") / "cb"
    before = {path: path.read_bytes() for path in folder.iterdir()}
    (folder / "train.json").write_text("{")
    (folder / "dev.json").unlink()
    fetch_order("long3")
    assert tiny.seen[3:] == [f"{CB}/train.json"]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("body", "cause"), [(b"<html>Sign in", "is not the published file"), (None, "HTTP 404")]
)
def test_a_bad_download_is_not_kept(tiny, tmp_path, body, cause):
    tiny.files[f"{CB}/test.json"] = body
    with pytest.raises(MiniclError, match=f"test.json.*{cause}.*--data, or set MINICL_DATA_URL"):
        fetch_order("long3")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["train.json"]


def test_a_cache_that_cannot_be_written(tiny, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(MiniclError, match="Set MINICL_CACHE"):
        fetch_order("long3")


def test_an_unknown_order(server):
    with pytest.raises(MiniclError, match="Choose from superni1, superni2, long3, long4"):
        fetch_order("long1")
    assert not server.seen


def test_the_usual_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("MINICL_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert fetch.cache_folder() == tmp_path / "minicl"


def test_every_task_of_every_order_has_hashes():
    for order, benchmark in (("superni1", "SuperNI"), ("long3", "Long_Sequence")):
        names = [
            line.split()[0].partition("_")[0] for line in HASHES[benchmark].strip().splitlines()
        ]
        assert sorted(names) == sorted(ORDERS[order])


@pytest.mark.data
def test_hashes_are_the_published_ones(test_data):
    ours = {"gainlora": {}, "olora": {}}
    for benchmark, lines in HASHES.items():
        source, folder = ("olora", "") if benchmark == "olora" else ("gainlora", f"{benchmark}/")
        for task, train, test, *labels in map(str.split, lines.strip().splitlines()):
            for name, digest in zip(
                ("train", "dev", "test", "labels"), (train, test, test, *labels)
            ):
                ours[source][f"CL_Benchmark/{folder}{task}/{name}.json"] = digest
    for source, hashes in ours.items():
        assert hashes == dict(
            map(str.split, (test_data / f"data/{source}_files.tsv").read_text().splitlines()[1:])
        )


@pytest.mark.data
def test_the_real_superni_files_pass_their_hashes(server, test_data):
    for path in (test_data / "data/CL_Benchmark/SuperNI").glob("*/*.json"):
        server.files[f"/{path.relative_to(test_data / 'data').as_posix()}"] = path.read_bytes()
    folder = fetch_order("superni1")
    assert len({find_task(name, folder) for name in ORDERS["superni1"]}) == 15
    assert len(server.seen) == 30


@pytest.mark.data
@pytest.mark.parametrize(
    ("folder", "count", "layout"),
    [
        ("data/CL_Benchmark/SuperNI", 15, "superni"),
        ("data/CL_Benchmark/Long_Sequence", 14, "long_sequence"),
        ("data/olora_layout", 4, "olora"),
        ("reference/four_tasks", 4, "superni"),
    ],
)
def test_every_real_task_loads_with_the_benchmark_prompt(test_data, folder, count, layout):
    paths = list_tasks(test_data / folder)
    assert len(paths) == count
    for path in paths:
        task = load_task(path)
        assert (task.layout, task.metric) == (
            layout,
            "rouge_l" if layout == "superni" else "exact_match",
        )
        assert task.dev_copies_test == (path / "dev.json").exists()
        for split in ("train", "test"):
            assert [(example.prompt, example.answers) for example in getattr(task, split)] == list(
                by_the_book(path / f"{split}.json", layout)
            )


def by_the_book(file, layout):
    content = json.loads(file.read_bytes())
    if layout == "olora":
        options = ", ".join(json.loads(file.with_name("labels.json").read_bytes()))
        yield from (
            (f"Options: {options}\n{item['sentence']}\nOutput: ", (item["label"],))
            for item in content
        )
        return
    definition = content["Definition"]
    definition = (definition if isinstance(definition, str) else "".join(definition[:1])).strip()
    start = f"{definition}\n" if definition else ""
    if layout == "superni":
        start = f"Definition: {definition}\n\nNow complete the following example -\nInput: "
    for item in content["Instances"]:
        answers = [item["output"]] if isinstance(item["output"], str) else item["output"]
        yield f"{start}{item['input']}\nOutput: ", tuple(answers)


@pytest.mark.data
def test_the_orders_find_their_tasks(test_data, tmp_path):
    for task, *_ in map(
        str.split, HASHES["olora"].strip().splitlines()
    ):  # its 15 tasks' folders, as published
        (tmp_path / task).mkdir(parents=True)
        (tmp_path / task / "train.json").write_text("[]")
    data = test_data / "data"
    places = {
        "superni1 superni2": (data / "CL_Benchmark", 15),
        "long3 long4": (data / "CL_Benchmark", 14),
        "olora1 olora2 olora3": (data / "standard_cl", 3),
        "olora4 olora5 olora6": (tmp_path, 14),
        "trace1 trace2": (data / "trace_layout", 8),
    }
    assert " ".join(places).split() == list(ORDERS)
    for orders, (folder, count) in places.items():
        for order in orders.split():
            assert (
                len({find_task(name, folder) for name in ORDERS[order] if name != "yahoo"}) == count
            )
