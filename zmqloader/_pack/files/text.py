"""This module detects a text file's encoding, or refuses the file.

A detector such as charset-normalizer always guesses, and a table with a few accented labels gives
it too little to go on. A wrong guess would change those labels silently.
"""

import codecs
import re
from pathlib import Path

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.access import file_size, open_file, open_text

WESTERN_ENCODING = "cp1252"
LONGEST_LINE = 256 << 20  # bytes
_BLOCK_BYTES = 1 << 20
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Western text in Windows-1252 has no whole words beyond ASCII, and no odd signs inside a word.
_NOT_WESTERN = re.compile(
    rb"[\x80-\x9f\xa1-\xff]{3}|[\x81\x8d\x8f\x90\x9d]|[\xc2-\xdf][\x80-\x91\xa1-\xba]"
    rb"|[a-z][\x82\x83\x86-\x8c\x8e\x98\x9f]"
    rb"|[A-Za-z][\x80\x84\x85\x94\xa1-\xac\xaf-\xb3\xb6\xb8-\xbf][a-z]"
)


def detect_encoding(path: Path, stated: str | None = None) -> str:
    """Return an encoding in which the whole file can be read, or raise `StoreError`.

    A byte order mark overrides `stated`. With neither, it tries UTF-16 if the file has many zero
    bytes. Otherwise it tries UTF-8, and then Windows-1252 if the text looks Western European.
    """
    with open_file(path) as file:
        start = file.read(4096)
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if start.startswith(mark)), stated)
    if encoding is None and b"\0" in start:
        even, odd = start[::2].count(0), start[1::2].count(0)
        if max(even, odd) > len(start) / 8:
            encoding = "utf-16-le" if odd > even else "utf-16-be"
    if (line := _first_undecodable_line(path, encoding or "utf-8")) is None:
        return encoding or "utf-8"
    if encoding is None and _is_western(path):
        return WESTERN_ENCODING
    raise StoreError(
        f"{path} is not {encoding or 'UTF-8'} text, from line {line} on. Save it as UTF-8, or name "
        "its encoding with --encoding, such as cp1250, cp1251, gbk, shift_jis or mac_roman."
    )


def refuse_long_lines(path: Path) -> None:
    """Refuse a file with a line over the limit, without holding that line in memory."""
    if file_size(path) > LONGEST_LINE:
        with open_file(path) as file:
            length = 0
            while block := file.read(_BLOCK_BYTES):
                end = max(block.rfind(b"\n"), block.rfind(b"\r"))
                length = len(block) - end if end >= 0 else length + len(block)
                if length > LONGEST_LINE:
                    raise StoreError(f"{path} has a line over the limit of {LONGEST_LINE:,} bytes")


def _first_undecodable_line(path: Path, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with open_file(path) as file:
        try:
            while block := file.read(_BLOCK_BYTES):
                line += decoder.decode(block).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeError as error:
            return line + block[: getattr(error, "start", 0)].count(b"\n")
    return None


def _is_western(path: Path) -> bool:
    with open_file(path) as file:
        return not any(not line.isascii() and _NOT_WESTERN.search(line) for line in file)


def read_lines(path: Path) -> list[str]:
    """Return the file's lines that are not blank, stripped of spaces."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_text(path: Path) -> str:
    refuse_long_lines(path)
    with open_text(path, detect_encoding(path)) as file:
        return file.read()
