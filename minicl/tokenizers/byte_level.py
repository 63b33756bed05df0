"""Byte-level BPE from a tokenizer.json: Llama 3, SmolLM2 and Qwen."""

import heapq
import unicodedata
from pathlib import Path
from typing import Any

from .base import Tokenizer, read_optional, unsupported
from .words import WordSplitter, steps

# The vocabulary spells each byte as one visible character: itself if it can, else the next one from U+0100.
VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
HIDDEN_BYTES = sorted(set(range(256)) - set(VISIBLE_BYTES))
SPELLING = {byte: chr(byte) for byte in VISIBLE_BYTES} | {
    byte: chr(256 + n) for n, byte in enumerate(HIDDEN_BYTES)
}
BYTE_OF = {character: byte for byte, character in SPELLING.items()}

USUAL_EOS_TOKENS = ("<|end_of_text|>", "<|endoftext|>", "</s>")
CACHED_WORDS, LONGEST_CACHED_WORD = 200_000, 256


class ByteLevelTokenizer(Tokenizer):
    def __init__(self, path: Path, spec: dict[str, Any]) -> None:
        super().__init__(path.parent)
        check_supported(path, spec)
        model = spec["model"]
        self._words = WordSplitter(path, spec.get("pre_tokenizer"))
        self._vocabulary: dict[str, int] = model["vocab"]
        if broken := [
            token for token, id in self._vocabulary.items() if type(id) is not int or id < 0
        ]:
            raise ValueError(f"token {broken[0]!r} with id {self._vocabulary[broken[0]]!r}")
        self._tokens = {id: token for token, id in self._vocabulary.items()}
        # A merge is keyed "left right", as older files store it. No token has a space: it is spelled otherwise.
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
        self._ranks = dict(zip(merges, range(len(merges))))
        if broken := [
            merge for merge in merges if merge.replace(" ", "", 1) not in self._vocabulary
        ]:
            raise ValueError(f"the merge {broken[0]!r} gives no token of the vocabulary")
        self._composes = bool(steps(spec.get("normalizer"), "normalizers"))
        self._whole_words = bool(model.get("ignore_merges"))
        self._known_bytes = bytes(byte for byte in SPELLING if SPELLING[byte] in self._vocabulary)
        self._cache: dict[str, list[int]] = {}
        self._read_added_tokens(spec)
        self._finish(max(self._tokens) + 1)
        self.bos_id = leading_id(path, spec.get("post_processor"))
        self.eos_id = self._find_eos()
        self.unk_id = self._id(self._settings.get("unk_token") or model.get("unk_token"))
        if model.get("unk_token") is not None and len(self._known_bytes) < 256:
            raise unsupported(path, "an unk_token for bytes that its vocabulary lacks")

    def _find_eos(self) -> int | None:
        configured = read_optional(self._folder / "config.json").get("eos_token_id")
        candidates = [
            self._id(self._settings.get("eos_token")),
            *(configured if isinstance(configured, list) else [configured]),
            *(self._added[name].id for name in USUAL_EOS_TOKENS if name in self._added),
        ]
        return next((id for id in candidates if isinstance(id, int) and 0 <= id < self.size), None)

    def _vocabulary_id(self, token: str) -> int | None:
        return self._vocabulary.get(token)

    def _encode_plain(self, text: str, first: bool) -> list[int]:
        ids: list[int] = []
        cached = self._cache.get
        for word in self._words.split(
            unicodedata.normalize("NFC", text) if self._composes else text
        ):
            ids += cached(word) or self._encode_word(word)
        return ids

    def _encode_word(self, word: str) -> list[int]:
        vocabulary = self._vocabulary
        spelled = word.encode().decode("latin-1").translate(SPELLING)
        if self._whole_words and spelled in vocabulary:
            ids = [vocabulary[spelled]]
        else:  # a byte that the vocabulary lacks is dropped, as it was when the model was trained
            ids = [
                vocabulary[token]
                for token in merge([byte for byte in spelled if byte in vocabulary], self._ranks)
            ]
        if len(word) <= LONGEST_CACHED_WORD:
            if len(self._cache) >= CACHED_WORDS:
                self._cache.clear()
            self._cache[word] = ids
        return ids

    def _count_unknown(self, text: str) -> int:
        return len(text.encode().translate(None, self._known_bytes))

    def _decode(self, ids: list[int]) -> str:
        data = bytearray()
        for id in ids:
            token = self._added_text.get(id) or self._tokens.get(id, "")
            is_spelled = id not in self._added_text and all(
                character in BYTE_OF for character in token
            )
            data.extend(map(BYTE_OF.__getitem__, token) if is_spelled else token.encode())
        return data.decode(errors="replace")


def merge(tokens: list[str], ranks: dict[str, int]) -> list[str]:
    """Joins neighbours, lowest rank first, then leftmost. A heap over a linked list keeps this at n log n."""
    count = len(tokens)
    before, after = list(range(-1, count - 1)), list(range(1, count + 1))

    def rank(left: int) -> int | None:
        return (
            ranks.get(f"{tokens[left]} {tokens[after[left]]}")
            if left >= 0 and after[left] < count
            else None
        )

    heap = [(found, left) for left in range(count) if (found := rank(left)) is not None]
    heapq.heapify(heap)
    while heap:
        queued, left = heapq.heappop(heap)
        if not tokens[left] or rank(left) != queued:  # one of the pair has been merged since
            continue
        right = after[left]
        tokens[left], tokens[right], after[left] = tokens[left] + tokens[right], "", after[right]
        if after[left] < count:
            before[after[left]] = left
        for neighbour in (before[left], left):
            if (found := rank(neighbour)) is not None:
                heapq.heappush(heap, (found, neighbour))
    return [token for token in tokens if token]


def model_kind(model: dict[str, Any]) -> str | None:
    return model.get("type") or (
        "BPE" if "merges" in model else "Unigram" if "unk_id" in model else None
    )


def check_supported(path: Path, spec: dict[str, Any]) -> None:
    model = spec["model"]
    if (kind := model_kind(model)) != "BPE":
        raise unsupported(path, f"the model type {kind}")
    if model.get("byte_fallback"):
        raise unsupported(path, "byte_fallback with ByteLevel")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise unsupported(path, f"the BPE option {option}")
    for step in steps(spec.get("normalizer"), "normalizers"):
        if step["type"] != "NFC":
            raise unsupported(path, f"the normalizer {step['type']}")
    if (decoders := [step["type"] for step in steps(spec.get("decoder"), "decoders")]) not in (
        [],
        ["ByteLevel"],
    ):
        raise unsupported(path, f"the decoder {' + '.join(decoders)}")


def leading_id(path: Path, post_processor: dict[str, Any] | None) -> int | None:
    """The token that the post-processor puts before a text."""
    ids: list[int] = []
    for step in steps(post_processor, "processors"):
        if step["type"] == "TemplateProcessing":
            texts = [place for place, item in enumerate(step["single"]) if "Sequence" in item]
            for item in step["single"][: texts[0]]:
                ids += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
            if len(ids) > 1 or len(texts) > 1:
                raise unsupported(
                    path, "a post_processor (TemplateProcessing) with more than BOS before the text"
                )
        elif step["type"] != "ByteLevel":  # which only moves offsets
            raise unsupported(path, f"the post_processor {step['type']}")
    return ids[0] if ids else None
