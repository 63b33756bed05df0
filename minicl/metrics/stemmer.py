"""Porter's stemmer (1980), with the later amendments that published ROUGE scores use."""

import re
from functools import lru_cache

IRREGULAR = {"skies": "sky", "dying": "die", "lying": "lie", "tying": "tie"}
INVARIANT = {"news", "howe", "proceed", "exceed", "succeed"}
NOUNS_IN_ING = {"inning", "outing", "canning"}

DOUBLE_SUFFIXES = {
    "ational": "ate", "tional": "tion", "enci": "ence", "anci": "ance", "izer": "ize",
    "bli": "ble", "alli": "al", "entli": "ent", "eli": "e", "ousli": "ous", "ization": "ize",
    "ation": "ate", "ator": "ate", "alism": "al", "iveness": "ive", "fulness": "ful",
    "ousness": "ous", "aliti": "al", "iviti": "ive", "biliti": "ble", "fulli": "ful",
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
    """Returns "v" for each vowel and "c" for each consonant. After a consonant, y is a vowel."""
    kinds = ""
    for letter in word:
        is_vowel = letter in "aeiou" or (letter == "y" and kinds.endswith("c"))
        kinds += "v" if is_vowel else "c"
    return kinds


def measure(word: str) -> int:
    """Returns Porter's m, the number of times that a consonant follows a vowel."""
    return shape(word).count("vc")


def is_short(word: str) -> bool:
    """Returns whether a stem is one short syllable, like "hop" or "us", and so keeps a final e."""
    kinds = shape(word)
    if kinds == "vc":
        return True
    return kinds.count("vc") == 1 and kinds.endswith("cvc") and word[-1] not in "wxy"


def without_inflection(word: str) -> str:
    """Removes plurals, -ed and -ing (Porter's steps 1a and 1b)."""
    if word.endswith(("sses", "ies")) and word[1:] != "ies":
        word = word[:-2]
    elif not word.endswith("ss"):
        word = word.removesuffix("s")
    if word.endswith("ied"):
        return word[:-1] if len(word) == 4 else word[:-2]
    if word.endswith("eed"):
        return word[:-1] if measure(word[:-3]) else word
    root = re.sub(r"(ed|ing)$", "", word)
    if root == word or "v" not in shape(root):
        return word
    if root[-2:] == root[-1] * 2 and shape(root)[-1] == "c":
        return root if root[-1] in "lsz" else root[:-1]
    if root.endswith(("at", "bl", "iz")) or is_short(root):
        return root + "e"
    return root


def replace_suffix(word: str, replacements: dict[str, str]) -> str:
    """Replaces the longest matching suffix, if the rest of the word has a positive measure."""
    suffix = max(filter(word.endswith, replacements), key=len, default="")
    root = word.removesuffix(suffix)
    if suffix and measure(root):
        return root + replacements[suffix]
    return word


@lru_cache(maxsize=1 << 16)
def stem(word: str) -> str:
    """Returns the stem of a lower-case word. As in ROUGE, words of up to three letters stay."""
    if len(word) <= 3 or word in INVARIANT:
        return word
    if word in IRREGULAR:
        return IRREGULAR[word]
    if word.removesuffix("s") in NOUNS_IN_ING:
        return word.removesuffix("s")
    word = without_inflection(word)
    if len(word) > 2 and word[-1] == "y" and shape(word)[-2] == "c":
        word = word[:-1] + "i"
    if word.endswith("alli"):  # words such as "additionally" need this step twice
        word = replace_suffix(word, DOUBLE_SUFFIXES)
    if word.endswith("logi") and measure(word[:-3]):
        word = word[:-1]
    word = replace_suffix(word, DOUBLE_SUFFIXES)
    word = replace_suffix(word, DERIVING_SUFFIXES)
    root = LAST_SUFFIX.sub("", word)
    if measure(root) > 1:
        word = root
    if word.endswith("e") and measure(word[:-1]) and not is_short(word[:-1]):
        word = word[:-1]
    if word.endswith("ll") and measure(word) > 1:
        word = word[:-1]
    return word
