"""Choose what a validation run scores in place of the test split."""

from pathlib import Path

from ..core.messages import MiniclError, warn
from .example import Example
from .files.documents import divisible
from .holding_out import HELD_OUT_SHARE, split_off
from .options import DataOptions

SHARE = 0.2
SLACK = 3  # bytes, by which a final line break or a byte order mark makes a copy differ


def without_test(files: dict[str, Path]) -> dict[str, Path]:
    """Leave out the test file, and a dev file that looks like its copy. Neither is opened."""
    sizes = {split: path.stat().st_size for split, path in files.items() if path.is_file()}
    is_copy = {"test", "dev"} <= sizes.keys() and abs(sizes["test"] - sizes["dev"]) <= SLACK
    return {x: path for x, path in files.items() if x != "test" and not (is_copy and x == "dev")}


def validation_splits(
    name: str, train: list[Example], options: DataOptions
) -> tuple[list[Example], list[Example]]:
    """Return the examples to train on, and those that are held out to be scored."""
    # An ordinary run tests on a part of train if the test file turns out to have no answers.
    train = divisible(train)
    never_tested = split_off(train, HELD_OUT_SHARE, options, "held out")[0]
    dev = split_off(never_tested, SHARE, options, "validation")[1]
    if not dev:
        raise MiniclError(
            f"--validate needs a dev file for task {name!r} that is not a copy of its test file, "
            "or training examples to hold out."
        )
    warn(
        f"Task {name!r} has no dev split that differs from test, so it is validated on "
        f"{len(dev)} examples held out of train."
    )
    held = set(map(id, dev))
    return [example for example in train if id(example) not in held], dev
