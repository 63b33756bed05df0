"""Files are read however they were saved. An error names the file, the line and the cause."""

import csv
import io
import json
import os
import random
import time

import pytest

from minicl.core.messages import MiniclError, MiniclWarning
from minicl.data.files import text as decoding
from minicl.data.files.records import MOST_DEPTH
from minicl.data.files.tables import MOST_ROWS_ABOVE_HEADER
from minicl.data.files.unlabelled import read_prompts, read_unlabelled, write_rows
from minicl.data.loading import load_task
from minicl.data.options import DataOptions
from minicl.data.prompts import Recipe

pytestmark = pytest.mark.filterwarnings("error")
PAIRS = [
    ("The café, really", "good"),
    ('She said "no"; twice', "bad"),
    ("One\n\ntwo ’n €3", "NA"),
    ("007", "1.50"),
]
OBJECTS = [{"text": text, "label": label} for text, label in PAIRS]


def table(delimiter=",", rows=(("text", "label"), *PAIRS), **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


CSV, TSV = table(), table("\t")
JSON = json.dumps(OBJECTS, indent=1, ensure_ascii=False) + "\n"
JSONL = "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in OBJECTS)
CLEAN = {"a.csv": CSV, "a.tsv": TSV, "a.json": JSON, "a.jsonl": JSONL}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        task = load_task(tmp_path / name, DataOptions(**options), need_train=False)
        return [(example.prompt, *example.answers) for example in task.test]

    return read


SAVED = {
    "clean": lambda text: text,
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last line end": lambda text: text.rstrip("\n"),
    "blank lines around": lambda text: f"\n \n{text}\n\n",
    "separate accents": lambda text: text.replace("é", "e\u0301"),
    "ctrl-z": lambda text: text + "\x1a",
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("saved", SAVED)
def test_every_way_of_saving(read, name, saved):
    assert read(name, SAVED[saved](CLEAN[name])) == PAIRS


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_another_encoding_must_be_named(read, name, encoding):
    content = CLEAN[name].encode(encoding)
    with pytest.raises(MiniclError, match=f"{name}.*--encoding"):
        read(name, content)
    assert read(name, content, encoding=encoding) == PAIRS


@pytest.mark.parametrize("encoding", [None, "cp1251", "klingon"])
def test_utf_16_is_never_read_as_something_else(read, encoding):
    with pytest.raises(MiniclError, match="--encoding"):
        read("a.csv", "text,label\na,b".encode("utf-16-le"), encoding=encoding)


@pytest.mark.parametrize("name", CLEAN)
def test_joined_files(read, name):
    assert read(name, CLEAN[name].encode("utf-8-sig") * 2) == PAIRS * 2


SHAPES = {
    "semicolons": ("a.csv", table(";")),
    "bars": ("a.csv", table("|")),
    "tabs named csv": ("a.csv", TSV),
    "commas named tsv": ("a.tsv", CSV),
    "txt": ("a.txt", TSV),
    "capital suffix": ("A.JSON", JSON),
    "sep": ("a.csv", "sep=;\n" + table(";")),
    "unusual sep": ("a.csv", '"sep=^"\n' + table("^")),
    "all quoted": ("a.csv", table(quoting=csv.QUOTE_ALL)),
    "title rows": ("a.csv", "Reviews\nExported, by Ana, today\n,\n" + CSV),
    "title above semicolons": ("a.csv", "Reviews, 2024;\n" + table(";")),
    "title above tabs": ("a.tsv", "Reviews\t\n\n" + TSV),
    "most title rows": ("a.csv", "title\n" * MOST_ROWS_ABOVE_HEADER + CSV),
    "empty rows": ("a.csv", CSV.replace("good\n", 'good\n\n,\n , ,\n"",""\n')),
    "spaces around cells": (
        "a.csv",
        CSV.replace(",good", " , good ").replace("text,label", " Text , LABEL "),
    ),
    "index and empty columns": (
        "a.csv",
        table(rows=[("", "text", "label", ""), *((1, *p, "") for p in PAIRS)]),
    ),
    "delimiter after each row": (
        "a.csv",
        table(rows=[("text", "label"), *((*p, "") for p in PAIRS)]),
    ),
    "columns swapped": ("a.csv", table(rows=[("label", "text"), *(p[::-1] for p in PAIRS)])),
    "lines named json": ("a.json", JSONL),
    "list named jsonl": ("a.jsonl", JSON),
    "ndjson": ("a.ndjson", JSONL),
    "lines with commas and gaps": ("a.jsonl", JSONL.replace("\n", ",\n\n")),
    "one line, escaped": ("a.json", json.dumps(OBJECTS)),
    "wrapped": ("a.json", json.dumps({"version": 2, "tags": ["x"], "data": OBJECTS})),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape(read, shape):
    assert read(*SHAPES[shape]) == PAIRS


def test_cells_stay_text(read):
    cells = [
        "007",
        "NA",
        "null",
        "NaN",
        "1e5",
        "1.0",
        "TRUE",
        "2024-01-02",
        "=1+1",
        "да",
        "好",
        "a\u2028b",
        "a\xa0b",
    ]
    pairs = [(cell, cell) for cell in cells]
    assert read("a.csv", table(rows=[("text", "label"), *pairs])) == pairs


def test_accents_are_composed_in_names_and_labels_but_not_in_a_benchmark(read):
    assert read("a.csv", "text,cle\u0301\na,e\u0301", output_field="Clé") == [("a", "é")]
    content = json.dumps({"Definition": [], "Instances": [{"input": "", "output": "e\u0301"}]})
    assert read("a.json", content) == [("\nOutput: ", "e\u0301")]


def test_numbers_and_booleans_are_labels_as_written(read):
    labels = ["0", "-1", "1.50", "1e3", "true", "false", "9" * 5000]
    lines = "".join(f'{{"text": 1, "label": {label}}}\n' for label in labels)
    assert read("a.jsonl", lines) == [("1", label) for label in labels]


def test_quotes_are_text_in_a_tsv_that_a_script_wrote(read):
    pairs = [('"Yes," he said', "a"), ('a 5" nail', "b"), ('"never closed', "c")]
    assert read("a.tsv", "text\tlabel\n" + "".join(f"{a}\t{b}\n" for a, b in pairs)) == pairs


def test_a_comma_that_shifts_cells_into_an_empty_column_is_refused(read):
    with pytest.raises(MiniclError, match=r"a\.csv, line 3: more cells"):
        read("a.csv", "text,label,note\na,x,\nHello, world,y,\nb,x,\nc,y,seen\n")


def test_blank_answers_are_incomplete(read):
    with pytest.raises(MiniclError, match=r"line 6: the field 'label' is empty\. 1 of 5"):
        read("a.jsonl", JSONL + '\n{"text": "a", "label": ""}')


ONE = '{"text": "a", "label": "b"}\n'


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("a.csv", CSV + "a,b,c\n", 8, "3 cells under a header of 2"),
        ("a.csv", "sep=;\ntext;label\na;b;c\n", 3, "holds ';' in quotes"),
        ("a.csv", CSV + '"open,b\nc,d\n', 8, "not closed"),
        ("a.csv", 'text,label\n"a" b,c\n', 2, "text after its end"),
        ("a.csv", "Title\n\ntext,label\na,b\n\nc,\n", 6, "'label' is missing or empty"),
        ("a.csv", "text,label\n,b\n", 2, "'text' is missing or empty"),
        ("a.csv", "text,Text,label\na,b,c\n", 2, "two fields are called 'text'"),
        ("a.tsv", 'text\tlabel\n"a\tx\nb"\ty\n', 2, "a quote may be text"),
        ("a.tsv", 'label\ttext\nx\t"a\ny\tb"\n', 2, "a quote may be text"),
        ("a.jsonl", ONE + '{"text": "a", "label": "b', 2, "Unterminated string"),
        ("a.jsonl", ONE + '{"text": "a"\n' + ONE, 2, "delimiter: line 3 column 1"),
        ("a.jsonl", ONE + "{'text': 'a'}", 2, "double quotes"),
        ("a.jsonl", ONE + "7\n", 2, "not an object"),
        ("a.jsonl", ONE + '{"text": "a", "label": NaN}', 2, "'label' is missing"),
        ("a.jsonl", ONE + '{"text": " ", "label": "b"}', 2, "'text' is empty"),
        ("a.jsonl", ONE + '{"text": null, "label": "b"}', 2, "1 of 2 rows lack"),
        ("a.jsonl", ONE + '{"text": "\\ud83d", "label": "b"}', 2, "half of a character"),
    ],
    ids=lambda value: (
        value if isinstance(value, str) and len(value) < 30 and value.isprintable() else ""
    ),
)
def test_faults_name_file_line_and_cause(read, tmp_path, name, content, line, cause):
    with pytest.raises(MiniclError) as caught:
        read(name, content)
    assert str(caught.value).startswith(f"{tmp_path / name}, line {line}: ")
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "has no examples"),
        ("a.csv", "text,label\n", "has no examples"),
        ("a.json", "[]", "has no examples"),
        ("a.csv", "a,b\nc,d\n", "needs a header row"),
        ("a.csv", "title\n" * (MOST_ROWS_ABOVE_HEADER + 1) + CSV, "at most 50 rows above it"),
        ("a.csv", JSONL, "needs a header row"),
        ("a.xlsx", "anything", "Save its table as CSV"),
        ("a.json", '[["a", "b"]]', "item 1: this is not an object"),
        ("a.json", JSON.replace('"NA"', "null"), "item 3: the field 'label' is missing"),
        ("a.json", f'{{"data": {JSON}}}'.replace('"NA"', "null"), "item 3: the field 'label'"),
        ("a.json", JSON.replace('"NA"', "NA"), "not valid JSON.*line 12 column"),
        ("a.json", json.dumps({"train": OBJECTS, "test": OBJECTS}), "several lists"),
        ("a.json", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=range(13),
)
def test_other_faults_name_file_and_cause(read, name, content, cause):
    with pytest.raises(MiniclError, match=f"{name}.*({cause})"):
        read(name, content)


def test_a_missing_file(tmp_path):
    with pytest.raises(MiniclError, match=r"Cannot read .*a\.csv"):
        load_task(tmp_path / "a.csv")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(tmp_path / "a.csv")
    with pytest.raises(MiniclError, match="not an ordinary file"):
        load_task(tmp_path / "a.csv")


def test_size_limit(read, tmp_path, monkeypatch):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(decoding.MOST_BYTES + 1)  # sparse
    with pytest.raises(MiniclError, match=r"big\.csv is larger than the limit of 1024 MiB"):
        load_task(tmp_path / "big.csv")
    (tmp_path / "big.csv").unlink()
    monkeypatch.setattr(decoding, "MOST_BYTES", len(CSV.encode()))
    assert read("a.csv", CSV) == PAIRS


def test_nesting_limit(read):
    def nested(depth):
        lists = "[" * (depth - 1) + "]" * (depth - 1)
        return f'{ONE}{{"text": "{"[" * 500}", "label": "b", "x": {lists}}}'

    assert len(read("a.jsonl", nested(MOST_DEPTH))) == 2
    for depth in (MOST_DEPTH + 1, 1_000_000):
        with pytest.raises(MiniclError, match=r"line 2: .*deeper than the limit of 100"):
            read("a.jsonl", nested(depth))


def test_a_cell_has_no_limit_of_its_own(read):
    text = "word, " * 200_000
    assert read("a.csv", f'text,label\n"{text}",b\n') == [(text, "b")]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.json"])
def test_long_runs_of_one_sign_take_no_quadratic_time(read, name):
    start = time.process_time()
    for run in ('"', " ", "\\", '\\"', "{"):
        with pytest.raises(MiniclError):
            read(name, 'text\tlabel,"\n"' + run * 200_001)
    assert time.process_time() - start < 5


SIGNS = [
    *"\"'{}[],;:|\t\n\r\\ \0é好\ufeff",
    '""',
    "\\ud800",
    "null",
    "true",
    "1e999",
    "sep=",
    "```",
    "{input}",
]
NAMES = [
    "text",
    "label",
    "input",
    "output",
    "instruction",
    "sentence",
    "messages",
    "role",
    "content",
    "Definition",
]
NAMES += ["Instances", "data"]
SEEDS = [
    *CLEAN.values(),
    json.dumps(
        {
            "Definition": ["d"],
            "Instances": [{"input": "a", "output": ["b"]}, {"input": "c", "output": "d"}],
        }
    ),
    json.dumps(
        {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    ),
    "instruction,input,output\na,,b\nc,d,e\n",
    "sentence,label\na,b\nc,d\n",
]
OPTIONS = [{}] * 4 + [
    {"template": "{text} {input}"},
    {"input_field": "label"},
    {"output_field": "text"},
]
OPTIONS += [
    {"instruction": "{x}"},
    {"no_instruction": True},
    {"one_reference": True, "max_test": 1},
]


def any_value(stream, depth=0):
    kind = stream.randrange(4 if depth < 3 else 2) if depth else 3
    if kind < 2:
        return stream.choice(
            ["a", "b", "", " ", "user", "assistant", None, True, False, 0, 1.5, [], {}]
        )
    if kind == 2:
        return [any_value(stream, depth + 1) for _ in range(stream.randrange(4))]
    names = stream.choice(
        [NAMES[:2], NAMES[2:5], NAMES[7:9], NAMES[9:11], ["messages"], stream.sample(NAMES, 3)]
    )
    return {name: any_value(stream, depth + 1) for name in names}


def any_file(stream):
    if stream.random() < 0.3:
        return "\n".join(
            json.dumps(any_value(stream)) for _ in range(stream.randint(1, 2))
        ).encode()
    text = stream.choice(SEEDS)
    for _ in range(stream.randrange(4)):
        at = stream.randrange(len(text) + 1)
        text = (
            text[:at] + stream.choice(SIGNS + NAMES) + text[at + stream.choice([0, 0, 1, 5, 500]) :]
        )
    content = bytearray(text.encode(stream.choice(["utf-8"] * 9 + ["utf-16", "cp1252"]), "replace"))
    if stream.random() < 0.2:
        content[stream.randrange(len(content))] = stream.randrange(256)
    return bytes(content)


@pytest.mark.usefixtures("recwarn")  # random files may earn any warning
def test_any_input_ends_in_a_task_or_a_message(tmp_path):
    stream, loaded, count = random.Random(0), 0, 2000
    (tmp_path / "labels.json").write_text('["b", "d"]')
    for _ in range(count):
        content = any_file(stream)
        usual = "train.json" if content.startswith((b"{", b"[")) else "train.csv"
        path = tmp_path / stream.choice([usual] * 3 + ["train.csv", "train.tsv", "train.json"])
        path.write_bytes(content)
        try:
            task = load_task(
                path, DataOptions(**stream.choice(OPTIONS)), need_train=stream.random() < 0.3
            )
        except MiniclError as error:
            assert str(tmp_path) in str(error)
        else:
            loaded += 1
            assert task.test
            for example in task.train + task.test:
                assert example.answers
                assert "".join([example.prompt, *example.answers]).encode()
        path.unlink()
    assert 0.1 < loaded / count < 0.9


def test_any_table_that_the_csv_module_writes_is_read_back(read):
    stream = random.Random(0)
    for _ in range(200):
        texts = ["a" + "".join(stream.choices(' ,;|"x\n', k=5)) + "z" for _ in range(6)]
        pairs = list(zip(texts[:3], texts[3:]))
        assert read("a.csv", table(stream.choice(",;|\t"), [("text", "label"), *pairs])) == pairs


def test_only_quoted_cells_keep_their_spaces(read):
    text = 'text,label\n" a ""b"" ", c \n d ," e"\n'
    assert read("a.csv", text) == [(' a "b" ', "c"), ("d", " e")]


def test_a_stray_quote_that_swallows_rows_is_noticed(read):
    with pytest.warns(MiniclWarning, match="line 2: a quoted cell holds lines like rows"):
        read("a.csv", 'text,label\n"a,x\nb,y\nc,x\n5",y\n')
    with pytest.raises(MiniclError, match="line 3: a quoted cell holds lines like rows"):
        read("a.csv", 'text,label\nd,x\n"a,x\nb,y\nc,x\n5",y\n')


# Files without answers

PLAIN = Recipe("text", "label", ("", "text", ""))


@pytest.mark.parametrize(
    ("saved", "given", "prediction", "written"),
    [
        ("utf-8", None, "да", "utf-8"),
        ("utf-8-sig", None, "да", "utf-8-sig"),
        ("utf-16", "utf-16", "да", "utf-16"),
        ("cp1252", "cp1252", "sí", "cp1252"),
        ("cp1252", "cp1252", "да", "utf-8-sig"),
    ],
)
@pytest.mark.parametrize("first", ["", "sep=;\r\n"])
def test_a_sheet_comes_back_as_it_came(tmp_path, first, saved, given, prediction, written):
    source, target, options = tmp_path / "a.csv", tmp_path / "b.csv", DataOptions(encoding=given)
    text = "Nr;text;Betrag{}\r\n1;Päckchen, 3 kg;-1.234,50{}\r\n;;{}\r\n3;parcel;{}\r\n"
    source.write_bytes((first + text.format("", "", "", "=A1")).encode(saved))
    records, _ = read_unlabelled(source, PLAIN, options)
    write_rows(target, records, {"prediction": [prediction, None, "x"]}, source, options)
    expected = first + text.format(";prediction", f";{prediction}", ";", "'=A1;x")
    assert target.read_bytes() == expected.encode(written)


@pytest.mark.parametrize(
    ("name", "content", "field"),
    [
        ("a.txt", "a, b\n\nc", None),
        ("a.txt", "text\na, b\nc", None),
        ("a.csv", 'Export\nid,Question\n1,"a, b"\n2,c', None),
        ("a.csv", 'text,body\nx,"a, b"\ny,c', "Body"),
        ("a.csv", 'text\n"a, b"\nc', "body"),
        ("a.jsonl", '{"instruction": "a, b", "input": ""}\n{"input": "c"}', None),
        ("a.jsonl", '{"x": {"y": "a, b"}}\n{"x": {"y": "c"}}', "x.y"),
        ("a.json", json.dumps([[{"role": "user", "content": x}] for x in ("a, b", "c")]), None),
    ],
)
def test_prompts_that_belong_to_no_task(tmp_path, name, content, field):
    (tmp_path / name).write_text(content)
    prompts = read_prompts(tmp_path / name, DataOptions(input_field=field))
    assert [example.prompt for example in prompts] == ["a, b", "c"]


def test_a_byte_order_mark_holds_beside_files_in_another_encoding(tmp_path):
    (tmp_path / "train.csv").write_text("text,label\ncafé,a\nthé,b", "utf-8-sig")
    (tmp_path / "test.csv").write_text("text,label\nnoël,a", "cp1252")
    task = load_task(tmp_path, encoding="cp1252")
    assert [x.prompt for x in task.train + task.test] == ["café", "thé", "noël"]
