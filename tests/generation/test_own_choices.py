"""Multiple choice, with `--choices-field`."""

import csv
import json
import random

import pytest
from chats import chat_model
from oracle import load_reference, reference_nll
from tiny import WORDS, outcome, read_lines, run_cli, tokenizer_of, train_flags, trained

from minicl import Learner, MiniclError, load_task
from minicl.core.generation.choices import own_choice_scores
from minicl.inference.routing import route

RNG, VOCABULARY = random.Random(0), " ".join(WORDS.values()).split()
ROWS = [
    {
        "question": " ".join(RNG.choices(VOCABULARY, k=RNG.randint(3, 12))),
        "choices": [" ".join(RNG.sample(VOCABULARY, n)) for n in RNG.sample(range(1, 6), count)],
        "answer": "AB"[RNG.randrange(2)],
    }
    for count in [2, 3, 4, 5] * 5
]
RIGHT = [(row["choices"]["AB".index(row["answer"])],) for row in ROWS]


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def read(path, rows=None):
    path = path if rows is None else write(path, rows)
    return load_task(path, choices_field="choices", need_train=False).test


def arc(row, labels):
    labels = labels[: len(row["choices"])]
    choices = {"text": row["choices"], "label": list(labels)}
    return {"choices": choices, "answer": labels["AB".index(row["answer"])]}


@pytest.mark.parametrize(
    "change",
    [
        lambda row: {},
        lambda row: {"answer": f"({row['answer'].lower()})"},
        lambda row: {"answer": "AB".index(row["answer"])},
        lambda row: {"answer": row["choices"]["AB".index(row["answer"])]},
        lambda row: {"choices": dict(zip("ABCDE", row["choices"]))},
        lambda row: {"choices": dict.fromkeys(row["choices"], 0)},
        lambda row: {"answer": [int(x == row["answer"]) for x in "ABCDE"[: len(row["choices"])]]},
        lambda row: arc(row, "ABCDE"),
        lambda row: arc(row, "12345"),
    ],
)
def test_every_way_to_name_the_answer_gives_the_same_examples(tmp_path, change, recwarn):
    examples = read(tmp_path / "quiz.jsonl", [row | change(row) for row in ROWS])
    assert [x.answers for x in examples] == RIGHT
    assert not recwarn.list
    assert [list(x.choices) for x in examples] == [row["choices"] for row in ROWS]


def test_a_sheet_holds_the_list_as_text(tmp_path):
    with open(tmp_path / "quiz.csv", "w", newline="") as file:
        rows = [(row["question"], json.dumps(row["choices"]), row["answer"]) for row in ROWS]
        csv.writer(file).writerows([("question", "choices", "answer"), *rows])
    assert read(tmp_path / "quiz.csv") == read(tmp_path / "quiz.jsonl", ROWS)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"choices": ["x", "y"], "answer": 3}, "line 1: the answer '3' is not"),
        ({"choices": ["1", "0"], "answer": 1}, "could be the text of one choice"),
        ({"choices": "x or y", "answer": "A"}, "must be a list"),
        ({"choices": ["x", " "], "answer": "A"}, "empty choice"),
        ({"options": ["x", "y"], "answer": "A"}, "no field 'choices'"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(MiniclError, match=message):
        read(tmp_path / "quiz.jsonl", [{"question": "which", **row}])


def scores_of(learner, examples):
    (found,) = route(learner.run, examples)
    choices = [[found.tokenizer.choice_ids(x, text) for text in x.choices] for x in examples]
    return own_choice_scores(learner.network, found.prompts, choices, None)


@pytest.mark.parametrize("family", ["t5", "llama", "chat"])
def test_the_scores_are_those_of_transformers(family, request, tmp_path):
    model = chat_model(tmp_path / "chat") if family == "chat" else request.getfixturevalue(family)
    learner = trained(model, "olora", chat="on" if family == "chat" else "off", token_budget=60)
    learner.merge(tmp_path / "merged")
    reference, tokenizer = load_reference(tmp_path / "merged"), tokenizer_of(learner)
    examples = read(tmp_path / "quiz.jsonl", ROWS[:8])
    found = scores_of(learner, examples)
    for example, scores in zip(examples, found, strict=True):
        (prompt, _), *_ = tokenizer.encode([example], None, answers=False)
        choices = [tokenizer.choice_ids(example, text) for text in example.choices]
        if family == "llama":  # as the evaluation harness joins them
            whole = [tokenizer.tokenizer.encode(f"{example.prompt} {x}") for x in example.choices]
            assert [[*prompt[1:], *ids] for ids in choices] == whole
        means = reference_nll(reference, [(prompt, ids) for ids in choices])
        expected = [-mean * len(ids) for mean, ids in zip(means, choices)]
        assert scores.tolist() == pytest.approx(expected, abs=1e-3)


def test_watching_scoring_and_predicting_agree(llama, tasks, tmp_path, capsys):
    quiz, run = write(tmp_path / "quiz.jsonl", ROWS), tmp_path / "run"
    flags = ["--choices-field", "choices"]
    for _ in range(2):  # the same command resumes
        run_cli(capsys, *train_flags(llama, tasks, run, "olora", "pets", "--watch", quiz, *flags))
    run_cli(capsys, "eval", run, "--data", tasks, "--tasks", "pets")
    run_cli(capsys, "train", "--out", run, "--add", tasks / "farm")
    learner, examples = Learner.load(run), read(quiz)
    scores = scores_of(learner, examples)
    chosen = [x.choices[each.argmax()] for x, each in zip(examples, scores)]
    expected = 5 * sum((text,) == right for text, right in zip(chosen, RIGHT))
    assert outcome(run)["results"]["watched"]["quiz"][-1] == expected > 0

    for more in (["quiz"], [write(tmp_path / "other.jsonl", ROWS), *flags]):
        out, _ = run_cli(capsys, "eval", run, "--json", "--tasks", *more)
        assert list(json.loads(out)["scores"].values()) == [expected]
    run_cli(capsys, "eval", run, "--predict", quiz, "--output", tmp_path / "out.jsonl", *flags,
            "--input-field", "question")  # fmt: skip
    assert [row["prediction"] for row in read_lines(tmp_path / "out.jsonl")] == chosen


def test_a_task_with_choices_is_learned_and_keeps_them(llama, tasks, tmp_path, capsys):
    run = tmp_path / "run"
    (tasks / "quiz").mkdir()
    quiz = write(tasks / "quiz/train.jsonl", ROWS)
    write(tasks / "quiz/dev.jsonl", [row | {"question": f"{row['question']} on"} for row in ROWS])
    more = ["--choices-field", "choices", "--select", "best", "--rehearse", "all"]
    run_cli(capsys, *train_flags(llama, tasks, run, "routed_lora", "quiz", *more))
    rows = [row | {"question": f"{row['question']} a"} for row in ROWS]
    more = write(tmp_path / "more.jsonl", rows)
    run_cli(capsys, "train", "--out", run, "--add", more, "--into", "quiz")
    run_cli(capsys, "eval", run, "--predict", quiz, "--output", tmp_path / "out.jsonl")
    for row in read_lines(tmp_path / "out.jsonl"):
        assert row["prediction"] in row["choices"]
    # The best weights are chosen by ranking too, under which a random model is sometimes right.
    assert any(line.get("dev") for line in outcome(run)["log"])


def test_the_flag_applies_to_the_files_that_have_the_field(llama, tasks, tmp_path, capsys):
    write(tasks / "quiz.jsonl", ROWS)
    flags = train_flags(llama, tasks, tmp_path / "run", "olora", "pets,quiz", "--dry-run")
    out, _ = run_cli(capsys, *flags, "--choices-field", "Choices")
    assert out.count("each row's choices are ranked") == 1
    error = run_cli(capsys, *flags, "--tasks", "pets", "--choices-field", "choises", status=1)[1]
    assert "has the field 'choises'" in error
