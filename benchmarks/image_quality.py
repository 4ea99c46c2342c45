"""CenterCrop(224, resize=256) beside torchvision's: the pixels, and a ResNet-18's top class.

It needs torchvision and timm, which .venv-integration has, and downloads the model.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from photos import describe_photos, pack_photos, photo_folder
from PIL import Image, ImageOps
from section import (
    print_heading,
    print_table,
    print_targets,
    print_text,
)
from torchvision import transforms

from zmqloader import StoreDataset, vision

MODEL = "hf_hub:timm/resnet18.a1_in1k"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MOST_LEVELS, LEAST_AGREEMENT = 3, 0.97
THEIRS = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)])


def top_classes(model: torch.nn.Module, images: np.ndarray) -> torch.Tensor:
    with torch.inference_mode():
        batches = torch.from_numpy(images).split(32)
        return torch.cat([model(vision.normalize(b, MEAN, STD)).argmax(1) for b in batches])


def upright(path: Path) -> Image.Image:
    return ImageOps.exif_transpose(Image.open(path)).convert("RGB")


def enlarge(photos: Path, folder: Path) -> Path:
    """Mosaics of 3 by 3: fine in detail, and large enough to be decoded at a smaller scale."""
    paths = sorted(path for path in photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    folder.mkdir()
    for number, path in enumerate(paths):
        Image.fromarray(np.tile(upright(path), (3, 3, 1))[:2000, :2000]).save(
            folder / f"{number}.jpg", quality=92
        )
    return folder


def compare(model, photos: Path, store: Path, kind: str, **keywords) -> tuple[float, float]:
    pack_photos(photos, store, kind)
    crop = vision.CenterCrop(224, resize=256, **keywords)
    dataset = StoreDataset(store, decoders={"image": crop})
    ours = np.stack([sample["image"] for sample in dataset])
    theirs = np.stack([THEIRS(upright(photos / dataset.source(i))) for i in range(len(dataset))])
    levels = np.abs(ours.astype(np.int16) - theirs).mean()
    return levels, (top_classes(model, ours) == top_classes(model, theirs)).double().mean().item()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=photo_folder, required=True, help="a folder of JPEG files")
    photos = parser.parse_args().photos
    model = timm.create_model(MODEL, pretrained=True).eval()
    with tempfile.TemporaryDirectory() as folder:
        store, mosaics = Path(folder, "store"), enlarge(photos, Path(folder, "mosaics"))
        results = {
            "`--tile`": compare(model, photos, store, "tiled"),
            "`--tile`, `antialias=False`": compare(model, photos, store, "tiled", antialias=False),
            "`--max-side 500 --quality 90`": compare(model, photos, store, "small"),
            "`--tile`, large mosaics": compare(model, mosaics, store, "tiled"),
        }
    rows = [[name, f"{levels:.2f}", f"{same:.1%}"] for name, (levels, same) in results.items()]
    print_heading("Quality", python=".venv-integration/bin/python")
    print_text(f"""
        This benchmark checks that zmqloader's crops match torchvision's. It reads a store through
        `CenterCrop(224, resize=256)`, and it reads the original files through `Resize(256)` and
        `CenterCrop(224)` of torchvision {torchvision.__version__}, in an environment with torch
        {torch.__version__}. It compares the pixels, and it asks the model
        `{MODEL.removeprefix("hf_hub:")}` for the top class of both crops. {describe_photos(photos)}

        Each mosaic in the last row repeats one photograph 3 by 3 times, so that it is large enough
        for zmqloader to decode it at a smaller scale. A mosaic shows its subject small and several
        times, so the model's class for it is less certain.
    """)
    header = ["store", "mean difference, levels out of 255", "same top class"]
    print_table("Each row names the options of `zmqloader pack` and of the crop.", header, rows)
    levels, same = results["`--tile`"]
    close, agreed = levels < MOST_LEVELS, same >= LEAST_AGREEMENT
    return print_targets(
        {
            f"The first row must differ by less than {MOST_LEVELS} levels.": close,
            f"The first row must agree on at least {LEAST_AGREEMENT:.0%} of top classes.": agreed,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
