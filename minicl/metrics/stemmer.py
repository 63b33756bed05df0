"""Porter's stemmer (1980), with the later amendments that the published ROUGE scores rest on."""

import re
from functools import lru_cache

IRREGULAR = {"skies": "sky", "dying": "die", "lying": "lie", "tying": "tie"}
INVARIANT = {"news", "howe", "proceed", "exceed", "succeed"}
NOUNS_IN_ING = {"inning", "outing", "canning"}

DOUBLE_SUFFIXES = {
    "ational": "ate", "tional": "tion", "enci": "ence", "anci": "ance", "izer": "ize", "bli": "ble", "alli": "al",
    "entli": "ent", "eli": "e", "ousli": "ous", "ization": "ize", "ation": "ate", "ator": "ate", "alism": "al",
    "iveness": "ive", "fulness": "ful", "ousness": "ous", "aliti": "al", "iviti": "ive", "biliti": "ble",
    "fulli": "ful",
}  # fmt: skip
DERIVING_SUFFIXES = {
    "icate": "ic",
    "ative": "",
    "alize": "al",
    "iciti": "ic",
    "ical": "ic",
    "ful": "",
    "ness": "",
}
LAST_SUFFIX = re.compile(
    r"(al|[ae]nce|er|ic|[ai]ble|ant|e?ment|ent|(?<=[st])ion|ous?|ism|ate|iti|ive|ize)$"
)


def shape(word: str) -> str:
    """One "v" per vowel and one "c" per consonant. A y is a vowel after a consonant."""
    kinds: list[str] = []
    for letter in word:
        kinds.append("v" if letter in "aeiou" or (letter == "y" and kinds[-1:] == ["c"]) else "c")
    return "".join(kinds)


def measure(word: str) -> int:
    return shape(word).count("vc")


def is_short(word: str) -> bool:
    """One short syllable, as in "hop" or "us": such a stem keeps its final e."""
    kinds = shape(word)
    return kinds == "vc" or (
        kinds.count("vc") == 1 and kinds.endswith("cvc") and word[-1] not in "wxy"
    )


def without_inflection(word: str) -> str:
    word = (
        word[:-2]
        if word.endswith(("sses", "ies")) and word[1:] != "ies"
        else re.sub(r"(?<!s)s$", "", word)
    )
    if word.endswith("ied"):
        return word[:-1] if len(word) == 4 else word[:-2]
    if word.endswith("eed"):
        return word[:-1] if measure(word[:-3]) else word
    root = re.sub(r"(ed|ing)$", "", word)
    if root == word or "v" not in shape(root):
        return word
    if root[-2:] == root[-1] * 2 and shape(root)[-1] == "c":
        return root if root[-1] in "lsz" else root[:-1]
    return root + "e" if root.endswith(("at", "bl", "iz")) or is_short(root) else root


def replace_suffix(word: str, replacements: dict[str, str]) -> str:
    suffix = max(filter(word.endswith, replacements), key=len, default="")
    root = word.removesuffix(suffix)
    return root + replacements[suffix] if suffix and measure(root) else word


@lru_cache(maxsize=1 << 16)
def stem(word: str) -> str:
    """Takes a lower-case word. ROUGE leaves those of up to three letters alone."""
    if len(word) <= 3 or word in INVARIANT:
        return word
    if word in IRREGULAR or word.removesuffix("s") in NOUNS_IN_ING:
        return IRREGULAR.get(word, word.removesuffix("s"))
    word = without_inflection(word)
    if len(word) > 2 and word[-1] == "y" and shape(word)[-2] == "c":
        word = word[:-1] + "i"
    if word.endswith("alli"):  # twice, for "additionally"
        word = replace_suffix(word, DOUBLE_SUFFIXES)
    if word.endswith("logi") and measure(word[:-3]):
        word = word[:-1]
    word = replace_suffix(replace_suffix(word, DOUBLE_SUFFIXES), DERIVING_SUFFIXES)
    if measure(root := LAST_SUFFIX.sub("", word)) > 1:
        word = root
    if word.endswith("e") and measure(word[:-1]) and not is_short(word[:-1]):
        word = word[:-1]
    return word[:-1] if word.endswith("ll") and measure(word) > 1 else word
