"""How tasks are read. Each option is also a flag."""

from dataclasses import dataclass

from ..messages import MiniclError
from .task import METRICS


@dataclass(frozen=True)
class DataOptions:
    input_field: str | None = None
    output_field: str | None = None
    instruction: str | None = None
    template: str | None = None
    no_instruction: bool = False
    metric: str | None = None
    max_train: int | None = None
    max_test: int | None = None
    one_reference: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        def require(name: str, holds: bool, expected: str) -> None:
            if not holds:
                raise MiniclError(f"--{name.replace('_', '-')} must be {expected}, not {getattr(self, name)!r}.")

        for name in ("input_field", "output_field", "instruction", "template"):
            text = getattr(self, name)
            require(name, text is None or (isinstance(text, str) and bool(text.strip())), "some text")
            # Bytes that are not valid in the terminal's encoding reach Python as surrogates, which no tokenizer takes.
            require(name, not any("\ud800" <= letter <= "\udfff" for letter in text or ""), "valid Unicode")
        for name in ("max_train", "max_test"):
            count = getattr(self, name)
            require(name, count is None or (type(count) is int and count > 0), "a whole number above 0")
        for name in ("no_instruction", "one_reference"):
            require(name, isinstance(getattr(self, name), bool), "True or False")
        require("metric", self.metric is None or self.metric in METRICS, " or ".join(METRICS))
        require("seed", type(self.seed) is int, "a whole number")
        if self.instruction and self.no_instruction:
            raise MiniclError("--instruction and --no-instruction contradict each other. Give one of them.")
