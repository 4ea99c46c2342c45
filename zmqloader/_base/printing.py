"""Makes text safe to print. A file's name may hold codes that a terminal would obey."""

import re

_CONTROLS = re.compile("[\0-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(line: str) -> str:
    """Return the line with each control character written as Python would write it."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], line)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
