"""Metrics that score a prediction from 0 to 100.

The benchmarks' own metrics ignore punctuation. The strict variants tell apart labels and numbers
that differ only in punctuation, such as "A+" and "A-", or "1.5" and "15".
"""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal

from ..core.messages import MiniclError, warn
from . import trace
from .stemmer import stem
from .structured import items_in, values_match

MOST_LABELS = 20
FEWEST_SETS = 6
LONGEST_LABEL = 8  # words
VALUE_METRICS = ("json", "label_set")
NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
SYMBOLS = re.compile(r"(!(?==)|[<>=+*/%&|^~$€£#@\\()\[\]{}≤≥≠×÷−]|(?<!\w)-|-(?!\w))")
ASCII_WORD = re.compile(r"[a-z0-9]+")
# Prefixes of the Unicode character names in scripts that put no spaces between words.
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
# Spells a number's punctuation with letters, so that ROUGE reads the number as one word.
PUNCTUATION_AS_LETTERS = str.maketrans(
    {"-": "m", "\u2212": "m", ".": "p", ",": "c", "/": "o", ":": "t", "+": "", "$": ""}
)


def score(
    metric: str, prediction: str, references: Sequence[str], strict: bool = False, prompt: str = ""
) -> float:
    """Returns the best score of `prediction` against any of the references."""
    if metric not in METRICS:
        raise MiniclError(f"Unknown metric {metric!r}. Choose from {', '.join(METRICS)}.")
    if isinstance(references, str) or not references:
        raise MiniclError(
            f"The references must be a list of at least one text, not {references!r:.80}."
        )
    standard, strict_variant = METRICS[metric]
    compare = strict_variant if strict else standard
    if metric == "sari":  # SARI also compares with the source text
        return max(compare(prediction, reference, prompt) for reference in references)
    return max(compare(prediction, reference) for reference in references)


def plain(text: str) -> str:
    """Removes letter case, outer quotes and final punctuation. Signs, as in -5 or C++, stay."""
    text = unicodedata.normalize("NFC", text).casefold().replace("\u2212", "-")
    text = " ".join(text.split())
    return text.rstrip(".!?,;: ").strip("\"'").rstrip(".!?,;: ") or text


def strict_match(prediction: str, reference: str) -> float:
    return 100.0 * (plain(prediction) == plain(reference))


def strict_rouge_l(prediction: str, reference: str) -> float:
    """Returns ROUGE-L, where a number with its sign and decimal point counts as one word."""
    if strict_match(prediction, reference):
        return 100.0
    predicted, expected = numbers_as_words(prediction), numbers_as_words(reference)
    value = rouge_l(predicted, expected)
    # Single words that differ only in their signs, such as A+ and A-, are different labels.
    are_single_words = len(reference.split()) == len(prediction.split()) == 1
    if are_single_words and value == 100 and symbols_in(predicted) != symbols_in(expected):
        return 0.0
    return value


def numbers_as_words(text: str) -> str:
    return NUMBER.sub(lambda match: match[0].translate(PUNCTUATION_AS_LETTERS), text)


def symbols_in(text: str) -> str:
    return re.sub(r"\w", "", plain(text))


def number_in(text: str) -> Decimal | None:
    """Returns the number in a text, or None unless there is exactly one."""
    numbers = NUMBER.findall(text)
    if len(numbers) != 1:
        return None
    number = numbers[0].replace("\u2212", "-").replace("$", "")
    if not PLAIN_NUMBER.fullmatch(number):
        return None
    return Decimal(number.replace(",", ""))


def same_number(prediction: str, reference: str) -> float:
    expected = number_in(reference)
    if expected is None:
        return strict_match(prediction, reference)
    return 100.0 * (number_in(prediction) == expected)


def normalize(text: str) -> str:
    return " ".join(text.lower().translate(NO_PUNCTUATION).split())


def exact_match(prediction: str, reference: str) -> float:
    return 100.0 * (normalize(prediction) == normalize(reference))


def rouge_l(prediction: str, reference: str) -> float:
    # Only the reference decides how to split, so that all its predictions are scored alike.
    split = unicode_words if in_other_script(reference) else ascii_words
    return overlap([*map(stem, split(prediction))], [*map(stem, split(reference))])


def ascii_words(text: str) -> list[str]:
    return ASCII_WORD.findall(text.lower())


def unicode_words(text: str) -> list[str]:
    """Splits a text into runs of letters, digits and combining marks.

    In a script without spaces, each letter with its marks is a word.
    """
    pieces = []
    after_unspaced = False
    for character in unicodedata.normalize("NFKC", text).casefold():
        category = unicodedata.category(character)[0]
        if category in "LN":
            unspaced = unicodedata.name(character, "").startswith(UNSPACED_SCRIPTS)
            if unspaced or after_unspaced:
                pieces.append(" ")
            pieces.append(character)
            after_unspaced = unspaced
        elif category == "M":
            pieces.append(character)
        else:
            pieces.append(" ")
    return "".join(pieces).split()


def is_latin(character: str) -> bool:
    return character.isascii() or unicodedata.name(character, "").startswith("LATIN")


def in_other_script(text: str) -> bool:
    """Returns whether the benchmarks' word splitting, which sees only a-z and 0-9, is unsuitable.

    That is so if it finds no word, or if at least a quarter of the words have no Latin letter.
    """
    if text.isascii():
        return False
    words = unicode_words(text)
    others = [word for word in words if not any(map(is_latin, word))]
    return 4 * len(others) >= len(words) or not ascii_words(text)


def overlap(predicted: list[str], expected: list[str]) -> float:
    """Returns the F-measure of the longest common subsequence."""
    common = max(row[-1] for row in trace.lcs_table(predicted, expected))
    return 200 * common / (len(predicted) + len(expected)) if common else 0.0


def literal_rouge_l(prediction: str, reference: str) -> float:
    """Returns ROUGE-L over accented words, numbers and symbols. Only an equal text scores 100."""
    if len({unicodedata.normalize("NFC", text).strip() for text in (prediction, reference)}) == 1:
        return 100.0
    are_single_words = len(reference.split()) == len(prediction.split()) == 1
    if are_single_words and not strict_rouge_l(prediction, reference):
        return 0.0
    return min(overlap(literal_words(prediction), literal_words(reference)), 99.0)


def literal_words(text: str) -> list[str]:
    words: list[str] = []
    for index, part in enumerate(SYMBOLS.split(numbers_as_words(text))):
        words += (
            [part] if index % 2 else [stem(x) if x.isascii() else x for x in unicode_words(part)]
        )
    return words


def json_match(prediction: str, reference: str) -> float:
    """Compares values. A task with tools may also have replies that are free text."""
    are_equal = values_match(prediction, reference)
    return literal_rouge_l(prediction, reference) if are_equal is None else 100.0 * are_equal


def label_set(text: str) -> frozenset[str]:
    return frozenset(map(plain, items_in(text)))


def are_label_sets(answers: Sequence[str]) -> bool:
    """Return whether answers combine varying numbers of labels, which recur in other sets."""
    lists = [list(map(plain, items_in(answer))) for answer in answers]
    several = [each for each in lists if len(each) > 1]
    if 20 * len(several) < len(lists) or len(set(map(len, lists))) < 2:
        return False
    is_sequence = any(len(set(each)) < len(each) for each in several)
    is_nested = any("{" in answer or answer.count("[") > 1 for answer in answers)
    if is_sequence or is_nested or all(map(NUMBER.fullmatch, answers)):  # such as 1,5
        return False
    # A few answers such as "Yes" and "Yes, with conditions" are labels that have a comma.
    qualifiers = {each[-1] for each in several if " " in each[-1]} - {x[0] for x in lists if x}
    if qualifiers and len(set(answers)) <= FEWEST_SETS and "[" not in answers[0]:
        return False
    sets = Counter(item for each in set(map(frozenset, lists)) for item in each)
    items = [item for each in several for item in each]
    recurring = sum(sets[item] > 1 and len(item.split()) <= LONGEST_LABEL for item in items)
    return 4 * recurring >= 3 * len(items)


def label_set_match(prediction: str, reference: str) -> float:
    return 100.0 * (label_set(prediction) == label_set(reference))


# For each metric, the benchmarks' definition and the strict variant.
METRICS: dict[str, tuple[Callable[..., float], Callable[..., float]]] = {
    "exact_match": (exact_match, strict_match),
    "rouge_l": (rouge_l, strict_rouge_l),
    "number": (same_number, same_number),
    "json": (json_match, json_match),
    "label_set": (label_set_match, label_set_match),
    "accuracy": (trace.accuracy, trace.accuracy),
    "first_character": (trace.first_character, trace.first_character),
    "edit_similarity": (trace.edit_similarity, trace.edit_similarity),
    "trace_rouge_l": (trace.rouge_l, trace.rouge_l),
    "sari": (trace.sari, trace.sari),
}


def warn_about_labels(metric: str, answers: Iterable[str], task_name: str) -> None:
    """Warns about answers that the metric ignores ("+") or cannot tell apart ("1" and "-1")."""
    distinct = sorted({answer.strip() for answer in answers} - {""})
    groups: dict[str, list[str]] = {}
    for answer in distinct:
        if metric == "exact_match":
            normalized = normalize(answer)
        else:
            split = unicode_words if in_other_script(answer) else ascii_words
            normalized = " ".join(map(stem, split(answer)))
        groups.setdefault(normalized, []).append(answer)

    def quoted(texts: list[str]) -> str:
        return ", ".join(f"{text!r:.40}" for text in texts[:4])

    advice = "If the difference matters, spell these answers as words."
    if invisible := groups.pop("", []):
        if metric == "exact_match":
            effect = "equal any other punctuation, or no answer"
        else:
            effect = "always score 0"
        warn(
            f"Task {task_name!r}: {metric} sees nothing in {len(invisible)} of {len(distinct)} "
            f"distinct answers ({quoted(invisible)}), so they {effect}. {advice}"
        )
    merged = [group for group in groups.values() if len(group) > 1]
    # Free text has harmless near-duplicates, which ROUGE-L is meant to treat alike.
    if merged and (metric == "exact_match" or len(distinct) <= MOST_LABELS):
        warn(
            f"Task {task_name!r}: {metric} ignores case and punctuation, so it cannot tell "
            f"{sum(map(len, merged))} of {len(distinct)} distinct answers apart "
            f"(such as {quoted(merged[0])}). {advice}"
        )
