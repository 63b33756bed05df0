"""The scores of the TRACE benchmark (Wang et al., 2023), from 0 to 100."""

import html
import re
from collections import Counter
from difflib import SequenceMatcher
from statistics import fmean

LITERAL = re.compile(r"<(?:STR|NUM|CHAR)_LIT:(.*?)>", re.DOTALL)


def accuracy(prediction: str, reference: str) -> float:
    return 100.0 * (prediction == reference != "")


def first_character(prediction: str, reference: str) -> float:
    return accuracy(prediction[:1], reference[:1])


def edit_similarity(prediction: str, reference: str) -> float:
    def as_code(text: str) -> str:
        return LITERAL.sub(
            r"\1", text.replace("<NUM_LIT>", "0").replace("<STR_LIT>", "").replace("<CHAR_LIT>", "")
        )

    if not (prediction and reference):
        return 0.0
    return float(
        round(100 * SequenceMatcher(None, as_code(prediction), as_code(reference)).ratio())
    )


def common_words(first: list[str], second: list[str]) -> set[str]:
    """Those of a longest common subsequence."""
    table = [[0] * (len(second) + 1)]
    for word in first:
        above, row = table[-1], [0]
        for index, other in enumerate(second):
            row.append(above[index] + 1 if word == other else max(above[index + 1], row[-1]))
        table.append(row)
    words, i, j = set(), len(first), len(second)
    while i and j:
        if first[i - 1] == second[j - 1]:
            words.add(first[i - 1])
            i, j = i - 1, j - 1
        elif table[i - 1][j] > table[i][j - 1]:
            i -= 1
        else:
            j -= 1
    return words


def rouge_l(prediction: str, reference: str) -> float:
    """As the `rouge` package has it: on distinct words, sentence by sentence, with case and no stemming."""
    ours, theirs = (
        [part.split() or [""] for part in text.split(".") if part]
        for text in (prediction, reference)
    )
    common = {word for first in ours for second in theirs for word in common_words(first, second)}
    distinct = sum(len({word for sentence in side for word in sentence}) for side in (ours, theirs))
    return 200 * len(common) / distinct if common else 0.0


def words_13a(text: str) -> list[str]:
    """The tokens of mteval-v13a."""
    text = text.replace("<skipped>", "").replace("-\n", "")
    for entity in ("&quot;", "&amp;", "&lt;", "&gt;"):
        text = text.replace(entity, html.unescape(entity))
    text = re.sub(r"""[!"#$%&()*+/:;<=>?@\[\\\]^_`{|}~]""", r" \g<0> ", f" {text} ")
    text = re.sub(
        r"([^0-9])([.,])", r"\1 \2 ", text
    )  # a point or a comma stays only between digits
    text = re.sub(r"([.,])([^0-9])", r" \1 \2", text)
    return re.sub(r"([0-9])-", r"\1 - ", text).split()


def sari(prediction: str, reference: str, source: str) -> float:
    def share(part: float, whole: float) -> float:
        return part / whole if whole else 1.0

    def f1(precision: float, recall: float) -> float:
        return 2 * precision * recall / (precision + recall) if precision + recall else 0.0

    texts, parts = [words_13a(text.lower()) for text in (source, prediction, reference)], []
    for n in range(1, 5):
        S, C, R = (Counter(zip(*(words[start:] for start in range(n)))) for words in texts)
        kept, deleted, added = S & C, S - C, C.keys() - S.keys()
        well_kept, well_deleted, to_add = kept & R, deleted - R, R.keys() - S.keys()
        precision = share(sum(well_kept[gram] / kept[gram] for gram in kept), len(kept))
        parts.append(f1(precision, share(well_kept.total(), (S & R).total())))
        parts.append(
            share(sum(well_deleted[gram] / deleted[gram] for gram in deleted), len(deleted))
        )
        parts.append(
            f1(share(len(added & to_add), len(added)), share(len(added & to_add), len(to_add)))
        )
    return 100 * fmean(parts)
