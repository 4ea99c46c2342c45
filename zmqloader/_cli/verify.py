"""Defines `zmqloader verify`, which checks a store for damage."""

import click

from zmqloader._base.errors import StoreError
from zmqloader._pack.progress import progress_bar
from zmqloader._store.manifest import start_content_id
from zmqloader._store.reader import StoreReader

_MOST_LISTED = 100


@click.command()
@click.argument("store", type=click.Path())
def verify(store: str) -> None:
    """Check a whole store for damage.

    This reads every record of STORE, and checks its checksum and the store's content id. The exit
    status is 1 if the store is damaged.
    """
    reader = StoreReader(store)
    manifest = reader.manifest
    content_hash, damaged = start_content_id(manifest.classes), 0
    with progress_bar(manifest.count) as progress:
        for index in range(manifest.count):
            try:
                record = reader.record(index)
                reader.decode_record(index, record)
                content_hash.update(record)
            except StoreError as error:
                damaged += 1
                if damaged <= _MOST_LISTED:
                    click.echo(error, err=True)
            progress.update()
    if damaged:
        raise StoreError(
            f"{damaged:,} of the {manifest.count:,} records in {store} are damaged. "
            "Copy or pack it again."
        )
    if content_hash.hexdigest() != manifest.content_id:
        raise StoreError(
            f"the records in {store} do not match its content id, so some are another store's. "
            "Copy or pack it again."
        )
    click.echo(f"{store} is intact: {manifest.count:,} samples, content id {manifest.content_id}")
