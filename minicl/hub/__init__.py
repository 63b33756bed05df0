"""A model's files, from a folder or from Hugging Face."""

from .repository import blob_hash, resolve_model, revision_of, weight_files

__all__ = ["blob_hash", "resolve_model", "revision_of", "weight_files"]
