"""TRACE's metrics against their reference packages and worked examples."""

import random

import pytest

from minicl.metrics import trace


def texts(count, pieces):
    rng = random.Random(0)
    return ["".join(rng.choices(pieces, k=rng.randint(1, 25))) for _ in range(count)]


def test_traces_rouge_equals_the_rouge_package():
    oracle = pytest.importorskip("rouge").Rouge(metrics=["rouge-l"])
    samples = [
        f"a{text}"
        for text in texts(600, ["a ", "b ", "The ", "the ", "c", ". ", ".", ",", "\n", " "])
    ]
    for prediction, reference in zip(samples[::2], samples[1::2]):
        expected = 100 * oracle.get_scores(reference, prediction)[0]["rouge-l"]["f"]
        assert trace.rouge_l(prediction, reference) == pytest.approx(expected, abs=1e-4)


def test_saris_words_are_sacrebleus():
    oracle = pytest.importorskip("sacrebleu.tokenizers.tokenizer_13a").Tokenizer13a()
    for text in texts(1000, [*"ab1 2.,-'\n!\\[]^_ä(/", "&amp;", "&lt;", "<skipped>"]):
        assert trace.words_13a(text) == oracle(text).split()


def test_scores_worked_by_hand():
    # Keep, delete and add are 2/3, 1/2, 0 for unigrams; 0, 1/2, 0 for bigrams;
    # 1, 1, 0 for trigrams; and 1, 1, 1 for four-grams.
    assert trace.sari("a d", "a b e", "a b c") == pytest.approx(
        100 * (2 / 3 + 0.5 + 0.5 + 2 + 3) / 12
    )
    assert trace.edit_similarity("x = <NUM_LIT> + <STR_LIT:a><STR_LIT>", "x = 0 + a") == 100
    assert trace.edit_similarity("abcd", "abxd") == 75
    assert trace.edit_similarity("", "<STR_LIT>") == 0
    assert [
        trace.first_character("A\nwhy", "A\nso"),
        trace.accuracy("a", "A"),
        trace.accuracy("", ""),
    ] == [100, 0, 0]
