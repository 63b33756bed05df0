"""What all tokenizers share: the tokens that lie outside the model's own rules, and the files that declare them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..messages import MiniclError
from ..utils.files import read_json
from .unicode import WHITE_SPACE

SHIELD = "\U0010fffe"  # a code point that Unicode keeps for a program's own use


class AddedToken(NamedTuple):
    id: int
    special: bool
    lstrip: bool = False  # swallows the white space before it
    rstrip: bool = False
    normalized: bool = False  # is looked for in what the others leave
    single_word: bool = False


def unsupported(
    source: Path, part: str, mend: str = "Choose a model with another tokenizer."
) -> MiniclError:
    return MiniclError(f"{source} uses {part}, which is not supported. {mend}")


def read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


class Tokenizer(ABC):
    """`size` is the largest id plus one. `bos_id` is None unless the model's own tokenizer starts a text with it."""

    size: int
    bos_id: int | None
    eos_id: int | None
    unk_id: int | None

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._settings = read_optional(folder / "tokenizer_config.json")
        if "added_tokens_decoder" not in self._settings:  # the older layout
            self._settings |= read_optional(folder / "special_tokens_map.json")
        self._added: dict[str, AddedToken] = {}

    def encode(self, text: str, special: bool = False) -> list[int]:
        """Adds no BOS or EOS. Text that spells a special token stays text, unless `special`."""
        ids: list[int] = []
        for part in self._parts(text, special):
            ids += [part] if isinstance(part, int) else self._encode_plain(part, first=not ids)
        return ids

    def encode_markup(self, text: str) -> list[int]:
        """Special tokens are read as tokens, except in the stretches that went through `shield`."""
        ids: list[int] = []
        for part in self._parts(text, special=True):
            ids += (
                [part]
                if isinstance(part, int)
                else self._encode_plain(part.replace(SHIELD, ""), first=not ids)
            )
        return ids

    def shield(self, text: str) -> str:
        """Breaks whatever spells a special token, in a way that `encode_markup` undoes."""
        return self._special_start.sub(lambda found: found[0] + SHIELD, text)

    def special_in(self, text: str) -> str | None:
        """The first special token that the text spells."""
        found = self._special.search(text)
        return found[0] if found else None

    def token_id(self, token: str) -> int | None:
        return self._id(token)

    def chat_template(self) -> tuple[str | None, dict[str, str]]:
        """Its source, and the special tokens that it may name."""
        source, file = self._settings.get("chat_template"), self._folder / "chat_template.jinja"
        if file.is_file():
            source = file.read_text(encoding="utf-8", errors="replace")
        elif isinstance(source, list):  # several, by name
            source = next(
                (each.get("template") for each in source if each.get("name") == "default"), None
            )
        tokens = {
            key: content(value) for key, value in self._settings.items() if key.endswith("_token")
        }
        return source if isinstance(source, str) else None, {
            k: v for k, v in tokens.items() if isinstance(v, str)
        }

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens, and ids that have no token, give nothing."""
        return self._decode(
            [id for id in map(int, ids) if 0 <= id < self.size and id not in self._silent]
        )

    def count_unknown(self, text: str, special: bool = False) -> int:
        """How many tokens (SentencePiece) or bytes (byte-level BPE) of `text` the vocabulary cannot represent."""
        return sum(
            self._count_unknown(part)
            for part in self._parts(text, special)
            if isinstance(part, str)
        )

    @abstractmethod
    def _encode_plain(self, text: str, first: bool) -> list[int]: ...

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _count_unknown(self, text: str) -> int: ...

    @abstractmethod
    def _vocabulary_id(self, token: str) -> int | None: ...

    def _id(self, token: Any) -> int | None:
        token = content(token)
        if not isinstance(token, str):
            return None
        return self._added[token].id if token in self._added else self._vocabulary_id(token)

    def _read_added_tokens(self, spec: dict[str, Any]) -> None:
        """Later sources say more about a token than earlier ones, and win."""
        for text, id in read_optional(self._folder / "added_tokens.json").items():
            self._added.setdefault(text, AddedToken(id, special=False, normalized=True))
        listed = [
            {**entry, "id": int(id)}
            for id, entry in (self._settings.get("added_tokens_decoder") or {}).items()
        ]
        for entry in [*(spec.get("added_tokens") or []), *listed]:
            flags = {flag: bool(entry.get(flag)) for flag in AddedToken._fields[1:]}
            self._added[entry["content"]] = AddedToken(entry["id"], **flags)
        names = [
            self._settings.get(f"{role}_token")
            for role in ("bos", "eos", "unk", "pad", "sep", "cls", "mask")
        ]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            more = self._settings.get(key) or []
            names += more.values() if isinstance(more, dict) else more
        for name in map(content, names):
            if (id := self._id(name)) is not None:
                self._added[name] = self._added.get(name, AddedToken(id, True))._replace(
                    special=True
                )

    def _finish(self, vocabulary_size: int) -> None:
        for text, token in self._added.items():
            if not text or not isinstance(token.id, int) or token.id < 0:
                raise ValueError(f"added token {text!r} with id {token.id!r}")
            if token.single_word:
                raise unsupported(self._folder, f"single_word, on the added token {text!r}")
        self.size = max([vocabulary_size, *(token.id + 1 for token in self._added.values())])
        self._silent = {token.id for token in self._added.values() if token.special}
        self._added_text = {
            token.id: text for text, token in self._added.items() if not token.special
        }
        longest_first = sorted(self._added, key=len, reverse=True)
        specials = (
            "|".join(re.escape(text) for text in longest_first if self._added[text].special)
            or "(?!)"
        )
        self._special, self._special_start = (
            re.compile(specials),
            re.compile(f"(?={specials}).", re.DOTALL),
        )
        rounds = [
            [text for text in longest_first if self._added[text].normalized == late]
            for late in (False, True)
        ]
        self._finders = [re.compile("|".join(map(re.escape, texts))) for texts in rounds if texts]

    def _parts(self, text: str, special: bool) -> list[str | int]:
        """Stretches of plain text, and the ids of the added tokens between them."""
        if not isinstance(text, str):
            raise MiniclError(f"A tokenizer takes one string, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise MiniclError(
                f"The text {text[max(error.start - 20, 0) : error.start + 20]!a} holds a lone surrogate, "
                f"U+{ord(text[error.start]):04X}, which is half of a character. Remove it, or mend the text's encoding."
            ) from None
        parts: list[str | int] = [text]
        if special or self._added_text:
            for finder in self._finders:
                parts = [piece for part in parts for piece in self._split(part, finder, special)]
        return [part for part in parts if part != ""]

    def _split(
        self, part: str | int, finder: re.Pattern[str], special: bool
    ) -> Iterator[str | int]:
        if isinstance(part, int):
            yield part
            return
        start = 0
        for match in finder.finditer(part):
            token = self._added[match[0]]
            if special or not token.special:
                before = part[start : match.start()]
                yield before.rstrip(WHITE_SPACE) if token.lstrip else before
                yield token.id
                start = match.end()
                while token.rstrip and start < len(part) and part[start] in WHITE_SPACE:
                    start += 1
        yield part[start:]
