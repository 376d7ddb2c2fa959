"""Reading a text file however it was saved. This file imports no torch."""

import codecs
import re
from pathlib import Path

from accel.errors import MisconfigurationException, check_path
from accel.notices import notice

# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_SAMPLE = 4096


def read_text(path: Path, *, max_megabytes: int) -> str:
    """The file's text, with `\\n` for every line end and no byte-order mark."""
    check_path(path)
    limit = max_megabytes * 2**20
    if path.is_dir():
        raise MisconfigurationException(f"{path} is a folder. Name a file.")
    try:
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except FileNotFoundError:
        raise MisconfigurationException(f"{path} does not exist (the working folder is {Path.cwd()}).") from None
    except OSError as error:
        raise MisconfigurationException(f"{path} cannot be read: {error.strerror}.") from None
    if len(raw) > limit:
        raise MisconfigurationException(f"{path} is larger than the limit of {max_megabytes} MB.")
    text = _decode(raw, path).replace("\ufeff", "").removesuffix("\x1a")
    return re.sub(r"\r\r\n|\r\n|\r", "\n", text)


def _decode(raw: bytes, path: Path) -> str:
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), None) or _unmarked_utf16(raw[:_SAMPLE])
    sample = raw[:_SAMPLE].decode(encoding or "utf-8", errors="replace").removesuffix("\x1a")
    if len(_CONTROL_CHARACTERS.findall(sample)) > len(sample) / 20:
        raise MisconfigurationException(f"{path} is a binary file, not text. Unpack or export it as plain text first.")
    try:
        return raw.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding or "utf-8", errors="ignore").count("\n") + 1
    # Any well-formed UTF-8 beyond ASCII means a damaged or mixed file, which Windows-1252 would garble.
    if encoding is None and raw.decode("utf-8", errors="ignore").isascii():
        text = raw.decode("cp1252", errors="replace")
        if "\ufffd" not in text:
            notice(f"{path} is not UTF-8 (line {line}), so it is read as Windows-1252. If it is not, save it as UTF-8.")
            return text
    raise MisconfigurationException(f"{path}:{line}: this is not valid {encoding or 'utf-8'}. Save the file as UTF-8.")


def _unmarked_utf16(sample: bytes) -> str | None:
    """Latin letters in UTF-16 have a zero in every other byte."""
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 4 and min(even, odd) < len(sample) / 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
