import gzip
import random
from pathlib import Path

import pytest

from accel.config.textfiles import read_text
from accel.errors import MisconfigurationException

TEXT = "café: “quoted”\nsecond line\n"


def read(raw):
    Path("file.txt").write_bytes(raw)
    return read_text(Path("file.txt"), max_megabytes=1)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_every_way_of_saving_gives_the_same_text(encoding, line_end):
    assert read(TEXT.replace("\n", line_end).encode(encoding)) == TEXT


def test_a_guessed_encoding_is_announced(capsys):
    read(TEXT.encode("cp1252"))
    assert "Windows-1252" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (gzip.compress(TEXT.encode()), "binary"),
        (random.Random(0).randbytes(5000), "binary"),
        (bytes(100), "binary"),
        (TEXT.encode() + TEXT.encode("cp1252"), "file.txt:3: this is not valid utf-8"),
        (b"a" * (2**20 + 1), "limit of 1 MB"),
    ],
    ids=["gzip", "noise", "zeros", "mixed", "large"],
)
def test_what_is_not_text_is_refused(raw, message):
    with pytest.raises(MisconfigurationException, match=message):
        read(raw)
