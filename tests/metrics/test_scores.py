import json
import random
import warnings

import pytest

from minicl.core.messages import MiniclError, MiniclWarning
from minicl.metrics.scores import ascii_words, in_other_script, score, warn_about_labels
from minicl.metrics.stemmer import DERIVING_SUFFIXES, DOUBLE_SUFFIXES, stem


@pytest.fixture(scope="module")
def oracle():
    return pytest.importorskip("rouge_score.rouge_scorer").RougeScorer(["rougeL"], use_stemmer=True)


@pytest.fixture(scope="module")
def oracle_stems():
    return pytest.importorskip("rouge_score.tokenizers").DefaultTokenizer(use_stemmer=True).tokenize


def assert_same_rouge(oracle, prediction, reference):
    expected = 100 * oracle.score(reference, prediction)["rougeL"].fmeasure
    assert score("rouge_l", prediction, [reference]) == pytest.approx(expected, abs=1e-9), (
        prediction,
        reference,
    )


def test_stems_equal_the_oracle_on_invented_words(oracle_stems):
    endings = "s ies ied sses ss eed ed ing y ly ally logy e ll al ance ence er ic able ible"
    endings += " ant ement ment ent sion tion ion ou ous ism ate ity ive ize at bl iz"
    suffixes = ["", *endings.split(), *DOUBLE_SUFFIXES, *DERIVING_SUFFIXES]
    rng = random.Random(0)
    words = ascii_words(
        "skies dying lying tying news howe innings outing cannings proceed exceeds succeed"
    )
    for _ in range(30_000):
        root = rng.choices("aeiouyybcdlstwxz1", k=rng.randrange(6))
        words.append("".join(root + rng.choices(suffixes, k=rng.randrange(1, 4))))
    assert [word for word in words if word and [stem(word)] != oracle_stems(word)] == []


def test_rouge_equals_the_oracle_on_english_with_stray_characters(oracle):
    words = [
        "The",
        "cats",
        "cat",
        "running",
        "runs",
        "café",
        "ΔFEV1",
        "don't",
        "3.5",
        "-",
        "“quoted”",
        "a_b",
        "İs",
        "",
    ]
    rng = random.Random(0)
    for _ in range(500):
        assert_same_rouge(
            oracle, *(" ".join(rng.choices(words, k=rng.randrange(9))) for _ in range(2))
        )
    assert_same_rouge(oracle, "the β blocker", "the dose of the β blocker was halved")


@pytest.mark.data
def test_rouge_equals_the_oracle_on_the_benchmark(oracle, oracle_stems, test_data):
    answers, vocabulary = set(), set()
    for path in test_data.glob("data/CL_Benchmark/*/*/*.json"):
        for instance in (
            [] if path.name == "labels.json" else json.loads(path.read_bytes())["Instances"]
        ):
            answers.update(
                [instance["output"]] if isinstance(instance["output"], str) else instance["output"]
            )
            vocabulary.update(ascii_words(instance["input"]))
    assert len(answers) > 1000
    assert [answer for answer in answers if in_other_script(answer)] == []
    ordered = sorted(answers)  # neighbours share words
    for prediction, reference in zip(ordered, ordered[1:] + ordered[:1]):
        assert_same_rouge(oracle, prediction, reference)
        vocabulary.update(ascii_words(reference))
    assert [word for word in vocabulary if [stem(word)] != oracle_stems(word)] == []


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        ("кошка спит", "Кошка крепко спит.", 80),
        ("η γάτα", "Η ΓΆΤΑ κοιμάται", 80),
        ("القطة نائمة", "القطة نائمة الآن", 80),
        ("बिल्ली है", "बिल्ली सोती है।", 80),
        ("काम", "कम", 0),
        ("猫睡", "猫在睡。", 80),
        ("ねこ", "ねこだ", 80),
        ("น้ำ", "น้ำ", 100),
        ("แม", "แมว", 80),
        ("고양이가 잔다", "고양이가 지금 잔다", 80),
        ("iPhones很差", "iPhone很好", 200 / 3),
        ("и\u0306од", "йод", 100),
    ],
)
def test_other_scripts_are_scored_by_their_words(prediction, reference, expected):
    assert score("rouge_l", prediction, [reference]) == pytest.approx(expected)
    assert (
        score("rouge_l", reference, [reference])
        == score("exact_match", reference, [reference])
        == 100
    )
    assert score("rouge_l", "", [reference]) == score("exact_match", "other", [reference]) == 0


def test_exact_match_ignores_case_punctuation_and_spacing_only():
    assert score("exact_match", " Very\n good! ", ["bad", "very good"]) == 100
    assert score("exact_match", "the good", ["good"]) == 0
    assert score("exact_match", "very-good", ["very good"]) == 0


@pytest.mark.parametrize(
    ("metric", "references"), [("bleu", ["a"]), ("rouge_l", []), ("rouge_l", "abc")]
)
def test_misuse_is_refused(metric, references):
    with pytest.raises(MiniclError):
        score(metric, "a", references)


@pytest.mark.parametrize("metric", ["exact_match", "rouge_l"])
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["+", "-"], "nothing in 2 of 2"),
        (["-1", "0", "1"], "2 of 3 .*'-1', '1'"),
        (["C", "C++"], "cannot tell"),
    ],
)
def test_labels_that_the_metric_confuses_are_reported(metric, labels, message):
    with pytest.warns(MiniclWarning, match=f"'signs'.*{message}"):
        warn_about_labels(metric, iter(labels * 2), "signs")


def test_ordinary_answers_cause_no_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn_about_labels("exact_match", ["yes", "no", "yes ", "да", "нет"], "labels")
        warn_about_labels(
            "rouge_l", ["Hi.", "hi", "猫", *(f"text {n}" for n in range(30))], "free text"
        )
    assert caught == []


@pytest.mark.parametrize("minus", ["-", "\u2212"])
def test_a_number_may_have_either_minus_sign(minus):
    scores = [score("number", f"It is {minus}5.0", [reference]) for reference in ("-5", "5")]
    assert scores == [100, 0]
