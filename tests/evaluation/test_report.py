import json
import math
import random
from html.parser import HTMLParser

import pytest

from minicl.core.messages import MiniclError, MiniclWarning
from minicl.evaluation.matrix import summarize
from minicl.evaluation.report import write_report


def make_run(folder, tasks=("reviews", "topics", "dates"), steps=20, text="It is so.", **changes):
    rng, count = random.Random(0), len(tasks)
    matrix = changes.get(
        "matrix", [[rng.uniform(0, 100) for _ in range(j + 1)] for j in range(count)]
    )
    gates = [[0.93 if i == j else rng.random() / 4 for i in range(count)] for j in range(count)]
    settings = {"seed": 0, "lr": 0.001, "targets": ["q", "v"], "dropout": None, "template": text}
    results = {
        "format": 1, "method": "gainlora_olora", "model": "org/model", "tasks": tasks,
        "complete": True, "metrics": ["rouge_l"] * count, "matrix": matrix, **summarize(matrix),
        "untrained": [12.5] * count, "gates": gates, "settings": settings,
        "versions": {"torch": "2.5"}, "fingerprints": {"model": "abc", "data": None},
    }  # fmt: skip
    log = [
        {"task": task, "step": step, "loss": 3 * math.exp(-5 * step / steps) + rng.random() / 3}
        for task in tasks
        for step in range(1, steps + 1)
    ]
    predictions = [
        {
            "task": task,
            "prompt": text,
            "references": [text],
            "prediction": f"scored {score} {text}",
            "score": score,
        }
        for task in tasks
        for score in (100, 40, 0, 30, 20)
    ]
    folder.mkdir(exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results | changes))
    for name, records in (("log", log), ("predictions", predictions)):
        (folder / f"{name}.jsonl").write_text(
            "".join(json.dumps(record) + "\n" for record in records)
        )
    return folder


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(write_report(folder).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append((self.lasttag, text))

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]

    def text(self, tag):
        return [text for name, text in self.texts if name == tag and text.strip()]


@pytest.mark.parametrize("count", [1, 3, 15])
def test_every_score_and_gate_has_a_cell(tmp_path, count):
    page = Page(make_run(tmp_path, [f"task {n}" for n in range(count)]))
    assert len(page.all("rect")) == count + count * (count + 1) // 2 + count * count
    matrix = json.loads((tmp_path / "results.json").read_text())["matrix"]
    assert f"{count}. task {count - 1} / 1. task 0: {matrix[-1][0]:.1f}" in page.text("title")
    assert f"1. task 0 / branch 1: {0.93}" in page.text("title")
    assert {"Score matrix", "Training loss", "Gates", "Wrong answers", "Settings"} <= set(
        page.text("h2")
    )
    assert len(page.all("polyline")) == (2 * count if count > 1 else 1)


def test_users_text_stays_text_and_nothing_is_fetched(tmp_path):
    text = '"><i id=x>{0} &amp;</svg>\udc80\0'
    plain = Page(make_run(tmp_path, ["a", "b"]))
    page = Page(
        make_run(tmp_path, [text, "b"], text=text, method=text, model=text, versions={text: text})
    )
    assert [(tag, list(keys)) for tag, keys in page.elements] == [
        (tag, list(keys)) for tag, keys in plain.elements
    ]
    shown = '"><i id=x>{0} &amp;</svg>\\udc80\\x00'
    assert all(shown in page.text(tag) for tag in ("h1", "td", "dd", "dt"))
    assert not page.all("script") and not any(
        {"src", "href"} & set(keys) for _, keys in page.elements
    )
    assert "url(" not in page.text("style")[0]


def test_the_worst_answers_are_shown(tmp_path):
    page = Page(make_run(tmp_path, ["a"], text="x" * 100_000))
    scores = [cell.split()[1] for cell in page.text("td") if cell.startswith("scored")]
    assert scores == ["0", "20", "30"]
    assert "4 of 5 below 100" in page.text("small")
    assert max(map(len, page.text("td"))) < 600


def test_absent_parts_are_left_out(tmp_path):
    make_run(
        tmp_path,
        matrix=[[None], [None, None], [1, 2, 3]],
        gates=None,
        untrained=None,
        complete=False,
    )
    (tmp_path / "log.jsonl").unlink()
    (tmp_path / "predictions.jsonl").unlink()
    page = Page(tmp_path)
    assert page.text("h2") == [
        "Score matrix",
        "Scores over time",
        "Settings",
        "Metrics",
        "Versions",
    ]
    assert (
        page.text("b") == ["2.00", "-", "-"]
        and page.text("text").count("-") == len(page.all("circle")) == 3
    )
    assert "unfinished" in page.text("p")[0]
    assert Page(make_run(tmp_path, [])).text("h2") == ["Settings", "Versions"]


def test_a_private_run_shows_its_budget_and_no_loss(tmp_path):
    cost = {"epsilon": 8, "delta": 1e-5, "noise_multiplier": 0.75, "sample_rate": 0.1, "steps": 20}
    make_run(tmp_path, privacy=[cost] * 3, privacy_total={"epsilon": 14.25, "delta": 1e-5})
    (tmp_path / "log.jsonl").write_text('{"task": "reviews", "step": 1, "loss": null}\n')
    page = Page(tmp_path)
    assert "Training loss" not in page.text("h2")
    assert {"0.75", "14.25"} <= set(page.text("td"))


def test_a_long_log_makes_a_small_page(tmp_path):
    assert write_report(make_run(tmp_path, ["a"], steps=50_000)).stat().st_size < 15_000


def test_damaged_lines_are_counted_and_skipped(tmp_path):
    lines = [
        b'{"task": "joint", "step": %d, "loss": %s}' % pair
        for pair in enumerate([b"0", b"NaN", b"Infinity"])
    ]
    (make_run(tmp_path) / "log.jsonl").write_bytes(
        b"\n".join([*lines, b"\xff", b"[]", b'{"task": "jo'])
    )
    with pytest.warns(MiniclWarning, match=r"3 damaged .*log\.jsonl"):
        assert Page(tmp_path).text("figcaption")[-1] == "joint"


def test_a_folder_without_results_is_refused(tmp_path):
    with pytest.raises(MiniclError, match=r"results\.json"):
        write_report(tmp_path)
