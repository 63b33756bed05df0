"""Choosing the tokenizer that a model's files describe."""

import gc
import os
from pathlib import Path

from ..hub import resolve_model
from ..messages import MiniclError
from ..utils.files import read_json
from .base import Tokenizer
from .byte_level import ByteLevelTokenizer, model_kind
from .converted import ConvertedTokenizer
from .sentence_piece import SentencePieceTokenizer


def load_tokenizer(id_or_folder: str | os.PathLike) -> Tokenizer:
    """The tokenizer of a Hugging Face id, or of a folder, which needs only the vocabulary's file."""
    folder = Path(os.path.expanduser(id_or_folder))
    if not os.fspath(id_or_folder) or not os.path.isdir(folder):
        folder = resolve_model(id_or_folder, weights=False)
    description = folder / "tokenizer.json"
    models = [
        folder / name for name in ("spiece.model", "tokenizer.model") if (folder / name).is_file()
    ]
    if not models and not description.is_file():
        raise MiniclError(
            f"{folder} has no spiece.model, tokenizer.model or tokenizer.json. Copy the model's own in."
        )
    collecting = gc.isenabled()
    gc.disable()  # a vocabulary is up to 280,000 small lists: searching them for cycles takes longer than parsing
    try:
        spec = read_json(description) if description.is_file() else {}
        # Llama 3 may come with a tokenizer.model too, which is not SentencePiece's.
        if models and "ByteLevel" not in repr(spec.get("pre_tokenizer")):
            return SentencePieceTokenizer(models[0], spec)
        model = spec["model"]
        is_converted = model_kind(model) == "Unigram" or model.get("byte_fallback")
        if is_converted and "ByteLevel" not in repr(spec.get("pre_tokenizer")):
            return ConvertedTokenizer(description, spec)
        return ByteLevelTokenizer(description, spec)
    except MiniclError:
        raise
    except (
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:  # valid JSON of the wrong shape
        raise MiniclError(
            f"The tokenizer files in {folder} are damaged ({error!r}). Restore them."
        ) from error
    finally:
        if collecting:
            gc.enable()
