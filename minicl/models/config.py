"""A typed view of a config.json."""

from dataclasses import MISSING, dataclass, fields
from typing import Any, TypeVar

Self = TypeVar("Self", bound="Config")


@dataclass(kw_only=True)
class Config:
    """Fields have the file's own names."""

    vocab_size: int

    @classmethod
    def of(cls: type[Self], values: dict[str, Any]) -> Self:
        for entry in fields(cls):
            if entry.default is MISSING and entry.name not in values:
                raise KeyError(entry.name)
        return cls(
            **{entry.name: values[entry.name] for entry in fields(cls) if entry.name in values}
        )
