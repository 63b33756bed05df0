"""The scores of the TRACE benchmark (Wang et al., 2023), from 0 to 100."""

import html
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import chain, product
from statistics import fmean

LITERAL = re.compile(r"<(?:STR|NUM|CHAR)_LIT:(.*?)>", re.DOTALL)


def accuracy(prediction: str, reference: str) -> float:
    return 100.0 * (prediction == reference != "")


def first_character(prediction: str, reference: str) -> float:
    return accuracy(prediction[:1], reference[:1])


def restore_literals(code: str) -> str:
    """Replaces Py150's placeholders, such as <NUM_LIT:1>, with their values."""
    code = code.replace("<NUM_LIT>", "0").replace("<STR_LIT>", "").replace("<CHAR_LIT>", "")
    return LITERAL.sub(r"\1", code)


def edit_similarity(prediction: str, reference: str) -> float:
    if not (prediction and reference):
        return 0.0
    matcher = SequenceMatcher(None, restore_literals(prediction), restore_literals(reference))
    return float(round(100 * matcher.ratio()))


def lcs_table(first: Sequence[str], second: Sequence[str]) -> Iterator[list[int]]:
    """Yields a row for each prefix of `first`, with a column for each prefix of `second`.

    A cell is the length of the two prefixes' longest common subsequence.
    """
    row = [0] * (len(second) + 1)
    yield row
    for word in first:
        above, row, length = row, [0], 0
        for index, other in enumerate(second):
            if word == other:
                length = above[index] + 1
            elif above[index + 1] > length:
                length = above[index + 1]
            row.append(length)
        yield row


def common_words(first: list[str], second: list[str]) -> set[str]:
    """Returns the words of a longest common subsequence."""
    table = list(lcs_table(first, second))
    words = set()
    i, j = len(first), len(second)
    while i and j:
        if first[i - 1] == second[j - 1]:
            words.add(first[i - 1])
            i, j = i - 1, j - 1
        elif table[i - 1][j] > table[i][j - 1]:
            i -= 1
        else:
            j -= 1
    return words


def split_sentences(text: str) -> list[list[str]]:
    return [sentence.split() or [""] for sentence in text.split(".") if sentence]


def rouge_l(prediction: str, reference: str) -> float:
    """Returns ROUGE-L as the `rouge` package defines it.

    It counts distinct words, compares sentence by sentence, is case-sensitive and does not stem.
    """
    predicted, expected = split_sentences(prediction), split_sentences(reference)
    common: set[str] = set()
    for first, second in product(predicted, expected):
        common |= common_words(first, second)
    if not common:
        return 0.0
    distinct = len(set(chain(*predicted))) + len(set(chain(*expected)))
    return 200 * len(common) / distinct


def words_13a(text: str) -> list[str]:
    """Tokenizes a text as mteval-v13a does."""
    text = text.replace("<skipped>", "").replace("-\n", "")
    for entity in ("&quot;", "&amp;", "&lt;", "&gt;"):
        text = text.replace(entity, html.unescape(entity))
    text = re.sub(r"""[!"#$%&()*+/:;<=>?@\[\\\]^_`{|}~]""", r" \g<0> ", f" {text} ")
    # Points and commas are split off, except between digits.
    text = re.sub(r"([^0-9])([.,])", r"\1 \2 ", text)
    text = re.sub(r"([.,])([^0-9])", r" \1 \2", text)
    return re.sub(r"([0-9])-", r"\1 - ", text).split()


def ngrams(words: list[str], n: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(words[start:] for start in range(n))))


def ratio(part: float, total: float) -> float:
    return part / total if total else 1.0


def f1(precision: float, recall: float) -> float:
    if not precision + recall:
        return 0.0
    return 2 * precision * recall / (precision + recall)


def sari(prediction: str, reference: str, source: str) -> float:
    """Returns SARI: how well the prediction keeps, deletes and adds n-grams of the source."""
    texts = [words_13a(text.lower()) for text in (source, prediction, reference)]
    scores = []
    for n in range(1, 5):
        original, predicted, expected = (ngrams(words, n) for words in texts)

        kept = original & predicted
        well_kept = kept & expected
        precision = ratio(sum(well_kept[gram] / kept[gram] for gram in kept), len(kept))
        recall = ratio(well_kept.total(), (original & expected).total())
        scores.append(f1(precision, recall))

        deleted = original - predicted
        well_deleted = deleted - expected
        precision = ratio(sum(well_deleted[gram] / deleted[gram] for gram in deleted), len(deleted))
        scores.append(precision)

        added = predicted.keys() - original.keys()
        to_add = expected.keys() - original.keys()
        well_added = len(added & to_add)
        scores.append(f1(ratio(well_added, len(added)), ratio(well_added, len(to_add))))
    return 100 * fmean(scores)
