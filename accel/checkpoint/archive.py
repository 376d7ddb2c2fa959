"""torch.save's zip archives: writing them with checksums, checking those, and reading any pickle protocol safely."""

import io
import pickle
import pickletools
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch

from accel.checkpoint.remote import StorageError
from accel.checkpoint.storage import AnyPath

PICKLE_PROTOCOL = 2
"""The only one that `torch.load(weights_only=True)` reads. Gaudi's lazy mode makes another the default."""

_BLOCK = 2**20
_DOS_FOLDER = 0x10


@contextmanager
def computing_checksums() -> Iterator[None]:
    """Within this block torch.save writes checksums, even if the program has switched them off."""
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(before)


def verify(archive: zipfile.ZipFile) -> None:
    """Reads every member, and raises if one does not match its checksum."""
    for member in _members(archive):
        if member.external_attr & _DOS_FOLDER and member.file_size:  # torch would leave such a tensor unfilled.
            raise zipfile.BadZipFile(f"{member.filename} is marked as a folder")
        with archive.open(member) as file:
            while file.read(_BLOCK):
                pass


def has_checksums(path: AnyPath) -> bool:
    """torch's old format has none, and a program can switch them off."""
    with path.open("rb") as file, suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        return any(member.CRC for member in archive.infolist())
    return False


def safely_loadable(source: Path | IO[bytes]) -> Any:
    """`source`, or if it has a later pickle protocol, a copy in memory that `weights_only=True` can read."""
    result = source
    with zipfile.ZipFile(source) as archive:
        members = _members(archive)
        with archive.open(next(filter(_is_pickle, members))) as file:
            protocol = file.read(2)[1]
        if protocol > PICKLE_PROTOCOL:
            result = io.BytesIO()
            with zipfile.ZipFile(result, "w") as copy:
                for member in members:
                    with archive.open(member) as old, copy.open(member.filename, "w", force_zip64=True) as new:
                        if _is_pickle(member):
                            new.write(_in_protocol_2(old.read()))
                        else:
                            shutil.copyfileobj(old, new, _BLOCK)
    if not isinstance(result, Path):
        result.seek(0)
    return result


def pickled_words(path: AnyPath) -> set[str] | None:
    """The strings in an archive's pickle, or None if that is damaged. It comes first, so the rest may be missing."""
    try:
        with path.open("rb") as file:
            start = _seek_pickle(file)
            words = {value for _, value, _ in pickletools.genops(file) if isinstance(value, str)}
            length = file.tell() - start
            file.seek(start)
            checksum = zlib.crc32(file.read(length))
            return words if file.read(8) == b"PK\x07\x08" + struct.pack("<I", checksum) else None
    except StorageError:
        raise
    except (OSError, ValueError, struct.error, MemoryError, OverflowError):
        return None


def first_number(head: bytes, key: str) -> int | None:
    """From the start of an archive: the number under `key`, if that is the first entry of the saved dict."""
    with suppress(ValueError, struct.error, MemoryError, OverflowError):
        _seek_pickle(file := io.BytesIO(head))
        values = (
            value for code, value, _ in pickletools.genops(file) if code.name in ("BINUNICODE", "LONG1", "BININT")
        )
        if next(values, None) == key and isinstance(number := next(values, None), int):
            return number
    return None


def _seek_pickle(file: IO[bytes]) -> int:
    file.seek(26)  # The first member's header ends with the lengths of its name and its padding.
    return file.seek(sum(struct.unpack("<HH", file.read(4))), io.SEEK_CUR)


def _is_pickle(member: zipfile.ZipInfo) -> bool:
    return member.filename.endswith("/data.pkl")


def _members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    members = archive.infolist()
    # With its checksums switched off, torch writes zeros for them. zipfile does not check one that is None.
    if not any(member.CRC for member in members):
        for member in members:
            member.CRC = None  # type: ignore[assignment]
    return members


def _in_protocol_2(data: bytes) -> bytes:
    """The same pickle in protocol 2's instructions. Nothing is run here, and torch's safe loader judges the result."""
    steps = list(pickletools.genops(data))
    ends = [*(position for _, _, position in steps[1:]), len(data)]
    # Strings stay strings until the end, because STACK_GLOBAL takes back the two before it.
    output: list[bytes | str] = []
    memo: list[bytes | str] = []
    for (opcode, value, start), end in zip(steps, ends, strict=True):
        match opcode.name:
            case "PROTO" | "FRAME":
                pass
            case "SHORT_BINUNICODE" | "BINUNICODE8":
                output.append(str(value))
            case "SHORT_BINBYTES" | "BINBYTES" | "BINBYTES8" | "BYTEARRAY8":
                output.append(_literal(value))
            case "MEMOIZE" if isinstance(output[-1], str):
                memo.append(output[-1])
            case "MEMOIZE":
                output.append(pickle.LONG_BINPUT + struct.pack("<I", len(memo)))
                memo.append(pickle.LONG_BINGET + struct.pack("<I", len(memo)))
            case "BINGET" | "LONG_BINGET" if memo:
                output.append(memo[int(value or 0)])
            case "STACK_GLOBAL":
                output[-2:] = [pickle.GLOBAL + "{!s}\n{!s}\n".format(*output[-2:]).encode()]
            case _:
                output.append(data[start:end])
    parts = (_literal(part) if isinstance(part, str) else part for part in output)
    return pickle.PROTO + bytes([PICKLE_PROTOCOL]) + b"".join(parts)


def _literal(value: Any) -> bytes:
    """The instructions that push `value`, with no use of the memo."""
    return pickletools.optimize(pickle.dumps(value, PICKLE_PROTOCOL))[2:-1]
