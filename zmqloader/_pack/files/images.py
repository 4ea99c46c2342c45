"""This module tells image files from other files, and checks that they can be decoded."""

import functools
import logging
import re
import warnings

from PIL import Image, UnidentifiedImageError

from zmqloader._pack.files.access import read_start
from zmqloader._pack.files.media import checked_media, media_kind
from zmqloader._pack.files.tree import suffix_of
from zmqloader._pack.source import BadFile, PackOptions
from zmqloader._store.images import (
    LARGEST_IMAGE,
    ImageKind,
    has_fixed_range,
    open_image,
    orientation_of,
    sizes_of,
)
from zmqloader._store.media import Media
from zmqloader._store.values import EncodedImage
from zmqloader.vision._geometry import have_same_aspect_ratio
from zmqloader.vision._jpeg import Jpeg

# These include formats that Pillow cannot read, so that such files are reported and not ignored.
SUFFIXES = frozenset(
    "avif bmp gif heic heif jfif jp2 jpe jpeg jpg jxl mpo pbm pgm png pnm ppm tif tiff webp".split()
)
# Files with these extensions are never images. The first few are not worth opening. The others are
# backups, unfinished downloads and cameras' raw files, whose content looks like an image.
_OTHER_SUFFIXES = frozenset(
    "csv json jsonl npy npz tar tsv txt xml yaml bak crdownload orig part tmp "
    "arw cr2 dng nef pef".split()
)
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}"
    rb"|....ftyp(avif|heic)|\0\0\0\x0cjP  |P[1-6]\s+(#|\d+\s+\d)",
    re.DOTALL,
)
# These two match the whole name of a folder of images, and of a folder of masks.
IMAGE_NAMES = re.compile(r"(jpeg|input|original)?[-_ ]?(image|img)s?([-_ ]?dir)?|leftimg8bit", re.I)
MASK_NAMES = re.compile(
    r"(seg[-_ ]?)?(mask|label)s?|annotations?|ann_dir|gt(fine)?|ground[-_ ]?truth|segs?"
    r"|segmentations?|segmentation(class|[-_ ]masks?)|trimaps?|targets?",
    re.I,
)
# This finds a word that suggests masks in the name of a column or a field.
MASK_WORD = re.compile(
    r"(?<![a-z])(mask|seg|segmentation|label|annotation|gt|trimap)s?(?![a-z])", re.I
)
# These words never stand for a photograph, as "gt" and "label" do in image restoration.
SURE_MASK_WORD = re.compile(r"(?<![a-z])(masks?|segs?|trimaps?)(?![a-z])|segmentation|annot", re.I)


def ignore_warnings() -> None:
    """Silence Pillow, whose warnings are about size or metadata and do not name the file."""
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    warnings.filterwarnings("ignore", module="PIL")


def looks_like_image(data: bytes) -> bool:
    """Return True if the data starts with the signature of an image format."""
    return _SIGNATURE.match(data) is not None


def is_image(path: str) -> bool:
    """Return True if the file has an image's extension, or else starts like an image."""
    if (suffix := suffix_of(path)) in SUFFIXES:
        return True
    is_other = suffix in _OTHER_SUFFIXES or path.endswith("~") or media_kind(path)
    return not is_other and looks_like_image(read_start(path, 32))


def checked_file(data: bytes, kind: str, options: PackOptions) -> EncodedImage | Media:
    """Check the bytes of a file whose kind is "image", "mask", "audio" or "video"."""
    if kind in ("audio", "video"):
        return checked_media(data, kind)
    return checked_image(data, options, kind == "mask")


def checked_image(data: bytes, options: PackOptions, mask: bool = False) -> EncodedImage:
    """Decode the image once to check it, and return its bytes with how they are to be read."""
    kind: ImageKind = "mask" if mask else "native" if options.native else "image"
    try:
        with open_image(data) as image:
            if kind == "image" and not has_fixed_range(image):
                raise BadFile(
                    "its 32-bit or signed pixels have no fixed range to map to RGB. Pass --native "
                    "to keep the values of all images as they are."
                )
            image.draft(None, (1, 1))  # a JPEG is still read to its end
            image.load()
    except BadFile:
        raise
    except UnidentifiedImageError:
        raise BadFile("not an image in any known format" if data else "it is empty") from None
    except Image.DecompressionBombError:
        raise BadFile(f"it is over the limit of {LARGEST_IMAGE:,} pixels") from None
    except Exception as error:  # Pillow's decoders fail with many types
        raise BadFile(str(error) or type(error).__name__) from None
    return EncodedImage(data, kind, not options.ignore_exif)


def check_alignment(image: object, mask: object, noun: str = "mask") -> None:
    """Refuse a mask whose aspect ratio differs from its image's. Its scale may differ."""
    if isinstance(image, EncodedImage) and isinstance(mask, EncodedImage):
        sizes, mask_sizes = sizes_of(image.data), sizes_of(mask.data)
        (width, height), (mask_width, mask_height) = sizes[image.exif], mask_sizes[image.exif]
        if have_same_aspect_ratio((width, height), (mask_width, mask_height)):
            if image.exif and _orientation(image.data) != _orientation(mask.data):
                _warn_of_different_orientations()
            return
        if sizes[0] == mask_sizes[0]:
            raise BadFile(
                f"its {noun} fits it only if their EXIF orientation is ignored. If all were drawn "
                "that way, pass --ignore-exif."
            )
        raise BadFile(f"it is {width}x{height}, and its {noun} {mask_width}x{mask_height}")


def _orientation(data: bytes) -> int:
    if jpeg := Jpeg.parse(data):
        return jpeg.orientation()
    with open_image(data) as image:
        return orientation_of(image)


@functools.cache  # so that it warns only once
def _warn_of_different_orientations() -> None:
    logging.getLogger("zmqloader").warning(
        "Warning: some images have another EXIF orientation than their masks. If the masks were "
        "drawn on images that were not turned upright, pass --ignore-exif. See info --preview."
    )
