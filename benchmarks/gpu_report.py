"""Tests and measures the GPU feed within a budget of time, and writes docs/performance-gpu.md.

It uses this checkout and the Python that runs it, and installs nothing. Its exit codes are those of
report.py.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

from budget import DEADLINE, REPEATS_DEADLINE
from gpu_needs import missing_hardware, missing_software
from pages import GPU, ROOT
from section import MISSED, listed, progress

if TYPE_CHECKING:
    from report import Section

# A benchmark repeats runs only within this share of the time left. What it does not use goes to the
# later ones. The tests and the check of bytes always run in full.
SHARES = {"gpu_training.py": 0.6, "gpu.py": 0.48, "scaling.py": 1.0}
OPTIONAL = "gpu.py", "scaling.py"  # The page is written without these, if they do not end in time.
SPARE_SECONDS = 15  # for a last run that takes longer than the one before
CLOSING_SECONDS = 5  # to stop a benchmark and write the page


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", default="", help="a folder of JPEG files, or else made-up ones")
    parser.add_argument("--minutes", type=float, default=8, help="more time allows more runs")
    parser.add_argument("--output", help="write the page here")
    parser.add_argument(
        "--quick",
        action="store_true",
        help="rehearse on the CPU at tiny sizes, and write in build/",
    )
    return parser.parse_args()


def use_this_checkout() -> None:
    sys.path.insert(1, str(ROOT))
    paths = [str(ROOT), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def gather_photos(source: str, folder: Path, quick: bool) -> None:
    from photos import MADE_UP_PHOTOS, MOST_PHOTOS, copy_some, make_up_photos
    from report import QUICK_PHOTOS

    if not source:
        progress("No photographs were named with PHOTOS=folder, so made-up ones are used.")
        make_up_photos(folder, QUICK_PHOTOS if quick else MADE_UP_PHOTOS)
    elif not copy_some(Path(source), folder, QUICK_PHOTOS if quick else MOST_PHOTOS):
        sys.exit(f"{source!r} is not a folder that holds JPEG files.")


def run_until(end: float, lines: dict[str, list[str]]) -> tuple[list["Section"], list[str]]:
    """Return the benchmarks' sections, and the names of those that did not end by `end`."""
    import report

    sections, left_out = [], []
    for script, line in lines.items():
        now, last = time.time(), end - SPARE_SECONDS
        os.environ[DEADLINE] = str(last)
        os.environ[REPEATS_DEADLINE] = str(now + (last - now) * SHARES.get(script, 1))
        try:
            sections.append(report.run(line, seconds=max(0, end - now)))
        except subprocess.TimeoutExpired:
            if script not in OPTIONAL:
                sys.exit(
                    f"The time ran out in {script}, so nothing was written. To allow more, run "
                    "`make gpu-report GPU_OPTIONS=--minutes=20`."
                )
            progress(f"The time ran out in {script}, so the page goes without it.")
            left_out.append(script)
    return sections, left_out


def main() -> int:
    started, given = time.time(), parse()
    if sys.platform != "linux":
        sys.exit("The GPU report needs Linux.")
    use_this_checkout()
    if problems := missing_software() or (not given.quick and missing_hardware()):
        sys.exit("\n- ".join(["The GPU report cannot run yet:", *problems]))

    import report

    if given.quick:  # On a busy machine, torch's threads spend most of their time on each other.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TMPDIR"] = scratch  # so that a benchmark that is stopped leaves no files
        (photos := Path(scratch, "photos")).mkdir()
        gather_photos(given.photos, photos, given.quick)
        words = ["gpu", f"--photos={photos}", *["--quick"] * given.quick]
        options = report.parse(words + [f"--output={given.output}"] * bool(given.output))
        options.output.parent.mkdir(parents=True, exist_ok=True)
        lines = {c.script: report.command_line(c, options, photos=photos) for c in GPU.commands}
        sections, left_out = run_until(started + 60 * given.minutes - CLOSING_SECONDS, lines)
        page = GPU
        if left_out:
            names = listed([f"`benchmarks/{script}`" for script in left_out], "or")
            page = GPU._replace(intro=f"{GPU.intro}\n\nThere was no time for {names}.")
        draft = Path(scratch, options.output.name)
        draft.write_text(report.compose(page, sections, given.quick, ""), encoding="utf-8")
        report.publish([draft], options.output.parent)
    missed = any(section.missed for section in sections)
    verdict = "A target was missed" if missed else "Every target was met"
    progress(f"Wrote {options.output} in {(time.time() - started) / 60:.1f} minutes. {verdict}.")
    return MISSED if missed else 0


if __name__ == "__main__":
    sys.exit(main())
