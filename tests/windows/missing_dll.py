"""Writes a bcryptprimitives.dll into a folder that lacks one, as the system folder of Wine 8 does.

Libraries that are written in Rust import ProcessPrng from it. This DLL has no code. It only
forwards that name to an older function that does the same.
"""

import struct
import sys
from pathlib import Path

NAME = "bcryptprimitives.dll"
PAGE = 4096  # The headers take one page, and the table of exports takes the next.


def exports():
    texts = b"".join(
        text.encode().ljust(32, b"\0")
        for text in (NAME, "ProcessPrng", "advapi32.SystemFunction036")
    )
    name, function, target = PAGE + 64, PAGE + 96, PAGE + 128
    directory = struct.pack("<12x7I", name, 1, 1, 1, PAGE + 40, PAGE + 44, PAGE + 48)
    return (directory + struct.pack("<IIH", target, function, 0)).ljust(64, b"\0") + texts


def headers():
    return b"".join(
        [
            struct.pack("<2s58xI4s", b"MZ", 64, b"PE"),
            struct.pack("<HH12xHH", 0x8664, 1, 240, 0x2022),  # a DLL for x86-64, with one section
            struct.pack("<H22xQII8xH6xII4xHH", 0x20B, 6 << 32, PAGE, PAGE, 6, 2 * PAGE, PAGE, 3, 0),
            struct.pack("<36x3I120x", 16, PAGE, PAGE),  # where the exports are
            struct.pack("<8s4I12xI", b".edata", PAGE, PAGE, PAGE, PAGE, 0x40000040),
        ]
    )


if __name__ == "__main__" and not (path := Path(sys.argv[1], NAME)).exists():
    path.write_bytes(headers().ljust(PAGE, b"\0") + exports().ljust(PAGE, b"\0"))
