"""Scores from 0 to 100. The benchmarks' own ignore punctuation; the strict ones keep labels and numbers apart."""

import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal

from ..messages import MiniclError, warn
from . import trace
from .stemmer import stem

MOST_LABELS = 20
NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
ASCII_WORD = re.compile(r"[a-z0-9]+")
# How Unicode's character names begin in the scripts that put no spaces between words.
UNSPACED_SCRIPTS = (
    "CJK",
    "IDEOGRAPHIC",
    "HIRAGANA",
    "KATAKANA",
    "THAI",
    "LAO",
    "KHMER",
    "MYANMAR",
    "TIBETAN",
)


NUMBER = re.compile(
    r"(?:(?<![\w.)])[-\u2212]\$?)?(?:\d+(?:[.,/:]\d+)*|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}\b)?"
)
PLAIN_NUMBER = re.compile(r"-?(?:\d{1,3}(?:,\d{3})+|\d*)(?:\.\d+)?(?:[eE][-+]?\d{1,3})?")
AS_LETTERS = str.maketrans(
    {"-": "m", "\u2212": "m", ".": "p", ",": "c", "/": "o", ":": "t", "+": "", "$": ""}
)


def score(
    metric: str, prediction: str, references: Sequence[str], strict: bool = False, prompt: str = ""
) -> float:
    """The best score of `prediction` against any of the references."""
    if metric not in METRICS:
        raise MiniclError(f"Unknown metric {metric!r}. Choose from {', '.join(METRICS)}.")
    if isinstance(references, str) or not references:
        raise MiniclError(
            f"The references must be a list of at least one text, not {references!r:.80}."
        )
    compare, more = (
        METRICS[metric][strict],
        [prompt] if metric == "sari" else [],
    )  # SARI asks what was changed
    return max(compare(prediction, reference, *more) for reference in references)


def plain(text: str) -> str:
    """Without letter case, outer quotes and a sentence's last mark. Signs, as in -5 or C++, stay."""
    text = " ".join(unicodedata.normalize("NFC", text).casefold().replace("\u2212", "-").split())
    return text.rstrip(".!?,;: ").strip("\"'").rstrip(".!?,;: ") or text


def strict_match(prediction: str, reference: str) -> float:
    return 100.0 * (plain(prediction) == plain(reference))


def strict_rouge_l(prediction: str, reference: str) -> float:
    """A number is one word, with its sign and its point."""
    if strict_match(prediction, reference):
        return 100.0
    texts = [
        NUMBER.sub(lambda found: found[0].translate(AS_LETTERS), text)
        for text in (prediction, reference)
    ]
    value = rouge_l(*texts)
    # Single words that differ only in their signs, such as A+ and A-, are different labels.
    return (
        0.0
        if len(reference.split()) == len(prediction.split()) == 1
        and value == 100
        and is_signed(*texts)
        else value
    )


def is_signed(*texts: str) -> bool:
    return len({re.sub(r"\w", "", plain(text)) for text in texts}) > 1


def number_in(text: str) -> Decimal | None:
    """The one number in a text."""
    found = [each.replace("\u2212", "-").replace("$", "") for each in NUMBER.findall(text)]
    return (
        Decimal(found[0].replace(",", ""))
        if len(found) == 1 and PLAIN_NUMBER.fullmatch(found[0])
        else None
    )


def same_number(prediction: str, reference: str) -> float:
    expected = number_in(reference)
    return (
        strict_match(prediction, reference)
        if expected is None
        else 100.0 * (number_in(prediction) == expected)
    )


def normalize(text: str) -> str:
    return " ".join(text.lower().translate(NO_PUNCTUATION).split())


def exact_match(prediction: str, reference: str) -> float:
    return 100.0 * (normalize(prediction) == normalize(reference))


def rouge_l(prediction: str, reference: str) -> float:
    # The reference alone chooses how to split, so that all predictions of it are measured alike.
    split = unicode_words if in_other_script(reference) else ascii_words
    predicted, expected = ([stem(word) for word in split(text)] for text in (prediction, reference))
    common = longest_common_subsequence(predicted, expected)
    return 200 * common / (len(predicted) + len(expected)) if common else 0.0


def ascii_words(text: str) -> list[str]:
    return ASCII_WORD.findall(text.lower())


def unicode_words(text: str) -> list[str]:
    """Runs of letters, digits and marks. In a script without spaces, each letter with its marks is a word."""
    pieces, after_unspaced = [], False
    for character in unicodedata.normalize("NFKC", text).casefold():
        kind = unicodedata.category(character)[0]
        if kind in "LN":
            unspaced = unicodedata.name(character, "").startswith(UNSPACED_SCRIPTS)
            pieces.append(" " + character if unspaced or after_unspaced else character)
            after_unspaced = unspaced
        else:
            pieces.append(character if kind == "M" else " ")
    return "".join(pieces).split()


def in_other_script(text: str) -> bool:
    """The benchmark's rule sees only a-z and 0-9. It stands unless a quarter of the words have no Latin letter."""
    if text.isascii():
        return False
    words = unicode_words(text)
    others = [
        w
        for w in words
        if not any(c.isascii() or unicodedata.name(c, "").startswith("LATIN") for c in w)
    ]
    return 4 * len(others) >= len(words) or not ascii_words(text)


def longest_common_subsequence(first: Sequence[str], second: Sequence[str]) -> int:
    lengths = [0] * (len(second) + 1)
    for word in first:
        previous, lengths = lengths, [0]
        for index, other in enumerate(second):
            lengths.append(
                previous[index] + 1 if word == other else max(previous[index + 1], lengths[-1])
            )
    return lengths[-1]


# Each metric as the benchmarks define it, and strictly.
METRICS: dict[str, tuple[Callable[..., float], Callable[..., float]]] = {
    "exact_match": (exact_match, strict_match),
    "rouge_l": (rouge_l, strict_rouge_l),
    "number": (same_number, same_number),
    "accuracy": (trace.accuracy, trace.accuracy),
    "first_character": (trace.first_character, trace.first_character),
    "edit_similarity": (trace.edit_similarity, trace.edit_similarity),
    "trace_rouge_l": (trace.rouge_l, trace.rouge_l),
    "sari": (trace.sari, trace.sari),
}


def warn_about_labels(metric: str, answers: Iterable[str], task_name: str) -> None:
    """Warns of answers that the metric cannot see or cannot tell apart, such as "+" and "-", or "1" and "-1"."""
    distinct = sorted({answer.strip() for answer in answers} - {""})
    groups: dict[str, list[str]] = {}
    for answer in distinct:
        split = unicode_words if in_other_script(answer) else ascii_words
        seen = normalize(answer) if metric == "exact_match" else " ".join(map(stem, split(answer)))
        groups.setdefault(seen, []).append(answer)

    def quoted(texts: list[str]) -> str:
        return ", ".join(f"{text!r:.40}" for text in texts[:4])

    mend = "If the difference matters, spell these answers as words."
    if invisible := groups.pop("", []):
        effect = (
            "equal any other punctuation, or no answer"
            if metric == "exact_match"
            else "always score 0"
        )
        warn(
            f"Task {task_name!r}: {metric} sees nothing in {len(invisible)} of {len(distinct)} distinct answers "
            f"({quoted(invisible)}), so they {effect}. {mend}"
        )
    merged = [group for group in groups.values() if len(group) > 1]
    # Free text has harmless near-duplicates, which ROUGE-L is meant to treat alike.
    if merged and (metric == "exact_match" or len(distinct) <= MOST_LABELS):
        warn(
            f"Task {task_name!r}: {metric} ignores case and punctuation, so it cannot tell {sum(map(len, merged))} of "
            f"{len(distinct)} distinct answers apart (such as {quoted(merged[0])}). {mend}"
        )
