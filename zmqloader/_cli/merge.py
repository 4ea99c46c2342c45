"""Defines `zmqloader merge`, which joins stores."""

import click

from zmqloader._store.store import open_store, store_exists
from zmqloader._store.writing.destination import Mode
from zmqloader._store.writing.merge import merge_stores


@click.command()
@click.argument("stores", metavar="STORE...", nargs=-1, required=True, type=click.Path())
@click.argument("out", type=click.Path())
@click.option("--append", is_flag=True, help="Add the samples to the store at OUT.")
@click.option("--overwrite", is_flag=True, help="Replace OUT once the new store is complete.")
def merge(stores: tuple[str, ...], out: str, append: bool, overwrite: bool) -> None:
    """Join stores into one, without decoding their samples.

    OUT gets the samples of each STORE, in the order given. The slices from `pack --part` may be
    given in any order. Each of them, and OUT, is a folder or a URL.
    """
    if append and overwrite:
        raise click.UsageError("give --append or --overwrite, not both")
    mode: Mode = "append" if append else "overwrite" if overwrite else "new"
    before = None
    if store_exists(out) and not overwrite:
        before = open_store(out).manifest
    manifest = merge_stores(stores, out, mode, once=True)
    if before and manifest.count == before.count:
        click.echo(f"{out} has these samples already, so nothing was changed")
    elif before:
        click.echo(f"Added {manifest.count - before.count:,} sample(s)")
    click.echo(f"{out} has {manifest.count:,} samples, content id {manifest.content_id}")
