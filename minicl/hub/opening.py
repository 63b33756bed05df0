"""Open a model or a tokenizer by its Hugging Face id, or by its folder."""

import os
from pathlib import Path

from ..core import tokenizers
from ..core.distributed import Distributed
from ..core.models.loading import ModelFiles, check_architecture, check_config
from .repository import resolve_model


def open_model(
    model: str | os.PathLike, dist: Distributed, revision: str | None = None
) -> ModelFiles:
    def fetch() -> Path:
        # An unsupported model is refused before its weights are downloaded.
        folder = resolve_model(model, weights=False, revision=revision, check=check_architecture)
        if not os.path.isdir(os.path.expanduser(model)) and not any(folder.glob("*.safetensors")):
            check_config(folder)
            tokenizers.load_tokenizer(folder)
        return resolve_model(model, revision=revision).absolute()

    folder = dist.on_main(fetch)
    if not Path(folder, "config.json").exists():  # this process is on another node
        folder = fetch()
    return ModelFiles(folder)


def load_tokenizer(id_or_folder: str | os.PathLike) -> tokenizers.Tokenizer:
    """Loads the tokenizer of a Hugging Face id or a folder. A folder needs only the vocabulary."""
    if not os.path.isdir(os.path.expanduser(id_or_folder)):
        id_or_folder = resolve_model(id_or_folder, weights=False)
    return tokenizers.load_tokenizer(id_or_folder)
