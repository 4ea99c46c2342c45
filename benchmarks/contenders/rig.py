"""Installs the contenders, finds each one's best setting, and has them take turns."""

import argparse
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from contenders.harness import WARM_UP_BATCHES, WARM_UP_SECONDS
from section import listed, median_and_range, progress

HERE = Path(__file__).parent
LONGEST_WAIT_SECONDS = 300
TRIALS = 2
OPENCV = "opencv-python-headless==5.1.0.95"
# Each inner list is one call of pip. FFCV's build imports what the first one installs.
ENVIRONMENTS = {
    "litdata": [["torch==2.14.1", "torchvision==0.29.1", "litdata==0.2.78"]],
    "dali": [["nvidia-dali-cuda120==2.4.0", "numpy"]],
    "spdl": [["spdl==0.8.0", OPENCV]],
    "grain": [["grain==0.2.18", OPENCV]],
    "ffcv": [["torch==2.13.0", "numba", "pillow", "setuptools", "wheel"], ["ffcv==1.0.2"]],
    "ray": [["ray[data]==2.61.0", "pillow"]],
}
# Loopback only, as Ray probes public addresses and listens on all. The other namespaces make sure
# that neither a process nor shared memory outlives a contender.
ISOLATED = [
    *("unshare", "--net", "--pid", "--kill-child", "--mount-proc"),
    *["--map-root-user"] * (os.geteuid() != 0),
    *("sh", "-c", 'ip link set lo up && mount -t tmpfs tmpfs /dev/shm && "$@"; exit', "sh"),
]


class Contender(NamedTuple):
    script: str
    environment: str | None  # None is this one
    source: str
    settings: tuple[str, ...] = ("",)  # the fastest one is kept
    rival: str | None = None
    target: float | None = None  # the rival's rate, as a multiple of this one's
    pauses: bool = True  # or else it gets fewer and longer runs, each in a new process


@dataclass
class Result:
    trials: dict[str, float] = field(default_factory=dict)  # each setting's rate
    setting: str = ""
    memory: float = 0  # MB, beyond what the imports took
    rates: list[float] = field(default_factory=list)


# It gets all labels so far and the last batch, and raises ValueError if they are wrong.
Check = Callable[[np.ndarray, np.ndarray], None]


def python_of(environment: str | None) -> Path:
    if environment is None:
        return Path(sys.executable)
    folder = (HERE.parent.parent / f".venv-{environment}").resolve()
    python, done, wanted = folder / "bin/python", folder / ".installed", ENVIRONMENTS[environment]
    if not done.exists() or done.read_text() != repr(wanted):
        progress(f"Installing {folder.name}")
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for requirements in wanted:
            install = [python, "-m", "pip", "install", "-q", *requirements]
            subprocess.run(install, check=True, stdout=sys.stderr)
        done.write_text(repr(wanted))
    return python


class Process:
    """One contender with one setting. harness.py is the other side."""

    def __init__(self, contender: Contender, scratch: Path, check: Check | None, **task: Any):
        self._delivered, self._check, self._labels = scratch / "delivered.npz", check, []
        task = {"write": None, "source": scratch / contender.source, **task}
        script = HERE / f"run_{contender.script}.py"
        argument = json.dumps({**task, "delivered": self._delivered}, default=str)
        self._command = [str(python_of(contender.environment)), str(script), argument]
        variables = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0", "TMPDIR": str(scratch)}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process = subprocess.Popen(
            [*ISOLATED, *self._command], env=variables, text=True, errors="replace", **pipes
        )
        self._imports: float | None = None
        self.memory = 0.0

    def finish(self) -> None:
        output, _ = self._process.communicate()
        if self._process.returncode:
            self._fail(output[-4000:])

    def take_turn(self, seconds: float) -> float:
        if first := self._imports is None:
            self._answer()
            self._imports = self._megabytes()
        print(seconds, file=self._process.stdin, flush=True)
        rate = float(self._answer())
        if first:
            self.memory = self._megabytes() - self._imports
        if self._check:
            with np.load(self._delivered) as delivered:
                self._labels.append(delivered["labels"])
                try:
                    self._check(np.concatenate(self._labels), delivered["samples"])
                except ValueError as error:
                    self._fail(f"It delivered wrong samples: {error}")
        return rate

    def wait_until_idle(self) -> None:
        """A contender that fills its queues would slow down the next."""
        used = self._total(_cpu_seconds)
        for _ in range(300):
            time.sleep(0.1)
            before, used = used, self._total(_cpu_seconds)
            if used - before < 0.015:
                return
        self._fail("It stays busy between its turns.")

    def close(self) -> None:
        if self._process.returncode is None:
            self._process.kill()
            self._process.communicate()  # until the last process has closed its output

    def _answer(self) -> str:
        output, deadline = [], threading.Timer(LONGEST_WAIT_SECONDS, self._process.kill)
        deadline.start()
        try:
            for line in self._process.stdout:
                if line.startswith("RESULT "):
                    return line.split()[1]
                output.append(line)
        finally:
            deadline.cancel()
        self._fail("".join(output[-40:]))

    def _fail(self, reason: str) -> None:
        sys.exit(f"{' '.join(self._command)} failed:\n{reason}")

    def _megabytes(self) -> float:
        return self._total(lambda process: process.memory_full_info().pss / 1e6)

    def _total(self, reading: Callable[[psutil.Process], float]) -> float:
        total, parent = 0.0, psutil.Process(self._process.pid)
        for member in parent.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                total += reading(member)
        return total


def _cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def write_source(contender: Contender, scratch: Path, work: str, origin: Path, **more: str) -> None:
    """Have a peer write its own format."""
    Process(contender, scratch, None, work=work, write=origin, **more).finish()


def race(
    contenders: Mapping[str, Contender],
    scratch: Path,
    check: Check,
    options: argparse.Namespace,
    **task: Any,
) -> dict[str, Result]:
    results = {name: Result() for name in contenders}
    processes: dict[tuple[str, str], Process] = {}

    def turn(name: str, setting: str, seconds: float) -> float:
        contender, key = contenders[name], (name, setting)
        if key not in processes:
            own_check = None if contender.script == "bare" else check
            processes[key] = Process(contender, scratch, own_check, setting=setting, **task)
            stack.callback(processes[key].close)
        rate = processes[key].take_turn(seconds)
        results[name].memory = processes[key].memory
        processes[key].wait_until_idle() if contender.pauses else processes.pop(key).close()
        progress(f"{name}{f' ({setting})' * bool(setting)}: {rate:,.0f}")
        return rate

    with ExitStack() as stack:
        for name, result in results.items():
            result.setting, *others = settings = contenders[name].settings
            if others and not options.first_setting:
                rates = [
                    [turn(name, s, options.seconds / 2) for s in settings] for _ in range(TRIALS)
                ]
                result.trials = dict(zip(settings, np.mean(rates, axis=0), strict=True))
                result.setting = max(settings, key=result.trials.get)
                for setting in set(settings) - {result.setting}:
                    processes.pop((name, setting)).close()
        for run in range(options.runs):
            for name, result in results.items():
                if contenders[name].pauses:
                    result.rates.append(turn(name, result.setting, options.seconds))
                elif run % 2 == 0:
                    result.rates.append(turn(name, result.setting, 3 * options.seconds))
    return results


def add_options(parser: argparse.ArgumentParser, runs: int, seconds: float) -> None:
    parser.add_argument("--runs", type=int, default=runs)
    parser.add_argument("--seconds", type=float, default=seconds, help="the length of one run")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of contenders' names")
    parser.add_argument(
        "--first-setting", action="store_true", help="skip the trials of the peers' settings"
    )


def choose(contenders: Mapping[str, Contender], parts: Iterable[str]) -> dict[str, Contender]:
    """Those that --only names, and those that they are compared with."""
    named = {name for name in contenders if any(part in name for part in parts)}
    named |= {contenders[name].rival for name in named}
    return {name: contender for name, contender in contenders.items() if name in named}


def describe_runs(contenders: Iterable[Contender], options: argparse.Namespace) -> str:
    used = [ENVIRONMENTS[c.environment][-1] for c in contenders if c.environment]
    pins = dict.fromkeys(f"`{pin}`" for pins in used for pin in pins if "==" in pin)
    packages = f"The other loaders come from the packages {listed(pins)}." if pins else ""
    return f"""
        Each loader has its own process, in a network namespace that has only loopback, and is idle
        while another runs. It has {options.runs} alternating runs. A run first empties the loader's
        queues, by taking at least {WARM_UP_BATCHES} batches for at least {WARM_UP_SECONDS:g} s. It
        then counts samples for {options.seconds:g} s, and reads a byte of each memory page that
        they fill. {packages} `benchmarks/contenders/` shows how each is set up.
    """


def describe_trials(results: Mapping[str, Result]) -> str:
    sentences = [
        f"{name} reached "
        + listed(f'{rate:,.0f} with "{setting}"' for setting, rate in result.trials.items())
        + "."
        for name, result in results.items()
        if result.trials
    ]
    opening = f"""
        Where a loader's documentation offers a choice, each setting first has {TRIALS} short
        trials, and only the fastest takes part in the runs. These are the trials' mean rates.
    """
    return f"{opening.rstrip()} {' '.join(sentences)}" if sentences else ""


def compare(
    contenders: Mapping[str, Contender], results: Mapping[str, Result]
) -> tuple[list[list[str]], dict[str, bool]]:
    """Return rows of a name, rates, a ratio and a target, and whether each target was met."""
    rows, met = [], {}
    for name, contender in contenders.items():
        rates, ratio, target = results[name].rates, "", ""
        if contender.rival in results:
            times = np.median(results[contender.rival].rates) / np.median(rates)
            ratio = f"{times:.2f}"
            if contender.target:
                met[f'"{name}"'], target = bool(times >= contender.target), f"{contender.target:g}"
        rows.append([name, median_and_range(rates), ratio, target])
    return rows, met
