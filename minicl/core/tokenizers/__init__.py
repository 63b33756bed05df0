"""Convert text to token ids and back, using a model's own tokenizer files."""

from .base import Tokenizer
from .loading import load_tokenizer

__all__ = ["Tokenizer", "load_tokenizer"]
