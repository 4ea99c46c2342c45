"""Defines `zmqloader verify`, which checks a store for damage."""

from contextlib import ExitStack
from tempfile import TemporaryDirectory

import click

from zmqloader._base.errors import StoreError
from zmqloader._pack.progress import progress_bar
from zmqloader._store.folders import CacheSettings, is_url
from zmqloader._store.store import open_store

_MOST_LISTED = 100
_CACHE_LIMIT = 256 << 20


@click.command()
@click.argument("store", type=click.Path())
def verify(store: str) -> None:
    """Check a whole store for damage.

    This reads every record of STORE, a folder or a URL, and checks its checksum and the store's
    content id. The exit status is 1 if the store is damaged.
    """
    damaged = 0
    with ExitStack() as stack:
        # A cache of its own makes sure that the server's bytes are checked, and not older copies.
        folder = stack.enter_context(TemporaryDirectory()) if is_url(store) else None
        reader = open_store(store, CacheSettings(folder, _CACHE_LIMIT))
        manifest = reader.manifest
        progress = stack.enter_context(progress_bar(manifest.count))
        for error in reader.check_records():
            if error and (damaged := damaged + 1) <= _MOST_LISTED:
                click.echo(error, err=True)
            progress.update()
    if damaged:
        raise StoreError(
            f"{damaged:,} of the {manifest.count:,} records in {store} are damaged. "
            "Copy or pack it again."
        )
    click.echo(f"{store} is intact: {manifest.count:,} samples, content id {manifest.content_id}")
