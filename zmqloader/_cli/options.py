"""Options that several commands share."""

import click

from zmqloader._base.cpus import usable_cpus

workers_option = click.option(
    "--workers",
    type=click.IntRange(min=1),
    metavar="N",
    default=usable_cpus,
    help="How many work at once.  [default: one per CPU, within any quota]",
)

key_file_option = click.option(
    "--key-file",
    type=click.Path(),
    help="The shared key.  [default: $ZMQLOADER_KEY_FILE, else your default key file]",
)
