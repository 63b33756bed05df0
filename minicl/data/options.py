"""How tasks are read. Each option is also a flag."""

from dataclasses import dataclass

from ..messages import MiniclError
from ..metrics.scores import METRICS
from ..settings import RULES
from ..utils.options import NOT_BLANK, POSITIVE, Options, option


@dataclass(frozen=True)
class DataOptions(Options):
    input_field: str | None = option(None, str, "the field or column with the input", NOT_BLANK)
    output_field: str | None = option(None, str, "the field or column with the answer", NOT_BLANK)
    instruction: str | None = option(None, str, "goes before every input", NOT_BLANK)
    template: str | None = option(None, str, "the prompt, with fields as {name}", NOT_BLANK)
    no_instruction: bool = option(False, bool, "benchmark prompts without the definition")
    metric: str | None = option(
        None, str, "default: exact match for labels, else ROUGE-L", choices=tuple(METRICS)
    )
    max_train: int | None = option(None, int, "examples per task, a seeded sample", POSITIVE)
    max_test: int | None = option(None, int, "examples per task, a seeded sample", POSITIVE)
    one_reference: bool = option(
        False, bool, "score against one seeded answer, not the best of all"
    )
    seed: int = option(0, int, "fixes samples and held-out parts", hidden=True)
    answer_after: str | None = option(
        None, str, "score what follows the last such marker", NOT_BLANK
    )
    no_header: bool = option(False, bool, "a table has no header; its columns are 1, 2, ...")
    skip_incomplete: bool = option(False, bool, "leave out rows that lack an input or an answer")
    encoding: str | None = option(
        None, str, "of a file that is not Unicode, such as cp1251", NOT_BLANK
    )
    benchmark: str | None = option(None, str, "whose own prompts and scores to use", hidden=True)
    rules: int = option(RULES, int, "the version of the rules of reading and scoring", hidden=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.instruction and self.no_instruction:
            raise MiniclError(
                "--instruction and --no-instruction contradict each other. Give one of them."
            )
