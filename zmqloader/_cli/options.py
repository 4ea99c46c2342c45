"""Defines the options that several commands share."""

import click

from zmqloader._base.cpus import usable_cpus

workers_option = click.option(
    "--workers",
    type=click.IntRange(min=1),
    metavar="N",
    default=usable_cpus,
    help="The number of workers that work at once.  [default: one per CPU, within any CPU quota]",
)

key_file_option = click.option(
    "--key-file",
    type=click.Path(),
    help="The file with the key that trainers and pools share.  "
    "[default: $ZMQLOADER_KEY_FILE, or else your default key file]",
)
