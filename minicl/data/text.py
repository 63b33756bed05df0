"""From a file, in whatever encoding an editor or a spreadsheet chose, to text."""

import codecs
import re
from pathlib import Path

from ..messages import MiniclError, warn

MOST_BYTES = 1 << 30
FOREIGN_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet")
FOREIGN_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1\x15")
BYTE_ORDER_MARKS = {  # UTF-32 comes first, because its mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def fault(path: Path, line: int, cause: str) -> MiniclError:
    return MiniclError(f"{path}, line {line}: {cause}")


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text, with `\\n` for every kind of line end."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise MiniclError(
                f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB. Use a sample of it."
            )
        if not path.is_file():  # a pipe or a device has no size, and perhaps no end
            raise MiniclError(f"{path} is not an ordinary file. Save the data to one.")
        content = path.read_bytes()
    except OSError as error:
        raise MiniclError(f"Cannot read {path}: {error.strerror}.") from error
    if path.suffix.lower() in FOREIGN_SUFFIXES or content.startswith(FOREIGN_SIGNATURES):
        raise MiniclError(
            f"{path} is a workbook, an archive or a database. Save its table as CSV UTF-8."
        )
    text = (
        decode(content, path, encoding)
        .replace("\r\r\n", "\n")
        .replace("\r\n", "\n")
        .replace("\r", "\n")
    )
    # Files that were joined keep their byte order marks, and some Windows tools end a file with Ctrl-Z.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
    if "\0" in text:
        raise fault(
            path,
            text.count("\n", 0, text.index("\0")) + 1,
            "a zero byte. Save the file as UTF-8 text.",
        )
    if text.startswith("version https://git-lfs"):
        raise MiniclError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if text.startswith("```") and text.rstrip().endswith(
        "\n```"
    ):  # pasted from a chat; line numbers stay
        return text[text.index("\n") :].rstrip().removesuffix("```")
    return text


def decode(content: bytes, path: Path, given: str | None) -> str:
    if given:
        try:
            return content.decode(given)
        except LookupError:
            raise MiniclError(
                f"--encoding {given} is not known. Try cp1252, cp1251, gbk or shift_jis."
            ) from None
        except UnicodeError as error:
            raise MiniclError(
                f"{path} is not in {given}: {error}. Give another --encoding."
            ) from error
    encoding = next(
        (name for mark, name in BYTE_ORDER_MARKS.items() if content.startswith(mark)), None
    )
    if not encoding and content[:4].count(0) == 2:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    try:
        return content.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding or "utf-8", "replace").count("\n") + 1
        if encoding or not looks_western(content):
            cause = "the encoding is unknown, mixed or damaged. Save the file as UTF-8, or name it with --encoding."
            raise fault(path, line, cause) from error
        # Other one-byte encodings cannot be told from this one, so show the guess.
        excerpt = content[max(0, error.start - 15) : error.start + 15].decode("cp1252")
        warn(
            f"{path} was read as Windows-1252: line {line} has {excerpt!r}. If that is wrong, give --encoding."
        )
        return content.decode("cp1252")


def looks_western(content: bytes) -> bool:
    """Not so if bytes are unassigned in Windows-1252, spell whole words of another script, or are partly UTF-8."""
    signs = rb"[\x81\x8d\x8f\x90\x9d]|[\xc0-\xff]{5}|[\x80-\xff]{8}|\xc3[\x80-\xbf]|[\xe2-\xf0][\x80-\xbf]{3}|\xe2\x80"
    return not re.search(signs, content)
