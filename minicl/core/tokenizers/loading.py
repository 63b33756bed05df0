"""Load the tokenizer that a model's files describe."""

import os
from contextlib import suppress
from pathlib import Path

from ..messages import MiniclError
from ..utils.contexts import without_collections
from ..utils.files import read_json
from .base import Tokenizer
from .byte_level import ByteLevelTokenizer, model_kind
from .converted import ConvertedTokenizer
from .sentence_piece import SentencePieceTokenizer


# A vocabulary has up to 280,000 small lists. Scanning them for cycles is slower than parsing.
@without_collections()
def load_tokenizer(folder: str | os.PathLike) -> Tokenizer:
    """Loads the tokenizer of a model's folder, which needs only the vocabulary."""
    folder = Path(folder).expanduser()
    json_path = folder / "tokenizer.json"
    candidates = [folder / "spiece.model", folder / "tokenizer.model"]
    models = [path for path in candidates if path.is_file()]
    if not models and not json_path.is_file():
        refuse_byt5(folder, str(folder))
        raise MiniclError(
            f"{folder} has no spiece.model, tokenizer.model or tokenizer.json. "
            "Copy the model's tokenizer files there."
        )
    try:
        spec = read_json(json_path) if json_path.is_file() else {}
        is_byte_level = "ByteLevel" in repr(spec.get("pre_tokenizer"))
        # Llama 3 may also come with a tokenizer.model, which is not a SentencePiece model.
        if models and not is_byte_level:
            tokenizer = SentencePieceTokenizer(models[0], spec)
            if spec.get("model", {}).get("byte_fallback") and not tokenizer.keeps("  "):
                with suppress(MiniclError):  # the model works without it
                    converted = ConvertedTokenizer(json_path, spec)
                    tokenizer.spaced = converted if converted.keeps("  ") else None
            return tokenizer
        model = spec["model"]
        is_converted = model_kind(model) == "Unigram" or model.get("byte_fallback")
        if is_converted and not is_byte_level:
            return ConvertedTokenizer(json_path, spec)
        return ByteLevelTokenizer(json_path, spec)
    except MiniclError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        # The files are valid JSON, but have the wrong structure.
        raise MiniclError(
            f"The tokenizer files in {folder} are damaged ({error!r}). Restore them."
        ) from error


def refuse_byt5(folder: Path, source: str) -> None:
    """Explains why a folder has no tokenizer file, if the cause is that its model needs none."""
    for path in (folder / "config.json", folder / "tokenizer_config.json"):
        if path.is_file() and read_json(path).get("tokenizer_class") == "ByT5Tokenizer":
            raise MiniclError(
                f"{source} is a ByT5 model, which reads raw bytes and has no vocabulary file. "
                "That is not supported. Choose a T5, Flan-T5 or mT5 model."
            )
