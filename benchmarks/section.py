"""Prints a benchmark's section of Markdown. report.py joins the sections into a page.

A benchmark measures first and prints afterwards: the heading, the method, the tables and the
targets. Anything else goes to stderr. It exits with what print_targets returns.
"""

import os
import re
import shlex
import statistics
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

MISSED = 3  # the exit code for a missed target. Python crashes with 1, and argparse fails with 2.


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def median_and_range(values: Sequence[float]) -> str:
    return f"{figure(statistics.median(values))} ({figure(min(values))}-{figure(max(values))})"


def listed(items: Iterable[object], conjunction: str = "and") -> str:
    """As in "a, b and c". Items that hold commas are set apart by semicolons."""
    *others, last = words = list(map(str, items))
    if not others:
        return last
    if any(", " in word for word in words):
        return f"{'; '.join(others)}; {conjunction} {last}"
    return f"{', '.join(others)} {conjunction} {last}"


def wrapped(paragraph: str, indent: str = "") -> str:
    # A line that started with "1." or "-" would open a list, so those stay with the word before.
    text = re.sub(r" (?=(\d+[.)]|[-+*])( |$))", "\0", " ".join(paragraph.split()))
    options = {"break_long_words": False, "break_on_hyphens": False, "subsequent_indent": indent}
    return textwrap.fill(text, 100, **options).replace("\0", " ")


def print_heading(title: str, python: str = "python") -> None:
    """Print the heading, and the command that is running, without this machine's paths."""
    words = [python, f"benchmarks/{Path(sys.argv[0]).name}"]
    for argument in sys.argv[1:]:
        option, value = re.fullmatch(r"(--[\w-]+=)?(.*)", argument, re.DOTALL).groups("")
        if os.path.isdir(value):
            value = "FOLDER"
        elif os.sep in value:
            value = "FILE"
        words.append(option + value)
    print(f"## {title}\n\n```sh\n{shlex.join(words)}\n```", flush=True)


def print_text(text: str) -> None:
    """Blank lines separate paragraphs. Other line breaks and indentation do not count."""
    for paragraph in re.split(r"\n\s*\n", text.strip()):
        print(f"\n{wrapped(paragraph)}", flush=True)


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """`title` is the text above the table."""
    print_text(title)
    print()
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)


def print_targets(targets: Mapping[str, bool | Mapping[str, bool]]) -> int:
    """Say which targets were met, and return the exit code.

    Each key is a sentence that states a target. Its value says whether the target was met, either
    as a whole or for each named case.
    """
    if not targets:
        print_text("This benchmark has no target.")
        return 0
    lines, missed = [], False
    for sentence, result in targets.items():
        cases = result if isinstance(result, Mapping) else {"": result}
        failed = [case for case, met in cases.items() if not met]
        if not failed:
            verdict = "met" + " in every case" * (len(cases) > 1)
        elif failed == [""]:
            verdict = "**missed**"
        else:
            verdict = f"**missed** for {listed(failed)}"
            verdict += ". It was met in every other case" * (len(failed) < len(cases))
        missed |= bool(failed)
        lines.append(wrapped(f"- {sentence} This target was {verdict}.", indent="  "))
    print_text(f"This benchmark has {'these targets' if len(lines) > 1 else 'one target'}:")
    print("", *lines, sep="\n", flush=True)
    return MISSED if missed else 0


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
