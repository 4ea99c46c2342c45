"""Runs the tests that need a GPU, and says how many passed. They need only pytest."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from pages import ROOT
from section import listed, print_heading, print_targets, print_text

TESTS = "tests/loader/test_gpu.py"
SOME_FAILED = 1  # pytest's exit code


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stand-in", action="store_true", help="rehearse on a stand-in for CUDA")
    options = parser.parse_args()
    # The plugins that happen to be installed have no say.
    variables = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    variables["ZMQLOADER_TESTS_FAKE_CUDA"] = "1" * options.stand_in
    variables["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(ROOT / "tests/helpers"), os.environ.get("PYTHONPATH")])
    )
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "placements", TESTS]
        command += ["-W", "ignore:Unknown config option", f"--junitxml={results}"]
        command += ["-p", "no:cacheprovider"]
        done = subprocess.run(command, stdout=sys.stderr, cwd=ROOT, env=variables)
        if done.returncode not in (0, SOME_FAILED) or not results.exists():
            sys.exit("The GPU tests could not run. Please report the output above.")
        cases = list(ElementTree.parse(results).iter("testcase"))
    skipped = [skip.get("message") for case in cases for skip in case.iter("skipped")]
    if len(skipped) == len(cases):
        sys.exit("Every GPU test was skipped, as torch sees no GPU.")
    has_passed = {
        f"`{case.get('name')}`": case.find("failure") is None and case.find("error") is None
        for case in cases
        if case.find("skipped") is None
    }
    text = f"Of the {len(cases)} tests in `{TESTS}`, {sum(has_passed.values())} passed"
    text += " on a stand-in for CUDA." if options.stand_in else "."
    if skipped:
        text += f" The number skipped was {len(skipped)} ({listed(sorted(set(skipped)))})."
    print_heading("The GPU tests")
    print_text(text)
    return print_targets({"No test may fail.": has_passed})


if __name__ == "__main__":
    sys.exit(main())
