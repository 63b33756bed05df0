"""A model's files, from a folder or from Hugging Face."""

from .repository import resolve_model, revision_of, weight_files

__all__ = ["resolve_model", "revision_of", "weight_files"]
