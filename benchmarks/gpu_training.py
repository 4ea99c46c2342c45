"""ResNet-50's training rate when each loader feeds it, at several numbers of workers."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
import torchvision
from photo_loaders import SIDE, batches_per_second, parse_options, photo_loaders
from photos import describe_photos
from section import median_and_range, print_heading, print_table, print_text, progress

from zmqloader import vision

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"  # the CPU serves to rehearse the script
WARM_UP_STEPS = 10 if CUDA else 1


def make_step(batch_size: int) -> Callable[[torch.Tensor], None]:
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    labels = torch.randint(1000, (batch_size,), device=DEVICE)

    def step(images: torch.Tensor) -> None:
        images = images.to(DEVICE, non_blocking=True)
        if images.dtype is torch.uint8:
            images = images if images.shape[-1] == 3 else images.movedim(1, -1)
            images = vision.normalize(images, MEAN, STD, channels_last=True)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=CUDA):
            scores = model(images.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(scores, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def main() -> None:
    options = parse_options(__doc__, seconds=2)
    size, step = options.batch_size, make_step(options.batch_size)
    synchronize = torch.get_device_module(DEVICE).synchronize

    def rate(loader: object, workers: int) -> float:
        return size * batches_per_second(loader, workers, options.seconds, step, synchronize)

    resident = torch.randint(256, (size, SIDE, SIDE, 3), dtype=torch.uint8, device=DEVICE)
    for _ in range(WARM_UP_STEPS):
        step(resident)
    limits, rates = [], defaultdict(list)
    with photo_loaders(options) as loaders:
        makers = {
            "DataLoader, PIL": partial(loaders.dataloader, pil=True, pin_memory=CUDA),
            "DataLoader, v2": partial(loaders.dataloader, pil=False, pin_memory=CUDA),
            "ZmqLoader": partial(loaders.zmqloader, device=DEVICE),
        }
        for _ in range(options.runs):
            limits.append(rate(itertools.repeat(resident), 1))
            for workers, name in itertools.product(options.workers, makers):
                rates[workers, name].append(rate(makers[name](num_workers=workers), workers))
                progress(f"{name}, {workers} workers: {rates[workers, name][-1]:.0f}")

    limit, rows = statistics.median(limits), []
    for workers in options.workers:
        medians = [statistics.median(rates[workers, name]) for name in makers]
        cells = [median_and_range(rates[workers, name]) for name in makers]
        ratios = [f"{medians[-1] / theirs:.2f}" for theirs in medians[:-1]]
        waits = " / ".join(f"{1 - median / limit:.1%}" for median in medians)
        rows.append([str(workers), *cells, *ratios, waits])
    print_heading("Training ResNet-50")
    print_text(f"""
        This trains torchvision's ResNet-50 in batches of {size}, with bfloat16 autocast and the
        channels-last format. Every loader applies `RandomResizedCrop(224)` and a flip to the same
        photographs, from a warm cache. {describe_photos(options.photos)}

        "DataLoader, PIL" is torchvision's classic pipeline, which sends normalized float32 images.
        "DataLoader, v2" uses `decode_image` and `transforms.v2`, and sends uint8 images. Both pin
        their batches. "ZmqLoader" reads a tiled store with `device="cuda"`, and sends uint8 images.
        The loop normalizes uint8 images on the GPU. The loaders alternate for {options.runs} runs
        of at least {options.seconds:g} s each.

        With one batch that stays on the GPU, the model trains on {median_and_range(limits)} images
        per second. The last column shows how far each loader falls short of that median, which is
        the share of the time that the GPU waits for it. A negative share is noise.
    """)
    header = ["workers", *makers, "ZmqLoader ÷ PIL", "ZmqLoader ÷ v2", "GPU waits: PIL / v2 / ours"]
    print_table("The table shows images per second.", header, rows)


if __name__ == "__main__":
    main()
