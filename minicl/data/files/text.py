"""Read a file as text, in whatever encoding an editor or a spreadsheet chose."""

import codecs
import re
from pathlib import Path

from ...core.messages import MiniclError, warn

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
NOT_WESTERN = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]"  # unassigned in Windows-1252
    rb"|[\xc0-\xff]{5}|[\x80-\xff]{8}"  # words of another script
    rb"|\xc3[\x80-\xbf]|[\xe2-\xf0][\x80-\xbf]{3}|\xe2\x80"  # partly UTF-8
)


def fault(path: Path, line: int, cause: str) -> MiniclError:
    return MiniclError(f"{path}, line {line}: {cause}")


def read_text(path: Path, encoding: str | None = None, legacy: str | None = None) -> str:
    """Return a file's text, with `\\n` for every kind of line end.

    A file that is not Unicode is read as `legacy`, or else as Windows-1252, with a warning.
    """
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

    text = decode_as(content, path, encoding) if encoding else decode(content, path, legacy)
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Joined files keep their byte order marks, and some Windows tools end a file with Ctrl-Z.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise fault(path, line, "a zero byte. Save the file as UTF-8 text.")
    if text.startswith("version https://git-lfs"):
        raise MiniclError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if text.startswith("```") and text.rstrip().endswith("\n```"):
        # It was pasted from a chat. The first line stays, empty, so that line numbers hold.
        return text[text.index("\n") :].rstrip().removesuffix("```")
    return text


def encode_like(text: str, source: Path) -> bytes:
    """Encode a sheet with the byte order mark of its source, by which Excel knows the encoding."""
    with open(source, "rb") as file:
        content = file.read()
    marked = [name for mark, name in BYTE_ORDER_MARKS.items() if content.startswith(mark)]
    # A sheet in a legacy encoding becomes UTF-8, which Excel recognises only by the mark.
    unmarked = "utf-8" if content.decode(errors="ignore").encode() == content else "utf-8-sig"
    encoding = marked[0].replace("utf-8", "utf-8-sig") if marked else unmarked
    return text.encode(encoding, errors="backslashreplace")


def decode_as(content: bytes, path: Path, encoding: str) -> str:
    try:
        return content.decode(encoding)
    except LookupError:
        raise MiniclError(
            f"--encoding {encoding} is not known. Try cp1252, cp1251, gbk or shift_jis."
        ) from None
    except UnicodeError as error:
        raise MiniclError(
            f"{path} is not in {encoding}: {error}. Give another --encoding."
        ) from error


def decode(content: bytes, path: Path, legacy: str | None) -> str:
    marked = [name for mark, name in BYTE_ORDER_MARKS.items() if content.startswith(mark)]
    encoding = marked[0] if marked else None
    if not encoding and content[:4].count(0) == 2:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    try:
        return content.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        start = error.start
    line = content[:start].decode(encoding or "utf-8", "replace").count("\n") + 1
    if encoding or (not legacy and NOT_WESTERN.search(content)):
        advice = "Save the file as UTF-8, or name it with --encoding."
        raise fault(path, line, f"the encoding is unknown, mixed or damaged. {advice}")
    # One-byte encodings cannot be told apart, so show the result.
    text = decode_as(content, path, legacy or "cp1252")
    excerpt = content[max(0, start - 15) : start + 15].decode(legacy or "cp1252", "replace")
    warn(
        f"{path} was read as {legacy or 'Windows-1252'}: line {line} has {excerpt!r}. "
        "If that is wrong, give --encoding."
    )
    return text
