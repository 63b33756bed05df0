"""Progress through a task, with the loss scale that keeps gradients in the range of fp16."""

from dataclasses import dataclass

from ..messages import MiniclError

FIRST_LOSS_SCALE = 1024.0
STEPS_TO_DOUBLE_SCALE = 500
MAX_SKIPS_IN_A_ROW = 12  # by then the initial loss scale has been halved to below 1


@dataclass
class Position:
    """Data order and dropout masks are derived from the step."""

    first_checksum: float
    loss_scale: float
    step: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    best_score: float | None = None

    @classmethod
    def first(cls, checksum: float, is_fp16: bool) -> "Position":
        return cls(checksum, FIRST_LOSS_SCALE if is_fp16 else 1.0)

    @property
    def update_number(self) -> int:
        """That of the current step, from 1. Skipped steps do not count."""
        return self.step - self.skipped + 1

    def note_update(self, is_fp16: bool) -> None:
        self.skipped_in_a_row = 0
        if is_fp16 and self.update_number % STEPS_TO_DOUBLE_SCALE == 0:
            self.loss_scale *= 2

    def note_overflow(self, task_name: str) -> None:
        """The step is skipped. Scaled fp16 gradients are expected to overflow now and then."""
        self.skipped += 1
        self.skipped_in_a_row += 1
        self.loss_scale /= 2
        if self.skipped_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise MiniclError(
                f"Task {task_name!r}, step {self.step + 1}: {self.skipped_in_a_row} steps in a row "
                "were skipped, because the gradient overflows fp16. Use --precision bf16 or fp32."
            )

    @property
    def skips(self) -> str:
        count = f"{self.skipped} of {self.step}"
        return f"{count} steps were skipped, because the gradient overflowed fp16"

    def advice_if_unchanged(self) -> str:
        if self.skipped:
            return f"{self.skips}. Use a higher --precision"
        return "Check --lr and the data"
