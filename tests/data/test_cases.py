"""Files in the shapes of well-known data sets, and scores that must not mislead."""

import json
import random
import shlex
import tracemalloc
import unicodedata

import pytest
from tiny import run_cli, tokenizer_of

from minicl import Learner, MiniclError, MiniclWarning, Task, load_task
from minicl.cli.flags import parse
from minicl.data.files.paths import find_task

pytestmark = pytest.mark.filterwarnings("error")


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        content if isinstance(content, str) else "\n".join(map(json.dumps, content)),
        encoding="utf-8",
    )
    return path


def pairs(path, **options):
    return [
        (each.prompt, *each.answers) for each in load_task(path, need_train=False, **options).test
    ]


def pasted(message, start):
    flags = parse(["train", *shlex.split(message[message.index(start) :])])
    return {name: value for name, value in flags.items() if name != "command"}


@pytest.mark.parametrize(
    ("name", "content", "unused", "prompt"),
    [
        ("a.csv", "text,#2 It's,label\na,b,c", '"#2 it\'s"', "#2 it's: b\nText: a"),
        (
            "a.jsonl",
            [{"text": "t", "label": "l", "meta": {"a": 1}}],
            "'meta'",
            'Meta: {"a": 1}\nText: t',
        ),
    ],
)
def test_an_unused_field_is_named_with_a_template_that_works(
    tmp_path, caplog, name, content, unused, prompt
):
    caplog.set_level("INFO", "minicl")
    pairs(write(tmp_path / name, content))
    assert f"without {unused}." in caplog.text
    flags = pasted(caplog.messages[0], "--template")
    assert pairs(tmp_path / name, **flags)[0][0] == prompt + "\nAnswer:"


def test_a_rated_conversation_names_its_label(tmp_path):
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "wrong"}]
    with pytest.warns(MiniclWarning, match="without 'label'"):
        pairs(write(tmp_path / "a.jsonl", [{"messages": messages, "label": False}]))


QUESTION = {
    "id": "1",
    "question": "Q",
    "answers": [{"text": "x", "answer_start": 0}, {"text": "y", "answer_start": 1}],
}


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        (
            "a.jsonl",
            [{"instruction": "I", "context": c, "response": "R"} for c in ("C", "")],
            {},
            [("I\n\nC", "R"), ("I", "R")],
        ),
        (
            "a.json",
            [{"data": [{"paragraphs": [{"context": "C", "qas": [QUESTION]}]}]}],
            {},
            [("C\n\nQ", "x", "y")],
        ),
        (
            "a.jsonl",
            [QUESTION | {"context": "C", "answers": {"text": ["x"], "answer_start": [0]}}],
            {},
            [("C\n\nQ", "x")],
        ),
        (
            "a.jsonl",
            [{"t": {"en": "a", "fr": "b"}}],
            {"input_field": "t.en", "output_field": "T.fr"},
            [("a", "b")],
        ),
        (
            "a.jsonl",
            [{"input": "a", "output": {"Name": "é", "n": 1.50}}],
            {},
            [("a", '{"Name": "é", "n": 1.5}')],
        ),
        (
            "a.tsv",
            'ok\t"Hi", you, there\nno\tbye',
            {"no_header": True, "input_field": "2", "output_field": "1"},
            [('"Hi", you, there', "ok"), ("bye", "no")],
        ),
        (
            "a.csv",
            '"1","a, b"\n"2","c"',
            {"no_header": True, "template": "{2}:", "output_field": "1"},
            [("a, b:", "1"), ("c:", "2")],
        ),
    ],
)
def test_layouts(tmp_path, name, content, options, expected):
    assert pairs(write(tmp_path / name, content), **options) == expected


@pytest.mark.parametrize(
    ("name", "content", "message", "start"),
    [
        (
            "a.tsv",
            'Fine, "ok", yes\tgood\nsaid,"no" twice\tbad',
            "needs a header row",
            "--no-header",
        ),
        (
            "a.jsonl",
            [{"input": "a", "output": "", "answer": "B"}],
            "empty in every row",
            "--output-field",
        ),
        ("a.csv", "text,label\na,b\n,c\nd,", "line 3.*2 of 3 rows", "--skip-incomplete"),
        ("a.jsonl", [{"id": 1, "text": "Q: a A: b"}], "one field is not enough", None),
        ("a.tsv", 'text\tlabel\tnote\n"a\tb\t\nc\td\tx\ne"\tf\t', "line 2: a quote", None),
    ],
)
def test_a_refusal_names_its_cause_and_a_mend_that_works(tmp_path, name, content, message, start):
    with pytest.raises(MiniclError, match=message) as caught:
        pairs(write(tmp_path / name, content))
    if start:
        assert pairs(tmp_path / name, **pasted(str(caught.value).removesuffix("."), start))


TRAIN = "text,label\n" + "\n".join(f"t{number},{number % 2}" for number in range(20))


@pytest.mark.parametrize("has_dev", [False, True])
@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("text,label\na,-1\nb,-1", "every test answer is '-1'"),
        ("id,text\n1,a", "--predict"),
        ("text,label\na,", "--predict"),
    ],
)
def test_a_test_file_without_true_answers_is_not_scored(tmp_path, caplog, test, message, has_dev):
    write(tmp_path / "train.csv", TRAIN), write(tmp_path / "test.csv", test)
    if has_dev:
        write(tmp_path / "validation.csv", "text,label\nv,1")
    caplog.set_level("INFO", "minicl")
    task = load_task(tmp_path)
    assert message in caplog.text
    assert task.held_out != has_dev
    assert not task.dev
    assert task.test[0].prompt[0] == ("v" if has_dev else "t")


def test_every_file_in_a_tasks_folder_is_used_or_named(tmp_path):
    for name in ("train", "test", "eval", "extra"):
        write(tmp_path / f"a/{name}.csv", TRAIN)
    with pytest.warns(MiniclWarning, match=r"so not extra\.csv\.$"):
        assert len(load_task(tmp_path / "a").dev) == 20
    assert load_task(tmp_path / "a/train.csv").name == "a"


def test_a_name_matches_however_its_accents_are_stored(tmp_path):
    path = write(tmp_path / unicodedata.normalize("NFD", "café, May.csv"), TRAIN)
    assert find_task("café, May", tmp_path) == path


def score(prediction, reference, others=(), **options):
    task = Task(
        "a", [("p", each) for each in (reference, *others)] * 2, [("p", reference)], **options
    )
    return task.define().score(task.test[0], prediction)


@pytest.mark.parametrize("metric", ["exact_match", "rouge_l", "number"])
@pytest.mark.parametrize(
    ("one", "other"),
    [("5", "-5"), ("15", "1.5"), ("5", ".5"), ("C", "C++"), ("A+", "A-"), ("+", "-")],
)
def test_different_labels_and_numbers_are_never_equal(metric, one, other):
    assert score(one, other, metric=metric) == score(other, one, metric=metric) == 0
    # In free text, only an equal answer gets the last point.
    nearly = score(f" {other.lower()}.", other, metric=metric)
    assert nearly == (99 if metric == "rouge_l" else 100)


def test_what_counts_as_equal():
    assert score("us", "US", ["us"]) == 0
    assert score("us", "US", ["UK"]) == 100
    assert score("5", "-5", layout="long_sequence") == 100  # as the benchmark has it
    assert score("It is $1,200.0", "1200", metric="number") == 100
    assert score("12 or 13", "12", metric="number") == 0
    assert score("it is 5 now", "it is -5 now", metric="rouge_l") == 75


def test_any_number_of_repeated_labels_gets_exact_match():
    task = Task("a", [(f"p{number}", f"card_{number % 77}") for number in range(400)])
    assert task.metric == "exact_match"
    assert len(task.labels) == 77
    assert Task("a", [(f"p{number}", f"{number}.5") for number in range(9)]).metric == "number"


def test_only_the_final_answer_is_scored(tmp_path, t5):
    path = write(
        tmp_path / "a.jsonl",
        [{"question": f"q{n}", "answer": "the cat sat " * 9 + f"#### {n}"} for n in range(9)],
    )
    with pytest.warns(MiniclWarning, match="--answer-after") as caught:
        load_task(path, need_train=False).warn_about_scores()
    task = load_task(path, need_train=False, **pasted(str(caught[0].message), "--answer-after"))
    wrong = task.test[1].answers[0]
    assert [task.define().score(task.test[2], text) for text in (wrong, "2", "so #### 2.0")] == [
        0,
        100,
        100,
    ]
    with pytest.warns(MiniclWarning) as caught:
        tokenizer_of(Learner(t5, max_target_length=5)).encode(task.test, "Task")
    fits = int(str(caught[-1].message).split("--max-target-length ")[1].split()[0])
    lengths = [
        len(x.answer)
        for x in tokenizer_of(Learner(t5, max_target_length=999)).encode(task.test, None)
    ]
    assert fits == max(lengths)


def test_special_tokens_are_not_unknown(t5):
    tokenizer_of(Learner(t5, special_tokens=True)).encode(
        Task("a", [("the <extra_id_0>", "a")]).train, "Task"
    )


@pytest.mark.filterwarnings("default")
def test_the_dry_run_and_the_run_show_the_commonest_answer(t5, tmp_path, capsys):
    write(
        tmp_path / "a/train.csv",
        "text,colour,label\nthe cat,x,a\na dog,x,a\nthe mat,x,the\nfox,x,the\nlazy,x,a",
    )
    write(tmp_path / "a/test.csv", "text,label" + "\ncat,a\ndog,a\nmat,a\nsat,the" * 3)
    flags = ["train", "--model", t5, "--tasks", tmp_path / "a"]
    flags += ["--out", tmp_path / "run", "--epochs", 1]
    out = run_cli(capsys, *flags, "--dry-run", "--max-source-length", 2)[0]
    for part in (
        "5 train",
        "prompt from text; answer from label; unused: colour",
        "2 repeated labels",
        "75.0",
        "were cut",
    ):
        assert part in out
    assert (
        "no better than always answering 'a' (75.0)"
        in run_cli(capsys, *flags, "--max-target-length", 4)[1]
    )
    assert "commonest answer" in (tmp_path / "run/report.html").read_text()


@pytest.mark.usefixtures("recwarn")  # random files may earn any warning
def test_any_json_gives_examples_or_a_message(tmp_path):
    rng = random.Random(0)
    names = "messages role content prompt completion history system input output answers text"
    names += " answer_start question context data paragraphs qas conversations from value weight"
    names = [*names.split(), "instruction", "chosen"]

    def value(depth):
        kind = rng.randrange(6 if depth else 2)
        if kind < 2:
            return rng.choice(["user", "assistant", "system", "", "x", None, True, 0, 1.5])
        items = [value(depth - 1) for _ in range(rng.randrange(4))]
        if kind == 2:
            return [
                {
                    "role": rng.choice(["user", "assistant", "system"]),
                    "content": rng.choice([x, "t", "t"]),
                }
                for x in items
            ]
        return items if kind == 3 else dict(zip(rng.sample(names, len(items)), items))

    read = 0
    for _ in range(2500):
        keys = rng.choice(
            [["input", "output"], ["prompt", "completion"], ["messages"], []]
        ) + rng.sample(names, 2)
        try:
            read += bool(
                pairs(
                    write(
                        tmp_path / "a.jsonl",
                        [{key: value(3) for key in keys} for _ in range(rng.randint(1, 2))],
                    )
                )
            )
        except MiniclError:
            continue
    assert read > 50


def test_a_wide_table_takes_memory_in_step_with_its_size(tmp_path):
    header = ",".join(["text", "label", *(f"c{number}" for number in range(4000))])
    path = write(tmp_path / "a.csv", "\n".join([header, *["a,b"] * 4000]))
    tracemalloc.start()
    assert len(pairs(path)) == 4000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
