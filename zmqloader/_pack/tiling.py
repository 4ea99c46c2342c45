"""Makes a JPEG a grid of tiles that can be decoded alone, by a restart marker after each."""

import io
import shutil
import subprocess
from collections.abc import Iterator

from PIL import Image

from zmqloader._base.errors import StoreError
from zmqloader._store.images import decode_native
from zmqloader.vision._jpeg import Jpeg

MOST_GROWTH = 0.029
_NARROWEST_TILE = 24  # pixels; each marker also slows the decoder
_FEWEST_MARKER_BYTES = 3


def find_jpegtran() -> str:
    if path := shutil.which("jpegtran"):
        return path
    raise StoreError(
        "tiling needs the program jpegtran, which is not on the PATH. Get it with "
        "`apt install libjpeg-turbo-progs`, `conda install -c conda-forge libjpeg-turbo` or "
        "`brew install jpeg-turbo`. Or re-encode with --quality, which needs no other program."
    )


def tile_losslessly(jpeg: Jpeg, jpegtran: str) -> bytes | None:
    """None if that cannot be done without changing a pixel, or growing the file too much."""
    limit, smallest = len(jpeg.data) * (1 + MOST_GROWTH), 0.0
    for interval in _intervals(jpeg.columns, jpeg.block_width):
        markers = jpeg.rows * jpeg.columns // interval
        if smallest + markers * _FEWEST_MARKER_BYTES > limit:
            continue
        command = [jpegtran, "-copy", "all", "-optimize", "-restart", f"{interval}B"]
        try:
            data = subprocess.run(command, input=jpeg.data, capture_output=True).stdout
        except OSError as error:
            raise StoreError(f"cannot run {jpegtran}: {error.strerror}") from None
        tiled = Jpeg.parse(data)
        if tiled is None or tiled.tile_ends() is None:
            return None
        if len(data) <= limit:
            return data if _look_alike(jpeg, tiled) else None
        smallest = len(data) - markers * 2 * _FEWEST_MARKER_BYTES
    return None


def encode_tiled(image: Image.Image, quality: int, exif: bytes) -> bytes:
    block = 8 if image.mode == "L" else 16
    intervals = list(_intervals(-(-image.width // block), block))
    output = io.BytesIO()
    image.save(
        output,
        "JPEG",
        quality=quality,
        subsampling="4:4:4" if image.mode == "L" else "4:2:0",
        optimize=True,
        restart_marker_blocks=intervals[0],
        exif=exif,
    )
    return output.getvalue()


def _intervals(columns: int, block_width: int) -> Iterator[int]:
    """The numbers of blocks that a tile can have, the best for decoding first."""
    divisors = [blocks for blocks in range(1, columns + 1) if columns % blocks == 0]
    # Narrow tiles have more markers, and wide ones more pixels outside the crop.
    yield from sorted(
        divisors, key=lambda n: n * block_width + _NARROWEST_TILE**2 / (n * block_width)
    )


def _look_alike(jpeg: Jpeg, tiled: Jpeg) -> bool:
    before, after = decode_native(jpeg.data), decode_native(tiled.data)
    return before.shape == after.shape and bool((before == after).all())
