"""Options that several commands share."""

import os

import click


def _usable_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


workers_option = click.option(
    "--workers",
    type=click.IntRange(min=1),
    metavar="N",
    default=_usable_cpus,
    help="How many work at once.  [default: one per CPU]",
)

key_file_option = click.option(
    "--key-file",
    type=click.Path(),
    help="The shared key.  [default: $ZMQLOADER_KEY_FILE, else your default key file]",
)
