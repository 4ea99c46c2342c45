"""zmqloader info"""

import click
from tqdm import tqdm

from zmqloader._store.database import open_database
from zmqloader._store.manifest import Field

_CLASSES_SHOWN = 10


@click.command()
@click.argument("store", type=click.Path())
def info(store: str) -> None:
    """Show what a store holds."""
    database = open_database(store)
    manifest = database.manifest
    click.echo(f"store       {store}")
    click.echo(f"samples     {manifest.count:,}")
    click.echo(f"size        {tqdm.format_sizeof(database.file_size, 'B')}")
    click.echo(f"content id  {manifest.content_id}")
    if manifest.classes:
        more = ", ..." if len(manifest.classes) > _CLASSES_SHOWN else ""
        shown = ", ".join(manifest.classes[:_CLASSES_SHOWN])
        click.echo(f"classes     {len(manifest.classes):,}: {shown}{more}")
    click.echo("fields")
    width = max(map(len, manifest.fields), default=0)
    for name, field in manifest.fields.items():
        partial = f", in {field.count:,} samples" if field.count < manifest.count else ""
        click.echo(f"  {name:{width}}  {_describe(field)}{partial}")


def _describe(field: Field) -> str:
    if field.kind == "image":
        return "image"
    dtype = field.dtype or "mixed types"
    if field.shape is None:
        return f"{dtype} of varying shape"
    if not field.shape:
        return dtype
    return f"{dtype} [{', '.join('*' if size is None else str(size) for size in field.shape)}]"
