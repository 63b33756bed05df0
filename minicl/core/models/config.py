"""A typed view of a config.json."""

from dataclasses import MISSING, dataclass, fields
from typing import Any, TypeVar

Self = TypeVar("Self", bound="Config")


@dataclass(kw_only=True)
class Config:
    """The base of model configurations. Fields are named after the keys of config.json."""

    vocab_size: int

    @classmethod
    def of(cls: type[Self], values: dict[str, Any]) -> Self:
        """Builds a configuration from `values`, ignoring keys that are not fields."""
        known = {}
        for field in fields(cls):
            if field.name in values:
                known[field.name] = values[field.name]
            elif field.default is MISSING:
                raise KeyError(field.name)
        return cls(**known)
