"""Turns a checked program's events into the report and the exit status."""

import textwrap
from collections import Counter

from zmqloader._check.events import Event

PASSED, FOUND, INCOMPLETE = 0, 1, 3

_LABELS = {"read": "", "finding": "FINDING: ", "unchecked": "NOT CHECKED: ", "note": "Note: "}


def write_report(events: list[Event], code: int | None) -> tuple[str, int]:
    """Return the text and the exit status. `code` is the program's, or None if it was stopped."""
    loaders = _results_by_loader(events)
    lines = []
    for name, results in loaders.items():
        lines += ["", name]
        for kind, label in _LABELS.items():
            texts = [text for (other, _), text in results.items() if other == kind]
            lines += [textwrap.indent(label + text, "  ") for text in texts]
    counts = Counter(kind for results in loaders.values() for kind, _ in results)
    checked = sum(any(kind == "read" for kind, _ in results) for results in loaders.values())
    lines += ["", _how_it_ended(events, code)]
    summary = f"Checked {_count(checked, 'loader')}: {_count(counts['finding'], 'finding')}."
    if not loaders:
        summary = "No loader was found, so nothing was checked."
    elif counts["unchecked"] or code or not checked:
        summary += " The check is incomplete."
    status = INCOMPLETE if counts["unchecked"] or code or not checked else PASSED
    return "\n".join([*lines, summary]), FOUND if counts["finding"] else status


def _results_by_loader(events: list[Event]) -> dict[str, dict[tuple[str, str], str]]:
    """Return each loader's texts by their kind and first line, which merges those of the ranks."""
    loaders: dict[str, dict[tuple[str, str], str]] = {}
    for event in events:
        if event.kind in _LABELS:
            headline = "" if event.kind == "read" else event.text.partition("\n")[0]
            loaders.setdefault(event.loader, {}).setdefault((event.kind, headline), event.text)
    begun, ended, replaced = (
        Counter(event.loader for event in events if event.kind == kind)
        for kind in ("begun", "ended", "replaced")
    )
    for name in begun - ended:
        loaders.setdefault(name, {})["unchecked", ""] = "its process ended during the check."
    for name in (event.loader for event in events if event.kind == "made"):
        if name not in loaders and name not in replaced:
            loaders[name] = {("unchecked", ""): "the process that made it never read it."}
    return loaders


def _how_it_ended(events: list[Event], code: int | None) -> str:
    if code is None:
        reason = next(event.text for event in events if event.kind == "stopping")
        return f"The program was stopped {reason}.\nLoaders that it makes later are not checked."
    if code:
        how = f"exited with status {code}" if code > 0 else f"was killed by signal {-code}"
        return f"The program failed: it {how} before the check was over."
    return "The program ended by itself."


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'s' * (number != 1)}"
