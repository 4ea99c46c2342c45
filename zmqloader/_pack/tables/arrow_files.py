"""This module reads the rows of a parquet or Arrow file, a few at a time."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from zmqloader._base.errors import StoreError
from zmqloader._base.extras import import_extra
from zmqloader._pack.files.access import open_file
from zmqloader._pack.source import overlaps

_BATCH_BYTES = 1 << 20
_LARGEST_BATCH = 4096  # rows


class ArrowColumn(NamedTuple):
    """An ArrowColumn has a column's Arrow type, and what Hugging Face says that it holds."""

    type: Any
    feature: Any


def pyarrow(module: str = "") -> Any:
    return import_extra(f"pyarrow{module}", "parquet", "packing parquet or Arrow files")


class ArrowFile:
    """An ArrowFile knows a file's columns and its number of rows. It keeps nothing open."""

    def __init__(self, root: Path, name: str) -> None:
        self.path = root / name
        # A partitioned table keeps a column's value in a folder's name, as in label=cat.
        self._constants = dict(part.split("=", 1) for part in name.split("/")[:-1] if "=" in part)
        with self._opened() as (reader, batches):
            schema = reader.schema_arrow if batches is None else reader.schema
            self.rows: int = reader.metadata.num_rows if batches is None else sum(map(len, batches))
            described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
        features = described.get("info", {}).get("features", {})
        self.columns = {key: ArrowColumn(pyarrow().string(), None) for key in self._constants}
        self.columns |= {f.name: ArrowColumn(f.type, features.get(f.name)) for f in schema}
        self._constants = {k: v for k, v in self._constants.items() if k not in schema.names}

    def read(self, columns: Sequence[str], span: range) -> Iterator[tuple[dict[str, Any], int]]:
        """Yield these columns of each of these rows, with about how many bytes the row takes."""
        own = [name for name in columns if name not in self._constants]
        with self._opened() as (reader, batches):
            if batches is None:
                pieces = _parquet_batches(reader, own, span)
            else:
                pieces = _within((batch.select(own) for batch in batches), span)
            for piece in pieces:
                size = piece.nbytes // len(piece)
                step = max(1, min(_LARGEST_BATCH, _BATCH_BYTES // max(1, size)))
                for start in range(0, len(piece), step):
                    some = piece.slice(start, step)
                    values = {name: _values(some.column(name)) for name in own}
                    for at in range(len(some)):
                        yield self._constants | {name: values[name][at] for name in own}, size

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Iterator[Any] | None]]:
        """Yield the reader, and for an Arrow file its batches."""
        arrow = pyarrow()
        try:
            with open_file(self.path) as file:
                start = file.read(6)
                file.seek(0)
                if start.startswith(b"PAR1") or self.path.suffix.lower() in (".parquet", ".pq"):
                    options = {"buffer_size": _BATCH_BYTES, "page_checksum_verification": True}
                    yield pyarrow(".parquet").ParquetFile(file, pre_buffer=False, **options), None
                elif start == b"ARROW1":
                    reader = pyarrow(".ipc").open_file(file)
                    yield reader, map(reader.get_batch, range(reader.num_record_batches))
                else:
                    reader = pyarrow(".ipc").open_stream(file)
                    yield reader, iter(reader)
        except (arrow.ArrowException, OSError, ValueError) as error:
            with open_file(self.path) as file:
                is_pointer = file.read(40).startswith(b"version https://git-lfs")
            reason = "it is a pointer of Git LFS. Run git lfs pull" if is_pointer else error
            raise StoreError(
                f"{self.path} is not a readable parquet or Arrow file: {reason}"
            ) from None


def _parquet_batches(reader: Any, columns: list[str], span: range) -> Iterator[Any]:
    groups = [reader.metadata.row_group(number) for number in range(reader.num_row_groups)]
    for number, _, within in overlaps(span, [group.num_rows for group in groups]):
        fitting = _BATCH_BYTES * groups[number].num_rows // max(1, groups[number].total_byte_size)
        size = max(1, min(_LARGEST_BATCH, fitting))
        yield from _within(reader.iter_batches(size, [number], columns, use_threads=False), within)


def _within(batches: Iterator[Any], span: range) -> Iterator[Any]:
    """Yield the parts of the batches that hold these rows."""
    start = 0
    for batch in batches:
        if rows := range(max(start, span.start), min(start + len(batch), span.stop)):
            yield batch.slice(rows.start - start, len(rows))
        if (start := start + len(batch)) >= span.stop:
            break


def _values(column: Any) -> list[Any]:
    """Return a column's cells. A list of numbers becomes an array of their own type."""
    types = pyarrow().types
    column = getattr(column, "storage", column)
    if not _is_numeric_list(column.type, types):
        return list(column.to_pylist())
    return [_as_array(cell.values, types) if cell.is_valid else None for cell in column]


def _is_numeric_list(kind: Any, types: Any) -> bool:
    if not (types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)):
        return False
    inner = kind.value_type
    is_number = types.is_integer(inner) or types.is_floating(inner) or types.is_boolean(inner)
    return bool(is_number or _is_numeric_list(inner, types))


def _as_array(items: Any, types: Any) -> Any:
    """Return a cell's items as an array, or as lists if some are null or differ in length."""
    flat, shape = items, [len(items)]
    while not flat.null_count and _is_numeric_list(flat.type, types):
        if len(lengths := set(flat.value_lengths().to_pylist())) > 1:
            return items.to_pylist()
        flat, shape = flat.flatten(), [*shape, max(lengths, default=0)]
    return items.to_pylist() if flat.null_count else flat.to_numpy(False).reshape(shape)
