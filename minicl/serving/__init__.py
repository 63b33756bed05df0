"""An OpenAI-compatible server for a run. The rest of the package works without this folder."""

from .app import App
from .server import serve

__all__ = ["App", "serve"]
