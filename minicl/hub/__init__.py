"""Find a model's files in a local folder, or download them from Hugging Face."""

from .hashes import blob_hash, fingerprints_of
from .opening import load_tokenizer, open_model, resolve_model, revision_of

__all__ = [
    "blob_hash",
    "fingerprints_of",
    "load_tokenizer",
    "open_model",
    "resolve_model",
    "revision_of",
]
