"""ResNet-50's training rate when each loader feeds it, at several numbers of workers."""

import argparse
import itertools
import math
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torchvision
from budget import describe_left_out, turns
from devices import add_device_option, describe_device
from photo_loaders import SIDE, batches_per_second, make_parser, photo_loaders
from photos import describe_photos
from section import (
    median_and_range,
    print_heading,
    print_table,
    print_targets,
    print_text,
    progress,
)

from zmqloader import vision

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PIL, V2, OURS = LOADERS = "DataLoader, PIL", "DataLoader, v2", "ZmqLoader"
# A run takes at least three steps for each worker, so slower steps would not fit in the budget.
LONGEST_STEP = 0.15
MOST_WAITING = 0.01
# DataLoader counts as having enough workers a little sooner, which makes our target harder.
ENOUGH_WAITING = 0.02

Step = Callable[[torch.Tensor], None]


def autocast_dtype(device: str) -> torch.dtype:
    if device == "cpu":
        return torch.float32
    is_native = torch.version.hip or torch.cuda.get_device_capability()[0] >= 8
    return torch.bfloat16 if is_native else torch.float16


def make_step(device: str, side: int) -> Step:
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    labels, dtype = torch.randint(1000, (1 << 16,), device=device), autocast_dtype(device)

    def step(images: torch.Tensor) -> None:
        images = images.to(device, non_blocking=True)
        if images.dtype is torch.uint8:
            images = images if images.shape[-1] == 3 else images.movedim(1, -1)
            images = vision.normalize(images, MEAN, STD, channels_last=True)
        images = images[..., :side, :side].contiguous(memory_format=torch.channels_last)
        with torch.autocast(device, dtype, enabled=dtype is not torch.float32):
            loss = torch.nn.functional.cross_entropy(model(images), labels[: len(images)])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def fitting_batch(step: Step, size: int, device: str) -> torch.Tensor:
    """Return a batch on the device. It is smaller than `size` if memory or time is short."""
    synchronize = torch.get_device_module(device).synchronize

    def seconds_per_step(steps: int) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            step(batch)
        synchronize()
        return (time.perf_counter() - started) / steps

    while True:
        batch = torch.randint(256, (size, SIDE, SIDE, 3), dtype=torch.uint8, device=device)
        try:
            seconds_per_step(2)  # cuDNN chooses its algorithms
            halvings = math.ceil(math.log2(seconds_per_step(2) / LONGEST_STEP))
        except torch.OutOfMemoryError:
            if size < 4:
                raise
            halvings = 1
        if halvings <= 0 or size < 4:
            return batch
        size = max(2, size >> halvings)
        torch.cuda.empty_cache()


def needed_by_dataloader(waits: Mapping[int, Mapping[str, float]]) -> int:
    """Return the fewest workers with which a DataLoader feeds the GPU, or else the most tried."""
    enough = [n for n, shares in waits.items() if min(shares[PIL], shares[V2]) < ENOUGH_WAITING]
    return min(enough, default=max(waits))


def parse() -> argparse.Namespace:
    parser = make_parser(__doc__, seconds=2)
    add_device_option(parser)
    parser.add_argument("--side", type=int, default=SIDE, help="the model sees only this corner")
    return parser.parse_args()


def main() -> int:
    options = parse()
    device, counts, asked = options.device, list(options.workers), options.batch_size
    step, synchronize = make_step(device, options.side), torch.get_device_module(device).synchronize
    resident = fitting_batch(step, asked, device)
    size = options.batch_size = len(resident)
    limits, rates = [], defaultdict(lambda: defaultdict(list))

    def rate(loader: object, workers: int) -> float:
        return size * batches_per_second(loader, workers, options.seconds, step, synchronize)

    with photo_loaders(options) as loaders:
        makers = {
            PIL: partial(loaders.dataloader, pil=True, pin_memory=device == "cuda"),
            V2: partial(loaders.dataloader, pil=False, pin_memory=device == "cuda"),
            OURS: partial(loaders.zmqloader, device=device),
        }
        for workers in turns(counts, options.runs):
            if workers == counts[0]:
                limits.append(rate(itertools.repeat(resident), 1))
            for name, make in makers.items():
                rates[workers][name].append(rate(make(num_workers=workers), workers))
                progress(f"{name}, {workers} workers: {rates[workers][name][-1]:.0f}")
            limit = statistics.median(limits)
            waits = {
                count: {name: 1 - statistics.median(row[name]) / limit for name in LOADERS}
                for count, row in rates.items()
            }
            needed = needed_by_dataloader(waits)
            if (half := max(1, needed // 2)) not in counts:
                counts.append(half)

    rows = []
    for workers, row in sorted(rates.items()):
        *theirs, ours = (statistics.median(row[name]) for name in LOADERS)
        ratios = [f"{ours / median:.2f}" for median in theirs]
        shares = " / ".join(f"{share:.1%}" for share in waits[workers].values())
        cells = [median_and_range(row[name]) for name in LOADERS]
        rows.append([str(workers), str(len(row[OURS])), *cells, *ratios, shares])
    smaller = f"Batches of {asked} are too large or too slow for this GPU." * (size < asked)
    print_heading("Training ResNet-50")
    print_text(f"""
        This trains torchvision's ResNet-50 in batches of {size}, with
        {str(autocast_dtype(device)).removeprefix("torch.")} autocast and the channels-last format.
        {describe_device(device)} {smaller} Every loader applies `RandomResizedCrop(224)` and a flip
        to the same photographs, from a warm cache. {describe_photos(options.photos)}

        "DataLoader, PIL" is torchvision's classic pipeline, which sends normalized float32 images.
        "DataLoader, v2" uses `decode_image` and `transforms.v2`, and sends uint8 images. Both pin
        their batches. "ZmqLoader" reads a tiled store with `device="cuda"`, and sends uint8 images.
        The loop normalizes uint8 images on the GPU. The loaders alternate, in runs of at least
        {options.seconds:g} s each. {describe_left_out(counts, rates, " workers")}

        With one batch that stays on the GPU, the model trains on {median_and_range(limits)} images
        per second. The last column shows how far each loader falls short of that median, which is
        the share of the time that the GPU waits for it. A negative share is noise.
    """)
    ratios = ["ZmqLoader ÷ PIL", "ZmqLoader ÷ v2"]
    header = ["workers", "runs", *LOADERS, *ratios, "GPU waits: PIL / v2 / ours"]
    print_table("The table shows images per second.", header, rows)
    print_text(f"""
        The workers that DataLoader needs are the fewest with which the GPU waits for it under
        {ENOUGH_WAITING:.0%} of the time, or else the most that were tried. Here that is {needed}.
    """)
    target = (
        f"With {half} of our workers, against DataLoader's {needed}, the GPU must wait under "
        f"{MOST_WAITING:.0%} of the time."
    )
    return print_targets({target: half in waits and waits[half][OURS] < MOST_WAITING})


if __name__ == "__main__":
    sys.exit(main())
