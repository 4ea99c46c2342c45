"""zmqloader doctor"""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import click

from zmqloader._cli import checks
from zmqloader._cli.options import key_file_option
from zmqloader._client.discovery import parse_pools


@click.command()
@click.option(
    "--pool",
    "pools",
    metavar="ADDRESS",
    multiple=True,
    help="Also try this pool, or folder of pools. May be repeated.",
)
@key_file_option
def doctor(pools: tuple[str, ...], key_file: str | None) -> None:
    """Check this machine, and say how to mend what is amiss.

    It exits with 1 if something fails. A note is only a limit to know of.
    """
    try:
        entries = parse_pools(list(pools))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--pool") from None
    subjects: dict[str, Callable[[], Iterator[checks.Finding]]] = {
        "/dev/shm": checks.shared_memory,
        "open files": checks.open_files,
        "locked memory": checks.locked_memory,
        "CPUs": checks.cpus,
        "transport": checks.transport,  # which forks, so it comes before CUDA starts
        "CUDA": checks.cuda,
        "NCCL": checks.nccl,
    }
    if entries:
        subjects["pool"] = partial(checks.pools, entries, key_file)
    failed = False
    for subject, check in subjects.items():
        for verdict, text, remedy in check():
            click.echo(f"{verdict:<5} {subject:<14} {text}")
            if remedy:
                click.echo(f"{'':<20} {remedy}")
            failed = failed or verdict == "FAIL"
    if failed:
        sys.exit(1)
