"""Find a model's files in a local folder, or download them from Hugging Face."""

from .repository import T5_TYPES, blob_hash, refuse_byt5, resolve_model, revision_of, weight_files

__all__ = ["T5_TYPES", "blob_hash", "refuse_byt5", "resolve_model", "revision_of", "weight_files"]
