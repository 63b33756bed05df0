"""Read a file as text."""

import codecs
from pathlib import Path

from ...core.messages import MiniclError

MOST_BYTES = 1 << 30
FOREIGN_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet")
ADVICE = "Save it as UTF-8 text, or give its --encoding, such as cp1252, cp1251, gbk or utf-16."


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return a file's text, with `\\n` for every kind of line end."""
    if path.suffix.lower() in FOREIGN_SUFFIXES:
        # Lists and messages do not survive in the CSV that dataframe libraries write.
        kind = "JSONL" if path.suffix.lower() == ".parquet" else "CSV UTF-8"
        raise MiniclError(f"{path} is not a text file. Save its table as {kind}.")
    try:
        if path.stat().st_size > MOST_BYTES:
            raise MiniclError(
                f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB. Use a sample of it."
            )
        if not path.is_file():  # a pipe or a device has no size, and perhaps no end
            raise MiniclError(f"{path} is not an ordinary file. Save the data to one.")
        with path.open("rb") as file:  # the mark holds even if the task's other files differ
            is_marked = file.read(3) == codecs.BOM_UTF8
        text = path.read_text("utf-8-sig" if is_marked or not encoding else encoding)
    except OSError as error:
        raise MiniclError(f"Cannot read {path}: {error.strerror}.") from error
    except (UnicodeError, LookupError) as error:
        raise MiniclError(f"Cannot read {path}: {error}. {ADVICE}") from error
    if "\0" in text:  # UTF-16 can pass for other encodings, with a zero after each letter
        raise MiniclError(f"Cannot read {path}: it has zero bytes. {ADVICE}")
    if text.startswith("version https://git-lfs"):
        raise MiniclError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    # Joined files keep their byte order marks, and some Windows tools end a file with Ctrl-Z.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
