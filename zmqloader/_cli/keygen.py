"""Defines `zmqloader keygen`, which creates a key file."""

from pathlib import Path

import click

from zmqloader._wire.keys import create_key_file


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def keygen(file: Path) -> None:
    """Write a new secret key to FILE.

    A trainer and a pool must have the same key. Keep it secret, because anyone who has it can run
    code on both.
    """
    if not create_key_file(file):
        raise click.ClickException(f"{file} already exists. Remove it first to replace the key.")
    click.echo(f"Wrote a new key to {file}")
