"""A SentencePiece model that survives only as a tokenizer.json: T5's Unigram, and the BPE of LLaMA 2 and Mistral.

The vocabulary goes back into a SentencePiece model, which does the search. The steps before that are the file's own.
"""

import base64
import re
import struct
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from .base import unsupported
from .byte_level import model_kind
from .sentence_piece import SentencePieceTokenizer
from .unicode import WHITE_SPACE
from .words import steps, translate

SPACE = "▁"
NORMAL, UNKNOWN, CONTROL, BYTE = 1, 2, 3, 6  # SentencePiece's kinds of piece
BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")
WORD = re.compile(f"[^{WHITE_SPACE}]+")
Piece = tuple[str, float, int]  # text, score, kind


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number: int, value: int | float | bytes) -> bytes:
    """One field of a protobuf message."""
    if isinstance(value, bytes):
        return varint(number << 3 | 2) + varint(len(value)) + value
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    return varint(number << 3) + varint(value)


def make_model(
    pieces: list[Piece], is_bpe: bool = False, character_map: bytes = b""
) -> SentencePieceProcessor:
    """One that leaves spaces as they are."""
    listed = b"".join(
        field(1, field(1, x.encode()) + field(2, score) + field(3, kind))
        for x, score, kind in pieces
    )
    trainer = field(3, 2 if is_bpe else 1) + field(35, any(kind == BYTE for _, _, kind in pieces))
    normalizer = field(2, character_map) + field(3, False) + field(4, False) + field(5, False)
    return SentencePieceProcessor(model_proto=listed + field(2, trainer) + field(3, normalizer))


def read_pieces(path: Path, spec: dict[str, Any]) -> list[Piece]:
    model = spec["model"]
    if model_kind(model) == "Unigram":
        scored = [(text, float(score)) for text, score in model["vocab"]]
        unknown = scored[model["unk_id"]][0]
    else:
        for option in (
            "dropout",
            "continuing_subword_prefix",
            "end_of_word_suffix",
            "ignore_merges",
        ):
            if model.get(option):
                raise unsupported(path, f"the BPE option {option}")
        if sorted(model["vocab"].values()) != list(range(len(model["vocab"]))):
            raise unsupported(path, "a vocabulary with gaps in its ids")
        ranks: dict[
            str, int
        ] = {}  # SentencePiece merges the pair that gives the piece with the highest score
        for rank, merge in enumerate(model["merges"]):
            ranks.setdefault(
                merge.replace(" ", "", 1) if isinstance(merge, str) else "".join(merge), rank
            )
        scored = [
            (text, -float(ranks.get(text, 0)))
            for text in sorted(model["vocab"], key=model["vocab"].get)
        ]
        unknown = model.get("unk_token") or "<unk>"
    added = {token["content"] for token in spec.get("added_tokens") or [] if token.get("special")}

    def kind(text: str) -> int:
        if model.get("byte_fallback") and BYTE_PIECE.fullmatch(text):
            return BYTE
        return UNKNOWN if text == unknown else CONTROL if text in added else NORMAL

    return [(text, score, kind(text)) for text, score in scored]


def normalizer(path: Path, step: dict[str, Any]) -> Callable[[str], str]:
    match step["type"]:
        case "Precompiled":
            character_map = base64.b64decode(step["precompiled_charsmap"] or "")
            return make_model(
                [("<unk>", 0.0, UNKNOWN), ("a", 0.0, NORMAL)], character_map=character_map
            ).normalize
        case "NFC" | "NFKC":
            return lambda text: unicodedata.normalize(step["type"], text)
        case "Prepend":
            return lambda text: step["prepend"] + text if text else text
        case "Strip":
            left, right = (
                WHITE_SPACE if step[side] else "" for side in ("strip_left", "strip_right")
            )
            return lambda text: text.lstrip(left).rstrip(right)
        case "Replace" if "String" in step["pattern"]:
            return lambda text: text.replace(step["pattern"]["String"], step["content"])
        case "Replace":
            pattern = translate(path, step["pattern"]["Regex"])
            return lambda text: pattern.sub(lambda _: step["content"], text)
    raise unsupported(path, f"the normalizer {step['type']}")


class ConvertedTokenizer(SentencePieceTokenizer):
    def _load(self, path: Path, spec: dict[str, Any], is_t5: bool) -> SentencePieceProcessor:
        self._normalizers = [
            normalizer(path, step) for step in steps(spec.get("normalizer"), "normalizers")
        ]
        cutting = steps(spec.get("pre_tokenizer"), "pretokenizers")
        kinds = [step["type"] for step in cutting]
        if kinds not in ([], ["Metaspace"], ["WhitespaceSplit", "Metaspace"]):
            raise unsupported(path, f"the pre_tokenizer {' + '.join(kinds)}")
        for step in steps(spec.get("decoder"), "decoders"):
            if step["type"] not in ("Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"):
                raise unsupported(path, f"the decoder {step['type']}")
        self._cuts_at_white_space, self._metaspace = (
            "WhitespaceSplit" in kinds,
            cutting[-1] if cutting else None,
        )
        if self._metaspace and self._metaspace.get("replacement") != SPACE:
            raise unsupported(path, f"a Metaspace whose replacement is not {SPACE}")
        try:
            return make_model(read_pieces(path, spec), model_kind(spec["model"]) == "BPE")
        except RuntimeError as error:
            raise unsupported(path, f"a vocabulary that SentencePiece refuses ({error})") from error

    def _encode_plain(self, text: str, first: bool) -> list[int]:
        for normalize in self._normalizers:
            text = normalize(text)
        words = WORD.findall(text) if self._cuts_at_white_space else [text] if text else []
        if self._metaspace:
            scheme = self._metaspace.get("prepend_scheme", "always")
            scheme = "never" if self._metaspace.get("add_prefix_space") is False else scheme
            words = [word.replace(" ", SPACE) for word in words]
            for place, word in enumerate(words):
                if not word.startswith(SPACE) and (
                    scheme == "always" or (scheme == "first" and first and not place)
                ):
                    words[place] = SPACE + word
            if self._metaspace.get("split", True):
                words = [part for word in words for part in re.split(f"(?={SPACE})", word) if part]
        return [id for word in words for id in self._model.encode(word)]
