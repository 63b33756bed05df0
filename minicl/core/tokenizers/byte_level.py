"""Byte-level BPE from a tokenizer.json: Llama 3, SmolLM, Qwen and Mistral Nemo."""

import heapq
import unicodedata
from pathlib import Path
from typing import Any

from .base import Tokenizer, read_optional, unsupported
from .words import WordSplitter, steps

# The vocabulary spells each byte as one visible character. A visible byte stands for itself, and
# the others are numbered from U+0100.
VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
HIDDEN_BYTES = sorted(set(range(256)) - set(VISIBLE_BYTES))
SPELLING = {byte: chr(byte) for byte in VISIBLE_BYTES}
SPELLING |= {byte: chr(256 + index) for index, byte in enumerate(HIDDEN_BYTES)}
BYTE_OF = {character: byte for byte, character in SPELLING.items()}

USUAL_EOS_TOKENS = ("<|end_of_text|>", "<|endoftext|>", "</s>")
CACHED_WORDS = 200_000
LONGEST_CACHED_WORD = 256


class ByteLevelTokenizer(Tokenizer):
    def __init__(self, path: Path, spec: dict[str, Any]) -> None:
        super().__init__(path.parent)
        check_supported(path, spec)
        model = spec["model"]
        self._words = WordSplitter(path, spec.get("pre_tokenizer"))
        self._vocabulary: dict[str, int] = model["vocab"]
        for token, id in self._vocabulary.items():
            if type(id) is not int or id < 0:
                raise ValueError(f"token {token!r} with id {id!r}")
        self._tokens = {id: token for token, id in self._vocabulary.items()}
        # Merges are keyed as "left right", the format of older files. This is unambiguous, since
        # the vocabulary spells a space as another character.
        merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
        self._ranks = dict(zip(merges, range(len(merges))))
        for pair in merges:
            if pair.replace(" ", "", 1) not in self._vocabulary:
                raise ValueError(f"the merge {pair!r} gives no token of the vocabulary")
        self._uses_nfc = bool(steps(spec.get("normalizer"), "normalizers"))
        self._ignore_merges = bool(model.get("ignore_merges"))
        self._known_bytes = bytes(byte for byte in SPELLING if SPELLING[byte] in self._vocabulary)
        self._cache: dict[str, list[int]] = {}
        self._read_added_tokens(spec)
        self._index_added_tokens(max(self._tokens) + 1)
        # As in transformers 5, add_bos_token has no say. Saved runs depend on that.
        self.bos_id = leading_id(path, spec.get("post_processor"))
        self.eos_id = self._find_eos()
        self.unk_id = self.token_id(self._settings.get("unk_token") or model.get("unk_token"))
        if model.get("unk_token") is not None and len(self._known_bytes) < 256:
            raise unsupported(path, "an unk_token for bytes that its vocabulary lacks")

    def _find_eos(self) -> int | None:
        configured = read_optional(self._folder / "config.json").get("eos_token_id")
        if not isinstance(configured, list):
            configured = [configured]
        usual = [self._added[name].id for name in USUAL_EOS_TOKENS if name in self._added]
        for id in [self.token_id(self._settings.get("eos_token")), *configured, *usual]:
            if isinstance(id, int) and 0 <= id < self.size:
                return id
        return None

    def _vocabulary_id(self, token: str) -> int | None:
        return self._vocabulary.get(token)

    def _encode_plain(self, text: str, first: bool) -> list[int]:
        if self._uses_nfc:
            text = unicodedata.normalize("NFC", text)
        ids: list[int] = []
        cached = self._cache.get
        for word in self._words.split(text):
            ids += cached(word) or self._encode_word(word)
        return ids

    def _encode_word(self, word: str) -> list[int]:
        vocabulary = self._vocabulary
        spelled = word.encode().decode("latin-1").translate(SPELLING)
        if self._ignore_merges and spelled in vocabulary:
            ids = [vocabulary[spelled]]
        else:
            # Bytes that the vocabulary lacks are dropped, as they were when the model was trained.
            known = [byte for byte in spelled if byte in vocabulary]
            ids = [vocabulary[token] for token in merge(known, self._ranks)]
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
            if id in self._added_text:
                data.extend(self._added_text[id].encode())
                continue
            token = self._tokens.get(id, "")
            if all(character in BYTE_OF for character in token):
                data.extend(map(BYTE_OF.__getitem__, token))
            else:
                data.extend(token.encode())
        return data.decode(errors="replace")


def merge(tokens: list[str], ranks: dict[str, int]) -> list[str]:
    """Applies BPE merges to neighbouring tokens, lowest rank first and then leftmost first.

    A heap over a linked list makes this O(n log n). A merged-away token becomes "".
    """
    count = len(tokens)
    before = list(range(-1, count - 1))
    after = list(range(1, count + 1))

    def rank(left: int) -> int | None:
        if left < 0 or after[left] >= count:
            return None
        return ranks.get(f"{tokens[left]} {tokens[after[left]]}")

    heap = [(found, left) for left in range(count) if (found := rank(left)) is not None]
    heapq.heapify(heap)
    while heap:
        queued, left = heapq.heappop(heap)
        if not tokens[left] or rank(left) != queued:  # one of the pair has been merged since
            continue
        right = after[left]
        tokens[left] += tokens[right]
        tokens[right] = ""
        after[left] = after[right]
        if after[left] < count:
            before[after[left]] = left
        for neighbour in (before[left], left):
            if (found := rank(neighbour)) is not None:
                heapq.heappush(heap, (found, neighbour))
    return [token for token in tokens if token]


def model_kind(model: dict[str, Any]) -> str | None:
    """Returns the type of a tokenizer.json's model, which older files do not state."""
    if model.get("type"):
        return model["type"]
    if "merges" in model:
        return "BPE"
    if "unk_id" in model:
        return "Unigram"
    return None


def check_supported(path: Path, spec: dict[str, Any]) -> None:
    model = spec["model"]
    kind = model_kind(model)
    if kind != "BPE":
        raise unsupported(path, f"the model type {kind}")
    if model.get("byte_fallback"):
        raise unsupported(path, "byte_fallback with ByteLevel")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise unsupported(path, f"the BPE option {option}")
    for step in steps(spec.get("normalizer"), "normalizers"):
        if step["type"] != "NFC":
            raise unsupported(path, f"the normalizer {step['type']}")
    decoders = [step["type"] for step in steps(spec.get("decoder"), "decoders")]
    if decoders not in ([], ["ByteLevel"]):
        raise unsupported(path, f"the decoder {' + '.join(decoders)}")


def leading_id(path: Path, post_processor: dict[str, Any] | None) -> int | None:
    """Returns the id of the token that the post-processor puts before a text, if any."""
    ids: list[int] = []
    for step in steps(post_processor, "processors"):
        if step["type"] == "TemplateProcessing":
            texts = [index for index, item in enumerate(step["single"]) if "Sequence" in item]
            for item in step["single"][: texts[0]]:
                ids += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
            if len(ids) > 1 or len(texts) > 1:
                raise unsupported(
                    path, "a post_processor (TemplateProcessing) with more than BOS before the text"
                )
        elif step["type"] != "ByteLevel":  # ByteLevel only changes offsets
            raise unsupported(path, f"the post_processor {step['type']}")
    return ids[0] if ids else None
