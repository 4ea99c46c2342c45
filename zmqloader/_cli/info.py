"""Defines `zmqloader info`, which prints what a store's manifest says."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any

import click
from tqdm import tqdm

from zmqloader._base.printing import printable
from zmqloader._cli.contact_sheet import draw_contact_sheet
from zmqloader._store.fields import Field
from zmqloader._store.manifest import Manifest
from zmqloader._store.store import Store, open_store

_CLASSES_SHOWN = 20


@click.command()
@click.argument("store", type=click.Path())
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object that lists every class.")
@click.option(
    "--preview",
    type=click.Path(dir_okay=False),
    metavar="FILE.png",
    help="Also save an image that shows samples from all over the store, with their labels.",
)
def info(store: str, as_json: bool, preview: str | None) -> None:
    """Show a store's size, content id, fields and classes.

    STORE is the store's folder or URL.
    """
    reader = open_store(store)
    manifest, classes = reader.manifest, _count_classes(reader.manifest)
    if as_json:
        report = {
            "path": store,
            "samples": manifest.count,
            "bytes": reader.size,
            "parts": len(reader.contents.parts),
            "content_id": manifest.content_id,
            "fields": {name: _report_field(field) for name, field in manifest.fields.items()},
            "classes": classes,
        }
        click.echo(json.dumps(report, indent=2))
    else:
        _print_summary(reader, classes)
    if preview:
        draw_contact_sheet(reader, preview)
        click.echo(f"Drew {preview}", err=as_json)


def _report_field(field: Field) -> dict[str, Any]:
    report = dataclasses.asdict(field)
    if field.kind == "audio":
        report.update(dtype="float32", rate=field.rate)
    return report


def _count_classes(manifest: Manifest) -> list[dict[str, Any]]:
    """Return each class's label, name and count.

    The counts are None if the store has no labels to count, as when its samples have masks instead.
    """
    counts, names = dict(manifest.labels), dict(enumerate(manifest.classes))
    return [
        {
            "label": label,
            "name": names.get(label),
            "count": counts.get(label, 0) if counts else None,
        }
        for label in sorted(counts.keys() | names.keys())
    ]


def _print_summary(reader: Store, classes: list[dict[str, Any]]) -> None:
    manifest = reader.manifest
    click.echo(f"store       {reader.location}")
    click.echo(f"samples     {manifest.count:,}")
    click.echo(f"size        {tqdm.format_sizeof(reader.size, 'B')}")
    if len(parts := reader.contents.parts) > 1:
        click.echo(f"parts       {len(parts):,}")
    if piece := reader.contents.slice:
        click.echo(f"slice       {piece.number}/{piece.total}")
    click.echo(f"content id  {manifest.content_id}")
    click.echo("fields")
    _print_columns(
        [name, *_describe_field(field, manifest.count)] for name, field in manifest.fields.items()
    )
    if classes:
        click.echo(f"classes     {len(classes):,}")
        _print_columns(
            [str(c["label"]), c["name"] or "", "" if c["count"] is None else f"{c['count']:,}"]
            for c in classes[:_CLASSES_SHOWN]
        )
    if rest := [c["count"] or 0 for c in classes[_CLASSES_SHOWN:]]:
        click.echo(f"  and {len(rest):,} more, with {min(rest):,} to {max(rest):,} each")


def _print_columns(rows: Iterable[list[str]]) -> None:
    table = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width)
        click.echo(f"  {'  '.join(cells)}".rstrip())


def _describe_field(field: Field, samples: int) -> list[str]:
    """Return the cells of a field's row: its type, its size, and its count if some lack it."""
    dtype = field.dtype or "mixed types"
    if field.kind in ("mask", "native"):
        kind = "mask" if field.kind == "mask" else "image, at its own depth"
    elif field.kind == "audio" and field.dtype is None:
        kind = "audio, at different rates"
    elif field.shape is None:
        kind = f"{dtype} of varying shape"
    else:
        shape = ", ".join("*" if size is None else str(size) for size in field.shape)
        kind = (
            f"{field.kind}, " * (field.kind in ("image", "audio", "video"))
            + dtype
            + f" [{shape}]" * bool(shape)
        )
    partial = f"in {field.count:,} samples" if field.count < samples else ""
    return [kind, tqdm.format_sizeof(field.bytes, "B"), partial]
