"""How the rate of each loader grows with the number of workers, on a machine with many cores."""

import statistics
from collections import defaultdict
from contextlib import ExitStack
from functools import partial

from budget import describe_left_out, turns
from common import CASES, loopback_pool, touch
from photo_loaders import batches_per_second, make_parser, photo_loaders
from section import median_and_range, print_heading, print_table, print_text, progress
from torch.utils.data import DataLoader

from zmqloader import ZmqLoader

TRANSPORT = CASES["10MB"]
LOADERS = "DataLoader", "local", "pool"
PHOTOS = """
    The first table shows photographs per second, through `RandomResizedCrop(224)` and a flip.
    `DataLoader` uses `transforms.v2` on uint8 images, and `ZmqLoader` reads a tiled store.
"""
FREE = """
    The second table shows batches of 10 MB per second. Its dataset returns one ready-made tensor,
    so that only the transport counts.
"""


def main() -> None:
    options = make_parser(__doc__, seconds=1.5).parse_args()
    free, rates = (TRANSPORT.dataset(), TRANSPORT.batch_size), defaultdict(list)
    pools = {}
    with photo_loaders(options) as photos, ExitStack() as running:
        for workers in turns(options.workers, options.runs):
            if workers not in pools:
                pools[workers] = running.enter_context(loopback_pool(f"--workers={workers}"))
                # The pool's workers import torch for their first batch of tensors.
                warm_up = 2 * options.seconds
                batches_per_second(ZmqLoader(*free, **pools[workers]), workers, warm_up, touch)
            makers = {
                (PHOTOS, "DataLoader"): partial(photos.dataloader, False, num_workers=workers),
                (PHOTOS, "local"): partial(photos.zmqloader, num_workers=workers),
                (PHOTOS, "pool"): partial(photos.zmqloader, **pools[workers]),
                (FREE, "DataLoader"): partial(DataLoader, *free, num_workers=workers),
                (FREE, "local"): partial(ZmqLoader, *free, num_workers=workers),
                (FREE, "pool"): partial(ZmqLoader, *free, **pools[workers]),
            }
            for (title, name), make in makers.items():
                step = touch if title == FREE else lambda images: touch([images])
                rate = batches_per_second(make(), workers, options.seconds, step)
                rate *= options.batch_size if title == PHOTOS else 1
                rates[title, workers, name].append(rate)
                progress(f"{name}, {workers} workers: {rate:.0f}")

    print_heading("More workers")
    print_text(f"""
        This measures the loaders without a model or a GPU. The loop reads one byte of every page of
        a batch. "local" is `ZmqLoader` with `num_workers`, and "pool" is `zmqloader serve` with as
        many workers, on the same machine over loopback TCP. A batch of photographs holds
        {options.batch_size}. The loaders alternate, in runs of at least {options.seconds:g} s each.
        {describe_left_out(options.workers, pools, " workers")}
    """)
    for title in PHOTOS, FREE:
        rows = []
        for workers in sorted(pools):
            measured = [rates[title, workers, name] for name in LOADERS]
            theirs, *ours = map(statistics.median, measured)
            ratios = [f"{rate / theirs:.2f}" for rate in ours]
            rows.append(
                [str(workers), str(len(measured[0])), *map(median_and_range, measured), *ratios]
            )
        header = ["workers", "runs", *LOADERS, "local ÷ DataLoader", "pool ÷ DataLoader"]
        print_table(title, header, rows)


if __name__ == "__main__":
    main()
