"""Find a model's files in a local folder, or download them from Hugging Face."""

from .repository import blob_hash, resolve_model, revision_of, weight_files

__all__ = ["blob_hash", "resolve_model", "revision_of", "weight_files"]
