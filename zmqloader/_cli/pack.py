"""This module has the command `zmqloader pack`, which converts files into a store."""

import codecs
import warnings
from pathlib import Path
from typing import Any

import click
from PIL import Image

from zmqloader._cli.options import workers_option
from zmqloader._pack.detect import LAYOUTS, detect_source
from zmqloader._pack.driver import pack_source
from zmqloader._pack.files.names import read_classes
from zmqloader._pack.progress import progress_bar
from zmqloader._pack.recode import DEFAULT_QUALITY, LONGEST_JPEG_SIDE, Recoder
from zmqloader._pack.source import PackOptions, enough_descriptors
from zmqloader._store.writing.writer import check_destination

# The order in which --help and the manual list the layouts. Any other layout follows these.
_LISTED_FIRST = "class-folders flat masks yolo array-files array-rows manifest".split()


def _layout_names() -> list[str]:
    return _LISTED_FIRST + [layout.name for layout in LAYOUTS if layout.name not in _LISTED_FIRST]


def _parse_keys(_ctx: object, _option: object, texts: tuple[str, ...]) -> dict[str, str] | None:
    """Turn each --keys item, KEY or FIELD=KEY, into a mapping from field to key."""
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


def _parse_encoding(_ctx: object, _option: object, name: str | None) -> str | None:
    try:
        return name and codecs.lookup(name).name
    except LookupError:
        raise click.BadParameter(f"{name!r} is not an encoding that Python knows") from None


def _parse_delimiter(_ctx: object, _option: object, text: str | None) -> str | None:
    text = "\t" if text in ("tab", "\\t") else text
    if text is not None and (len(text) != 1 or text in '"\r\n'):
        raise click.BadParameter("give one character, or the word tab")
    return text


@click.command()
@click.argument("src", type=click.Path(path_type=Path))
@click.argument("store", type=click.Path(path_type=Path))
@click.option(
    "--layout",
    type=click.Choice(_layout_names()),
    help="What SRC is. For a table, give manifest.  [default: detect]",
)
@click.option("--split", metavar="NAME", help="Pack only this split, such as train.")
@click.option(
    "--keys",
    metavar="[FIELD=]KEY,...",
    multiple=True,
    callback=_parse_keys,
    help="The arrays, columns, folders or file types to keep, and their names.  [default: all]",
)
@click.option(
    "--classes",
    type=click.Path(exists=True, path_type=Path),
    help="Use the classes of this store or folder, or the lines of this file.",
)
@click.option("--native", is_flag=True, help="Have images read at their own depth and channels.")
@click.option("--ignore-exif", is_flag=True, help="Have images read without turning them upright.")
@click.option("--tile", is_flag=True, help="Tile JPEGs, losslessly, so that crops decode sooner.")
@click.option(
    "--max-side",
    type=click.IntRange(1, LONGEST_JPEG_SIDE),
    metavar="N",
    help="Shrink images to at most N pixels a side, and re-encode them as tiled JPEGs.",
)
@click.option(
    "--quality",
    type=click.IntRange(1, 100),
    metavar="Q",
    help=f"Re-encode images as tiled JPEGs.  [default with --max-side: {DEFAULT_QUALITY}]",
)
@click.option("--allow-pickle", is_flag=True, help="Read arrays of objects, which can run code.")
@click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The folder that a table's paths count from.  [default: its own]",
)
@click.option("--encoding", metavar="NAME", callback=_parse_encoding, help="A table's encoding.")
@click.option("--text", metavar="COLUMN", multiple=True, help="Keep this column as text.")
@click.option("--decimal", type=click.Choice([".", ","]), help="A table's decimal mark.")
@click.option(
    "--delimiter", callback=_parse_delimiter, help="A table's delimiter: a character, or tab."
)
@click.option(
    "--header",
    type=click.IntRange(min=0),
    metavar="LINE",
    help="A table's header line; 0 for none.",
)
@click.option("--skip-bad", is_flag=True, help="Leave out bad files and rows instead of failing.")
@click.option("--overwrite", is_flag=True, help="Replace STORE once the new store is complete.")
@workers_option
def pack(
    src: Path,
    store: Path,
    classes: Path | None,
    skip_bad: bool,
    overwrite: bool,
    workers: int,
    **options: Any,
) -> None:
    """Convert a dataset to a store.

    SRC is a folder of images (by class, flat, with masks, or YOLO), npz or npy files, a CSV, TSV
    or JSON Lines table, or WebDataset shards.
    """
    if src.resolve() in store.resolve().parents:
        raise click.ClickException(
            f"{store} is inside {src}, where it would pass for data. Put the store beside it."
        )
    if options["native"] and (options["max_side"] or options["quality"]):
        raise click.UsageError("re-encoding as JPEG would lose what --native keeps. See --tile.")
    check_destination(store, "overwrite" if overwrite else "new")
    recoder = Recoder(options["tile"], options["max_side"], options["quality"])
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    # Pillow's other warnings are about metadata, and do not say which file they mean.
    warnings.filterwarnings("ignore", module="PIL")
    with enough_descriptors(workers):
        layout, source = detect_source(
            src, PackOptions(classes=read_classes(classes) if classes else None, **options)
        )
        click.echo(f"Packing {src} as {source.description} (--layout {layout})")
        while source.notes:
            click.echo(source.notes.pop(0))
        with progress_bar(source.count) as progress:

            def advance() -> None:
                progress.total = source.count
                progress.update()

            manifest, skipped = pack_source(
                source,
                store,
                recoder,
                workers=workers,
                skip_bad=skip_bad,
                overwrite=overwrite,
                advance=advance,
            )
    for line in skipped:
        click.echo(f"Skipped {line}", err=True)
    for note in (*source.notes, *recoder.summary()):
        click.echo(note)
    left_out = f", leaving out {len(skipped):,}" if skipped else ""
    click.echo(f"Wrote {manifest.count:,} samples to {store}{left_out}")
