"""Predicting on unlabelled files and on single inputs."""

import csv
import json
import math
import shutil

import pytest
from routed_run import PETS, make_routed_run, texts, write
from run_folders import SAVED_RUNS
from tiny import encode, make_pairs, read_lines, run_cli

from minicl import Learner
from minicl.cli import main

pytestmark = pytest.mark.filterwarnings(
    "error::minicl.MiniclWarning",
    "ignore:.*answers were cut to",
    "ignore:.*held out for testing",
    "ignore:.*no better than always answering",
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, llama):
    return make_routed_run(tmp_path_factory.mktemp("routed"), llama)


def test_rows_come_out_in_order_with_their_own_fields(folder, tmp_path, capsys):
    inputs = [text for text, _ in texts("pets", 4, seed=5)]
    notes = ["=1+1", "-5", '@a, "b"\nc', ""]
    source = write(
        tmp_path / "in.csv", [("ID", "text", "Task"), *zip(["007", "8", "9", "10"], inputs, notes)]
    )
    for name in ("out.csv", "out.jsonl"):
        files = ["--predict", source, "--output", tmp_path / name]
        run_cli(capsys, "eval", folder, *files, "--task", "pets")
    header, *rows = csv.reader((tmp_path / "out.csv").open(newline=""))
    lines = read_lines(tmp_path / "out.jsonl")
    assert (
        header
        == list(lines[0])
        == ["ID", "text", "Task", "prediction", "minicl_task", "confidence"]
    )
    assert [row[2] for row in rows] == ["'=1+1", "-5", "'" + notes[2], ""]
    assert [line["Task"] or "" for line in lines] == notes
    assert lines[0]["ID"] == rows[0][0] == "007"
    labels = ["cat sat", "the"]
    chances, best = (
        Learner.load(folder)
        .classify([PETS.format(text=text) for text in inputs], labels, "pets")
        .max(1)
    )
    assert [line["prediction"] for line in lines] == [labels[index] for index in best]
    assert [line["confidence"] for line in lines] == pytest.approx(chances.tolist(), abs=1e-4)


def test_json_lines_stay_exact(folder, tmp_path, capsys):
    line = (
        '{"Text": "the cat", "n": 1.50, "big": 12345678901234567890, "x": {"A": [true, null, "é"]}'
    )
    (tmp_path / "in.jsonl").write_text(line + "}\n")
    files = ["--predict", tmp_path / "in.jsonl", "--output", tmp_path / "o.jsonl"]
    run_cli(capsys, "eval", folder, *files, "--task", "pets")
    assert (tmp_path / "o.jsonl").read_text().startswith(line + ', "prediction": ')


def test_one_input_goes_into_the_template(folder, capsys):
    def answer(*flags):
        return json.loads(run_cli(capsys, "eval", folder, "--json", *flags)[0])

    prompt = PETS.format(text="on mat")
    free = answer(
        "--input", "on mat", "--task", "pets", "--choices", "none", "--max-new-tokens", 40
    )
    assert free == answer("--prompt", prompt, "--choices", "none", "--max-new-tokens", 40)
    assert free["task"] == "pets"
    learner = Learner.load(folder)
    (pair,) = encode(learner, [prompt], [free["answer"]])
    assert free["confidence"] == pytest.approx(
        math.exp(-learner.nll([prompt], [free["answer"]])[0] * len(pair.answer)), rel=1e-3
    )
    chosen = answer("--input", "on mat", "--task", "pets", "--choices", 'fox,"a, dog"')
    assert chosen["answer"] in ("fox", "a, dog")


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([("text",), ("a",)], ["--output", "out.csv"], "say which is meant with --task"),
        ([("text",), ("a",)], ["--output", "in.csv", "--task", "pets"], "would replace"),
        ([("text",), ("a",)], ["--output", "out.xlsx", "--task", "pets"], "must end in"),
        ([("text",), ("a",)], ["--task", "pets"], "go together"),
        ([("id", "body"), (1, "a")], ["--output", "out.csv", "--task", "pets"], "no field 'text'"),
        (
            [("id", "text"), (1, "a"), (2, "")],
            ["--output", "out.csv", "--task", "pets"],
            "line 3: the input is empty",
        ),
        (
            [("text",), ("a",), ("a " * 700,), ("a",)],
            ["--output", "out.csv", "--task", "pets", "--max-source-length", 640],
            "line 3: A prompt",
        ),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(
    folder, tmp_path, capsys, monkeypatch, rows, flags, message
):
    monkeypatch.chdir(tmp_path)
    before = write(tmp_path / "in.csv", rows).read_bytes()
    assert message in run_cli(capsys, "eval", folder, "--predict", "in.csv", *flags, status=1)[1]
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_a_run_of_format_1_labels_a_file(tmp_path):
    saved = shutil.copytree(SAVED_RUNS / "1/routed_lora", tmp_path / "run")
    (tmp_path / "in.csv").write_text(
        "input\n" + "\n".join(f"{make_pairs(name, 1)[0][0]}, a" for name in ("farm", "pets"))
    )
    flags = [saved, "--model", SAVED_RUNS / "1/model"]
    flags += ["--predict", tmp_path / "in.csv", "--output", tmp_path / "o.jsonl"]
    assert main(["eval", *map(str, flags)]) == 0
    assert [line["task"] for line in read_lines(tmp_path / "o.jsonl")] == ["farm", "pets"]
