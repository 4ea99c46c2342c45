"""This module has the command `zmqloader pack`, which converts files into a store."""

import codecs
import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from zmqloader._base.printing import printable
from zmqloader._cli.dry_run import describe_plan
from zmqloader._cli.options import workers_option
from zmqloader._pack.appending import describe_changes, match_classes
from zmqloader._pack.cluster.coordinator import connected_to_ray, pack_on_ray, workspace_for
from zmqloader._pack.detect import LAYOUTS, detect_source
from zmqloader._pack.driver import Outcome
from zmqloader._pack.files.images import ignore_warnings
from zmqloader._pack.files.names import read_classes
from zmqloader._pack.job import PackJob
from zmqloader._pack.local import mode_for_slice, pack_here
from zmqloader._pack.recode import DEFAULT_QUALITY, LONGEST_JPEG_SIDE, Recoder
from zmqloader._pack.source import PackOptions, enough_descriptors
from zmqloader._store.folders import absolute, is_url
from zmqloader._store.store import open_store, store_exists
from zmqloader._store.writing.destination import Mode
from zmqloader._store.writing.writer import check_destination


class _Command(click.Command):
    """This command keeps its arguments, so that an error can repeat them."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["arguments"] = list(args)
        return super().parse_args(ctx, args)


def _say(line: str, err: bool = False) -> None:
    click.echo(printable(line), err=err)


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


def _parse_classes(_ctx: object, _option: object, location: str | None) -> str | None:
    if location is not None and not is_url(location) and not os.path.exists(location):
        raise click.BadParameter(f"{location} does not exist")
    return location


def _parse_part(_ctx: object, _option: object, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise click.BadParameter(f"{text!r} is not I/N with I from 0 to N-1, such as 0/8 or 7/8")
    return int(match[1]), int(match[2])


@click.command(cls=_Command)
@click.argument("src", type=click.Path(path_type=Path))
@click.argument("store", type=click.Path(), required=False)
@click.option(
    "--layout",
    type=click.Choice([layout.name for layout in LAYOUTS]),
    help="What SRC is. For a table, give manifest.  [default: detect]",
)
@click.option(
    "--split", metavar="NAME", help="Pack only this split, such as train, or what a list names."
)
@click.option(
    "--keys",
    metavar="[FIELD=]KEY,...",
    multiple=True,
    callback=_parse_keys,
    help="The arrays, columns, folders or file types to keep, and their names.  [default: all]",
)
@click.option(
    "--classes",
    type=click.Path(),
    callback=_parse_classes,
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
@click.option(
    "--decoded", is_flag=True, help="Store images as pixels, which take more disk and less CPU."
)
@click.option(
    "--media", is_flag=True, help="Have the sounds and videos of a table or shards decoded."
)
@click.option("--allow-pickle", is_flag=True, help="Read arrays of objects, which can run code.")
@click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The folder that a table's or COCO's paths count from.  [default: its own]",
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
@click.option("--dry-run", is_flag=True, help="Show the plan and three samples, and write nothing.")
@click.option("--skip-bad", is_flag=True, help="Leave out bad files and rows instead of failing.")
@click.option("--overwrite", is_flag=True, help="Replace STORE once the new store is complete.")
@click.option("--append", is_flag=True, help="Add the samples to STORE, after those that it has.")
@click.option("--compress", is_flag=True, help="Compress the samples with zstd.")
@click.option(
    "--part",
    metavar="I/N",
    callback=_parse_part,
    help="Pack only slice I of N, counted from 0, for `zmqloader merge` to join.",
)
@click.option("--ray", is_flag=True, help="Spread the work over the running Ray cluster.")
@workers_option
def pack(
    src: Path,
    store: str | None,
    classes: str | None,
    dry_run: bool,
    skip_bad: bool,
    overwrite: bool,
    append: bool,
    compress: bool,
    part: tuple[int, int] | None,
    ray: bool,
    workers: int,
    **flags: Any,
) -> None:
    """Convert a dataset to a store.

    SRC is a folder, an archive or an LMDB of images, sounds or videos; YOLO's or COCO's
    annotations; npz, npy or HDF5 files; a CSV, TSV, JSON Lines, parquet or Arrow table; or
    WebDataset shards. STORE is a path or a URL such as s3://bucket/name.

    If it is killed or interrupted, run the same command again, and it goes on where it stopped.
    """
    context = click.get_current_context()
    if store is None and not dry_run:
        raise click.UsageError("Missing argument 'STORE'.")
    _check_flags(src, store, context.params)
    ignore_warnings()

    def open_job(src: Path, location: str | None) -> PackJob:
        has_store = append and location and store_exists(location)
        existing = open_store(location).manifest if location and has_store else None
        options = PackOptions(
            classes=read_classes(classes) if classes else None,
            store_classes=existing.classes if existing else (),
            **flags,
        )
        layout, source = detect_source(src, options, context.meta["arguments"])
        if existing:
            match_classes(source, existing, options)
        _say(f"Packing {src} as {source.description} (--layout {layout})")
        for note in source.notes:
            _say(note)
        return PackJob(src, layout, source, options, skip_bad, compress, existing)

    if dry_run or store is None:
        for line in describe_plan(open_job(src, store and absolute(store))):
            _say(line)
        return
    location = absolute(store)
    mode: Mode = "append" if append else "overwrite" if overwrite else "new"
    if ray:  # The nodes have other working folders, and their CPUs are not this machine's.
        src, flags["root"] = src.absolute(), flags["root"] and flags["root"].absolute()
        if context.get_parameter_source("workers") is ParameterSource.DEFAULT:
            workers = 1
    with enough_descriptors(workers), ExitStack() as stack:
        # Listing a large input takes long, so whatever else can be refused comes first.
        if part:
            mode = stack.enter_context(mode_for_slice(location, mode, part[0]))
        workspace = workspace_for(src, flags["split"], location, mode) if ray else None
        check_destination(location, mode)
        recoder = Recoder(flags["tile"], flags["max_side"], flags["quality"], flags["decoded"])
        if ray:
            stack.enter_context(connected_to_ray())
        job = open_job(src, location)
        if workspace:
            outcome = pack_on_ray(job, location, mode, workspace, workers, _say)
        else:
            outcome = pack_here(job, location, mode, part, workers, _say)
    _report(job, recoder, outcome, store, part)


def _check_flags(src: Path, store: str | None, flags: dict[str, Any]) -> None:
    """Refuse options that contradict each other."""
    if re.match(r"\w{2,}:/", str(src)) and not src.exists():  # Path has dropped one slash.
        raise click.UsageError("SRC cannot be a URL. Download the files, or mount the bucket.")
    if store and not is_url(store) and src.resolve() in Path(store).resolve().parents:
        raise click.ClickException(
            f"{store} is inside {src}, where it would pass for data. Put the store beside it."
        )
    if flags["native"] and (flags["max_side"] or flags["quality"]):
        raise click.UsageError("re-encoding as JPEG would lose what --native keeps. See --tile.")
    if flags["append"] and flags["overwrite"]:
        raise click.UsageError("pass --append or --overwrite, and not both")
    if flags["part"] and flags["ray"]:
        raise click.UsageError("--ray makes the slices itself, so it takes no --part")
    if flags["part"] and flags["append"]:
        raise click.UsageError(
            "slices would be appended in the order in which they finish. Pack each to a store of "
            "its own, and add them with `zmqloader merge --append`."
        )


def _report(
    job: PackJob, recoder: Recoder, outcome: Outcome, store: str, part: tuple[int, int] | None
) -> None:
    """Print what was skipped, what was changed, and what was written."""
    manifest, tally, repeated = outcome
    for line in tally.bad:
        _say(f"Skipped {line}", err=True)
    notes = [*job.source.summary(tally.counts), *recoder.summary(tally.counts)]
    for name, field in manifest.fields.items():
        if field.kind == "audio" and field.dtype is None:
            notes.append(f"Warning: the sounds in {name!r} have different rates. See audio.Decode")
    for note in notes + (describe_changes(job.existing, manifest) if job.existing else []):
        _say(note)
    count = tally.seen - len(tally.bad)
    left_out = f", leaving out {len(tally.bad):,}" if tally.bad else ""
    if repeated:
        _say(f"Added nothing, because {store} has these {count:,} samples already")
    elif manifest.count > count:
        _say(f"Added {count:,} samples to {store}{left_out}. It now has {manifest.count:,}")
    else:
        which = f" as slice {part[0]}/{part[1]}" if part else ""
        _say(f"Wrote {count:,} samples to {store}{which}{left_out}")
