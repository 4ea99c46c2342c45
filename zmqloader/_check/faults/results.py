"""Words the findings and the notes. Ranks' results are merged if their first lines are equal."""

import textwrap
from collections.abc import Collection

from zmqloader._check.events import Kind

Result = tuple[Kind, str]

_MOST_NAMED = 4


def finding(what: str, fields: Collection[str], cause: str, seen: str = "") -> Result:
    details = [seen, f"Likely cause: {cause}"]
    return "finding", _text(what, fields, details)


def note(what: str, fields: Collection[str] = (), detail: str = "") -> Result:
    return "note", _text(what, fields, [detail])


def _text(what: str, fields: Collection[str], details: list[str]) -> str:
    # What is wrong in a sample is also wrong in its batch, which need not be said.
    names = sorted(name for name in fields if name.startswith("sample")) or sorted(fields)
    headline = what + (f", in {', '.join(names[:_MOST_NAMED])}" if names else "")
    if len(names) > _MOST_NAMED:
        headline += f" and {len(names) - _MOST_NAMED} more"
    lines = [line for detail in details for line in detail.splitlines()]
    wrapped = [part for line in lines for part in textwrap.wrap(line, 94, break_long_words=False)]
    return "\n  ".join([headline, *wrapped])
