"""zmqloader pack"""

import threading
from pathlib import Path

import click
from tqdm import tqdm

from zmqloader._cli.options import workers_option
from zmqloader._pack.driver import pack_source
from zmqloader._pack.layouts import detect_source


def _parse_keys(_ctx: object, _option: object, texts: tuple[str, ...]) -> dict[str, str] | None:
    if not texts:
        return None
    keys: dict[str, str] = {}
    for item in ",".join(texts).split(","):
        field, equals, key = (part.strip() for part in item.partition("="))
        if not field or (equals and not key):
            raise click.BadParameter(f"{item!r} is neither KEY nor FIELD=KEY")
        if field in keys:
            raise click.BadParameter(f"the field {field!r} is named twice")
        keys[field] = key or field
    return keys


@click.command()
@click.argument("src", type=click.Path(path_type=Path))
@click.argument("store", type=click.Path(path_type=Path))
@click.option(
    "--keys",
    metavar="[FIELD=]KEY,...",
    multiple=True,
    callback=_parse_keys,
    help="The npz arrays to keep, and their names in the store.  [default: all]",
)
@click.option("--skip-bad", is_flag=True, help="Leave out unreadable files instead of failing.")
@click.option("--overwrite", is_flag=True, help="Replace STORE once the new store is complete.")
@workers_option
def pack(
    src: Path,
    store: Path,
    keys: dict[str, str] | None,
    skip_bad: bool,
    overwrite: bool,
    workers: int,
) -> None:
    """Convert a dataset to a store.

    SRC is a folder with one folder of images per class, a folder with one npz file per sample, or
    one npz file whose arrays share a leading sample axis.
    """
    if src.resolve() in store.resolve().parents:
        raise click.ClickException(
            f"{store} is inside {src}, where it would pass for data. Put the store beside it."
        )
    source = detect_source(src, keys)
    click.echo(f"Packing {src} as {source.layout}")
    if source.ignored:
        examples = ", ".join(source.ignored[:3]) + (", ..." if len(source.ignored) > 3 else "")
        click.echo(f"Ignoring {len(source.ignored):,} other file(s): {examples}")
    tqdm.set_lock(threading.RLock())  # tqdm's own lock is a semaphore in /dev/shm
    with tqdm(total=source.count, unit=" samples", disable=None, leave=False) as progress:
        manifest, skipped = pack_source(
            source,
            store,
            workers=workers,
            skip_bad=skip_bad,
            overwrite=overwrite,
            advance=progress.update,
        )
    for line in skipped:
        click.echo(f"Skipped {line}", err=True)
    click.echo(f"Wrote {manifest.count:,} samples to {store}")
