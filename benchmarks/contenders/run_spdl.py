"""SPDL: a pipeline of threads, in which FFmpeg or OpenCV decodes, crops, scales and flips.

Its guide to best practice gives a thread either one image or one batch at a time, and makes no
array before the batch is complete.
"""

import random
from pathlib import Path

import numpy as np
import opencv_crop
import spdl.io
from harness import BATCH_SIZE, SIDE, WORKERS, for_ever, labelled_epoch, main, random_box
from spdl.pipeline import PipelineBuilder


def ffmpeg_crop(path):
    packets = spdl.io.demux_image(path)
    left, top, width, height = random_box(packets.codec.width, packets.codec.height)
    steps = [
        f"crop={width}:{height}:{left}:{top}",
        f"scale={SIDE}:{SIDE}:flags=bilinear",
        *["hflip"] * (random.random() < 0.5),
        "format=pix_fmts=rgb24",
    ]
    return spdl.io.decode_packets(packets, filter_desc=",".join(steps))


LIBRARIES = {
    "FFmpeg": (ffmpeg_crop, lambda frames: spdl.io.to_numpy(spdl.io.convert_frames(frames))),
    "OpenCV": (lambda path: opencv_crop.crop(Path(path).read_bytes()), np.stack),
}


def photos(task):
    library, unit = task.setting.split(" by ")
    crop, stack = LIBRARIES[library]

    def load(item):
        return crop(item[0]), item[1]

    def collate(items):
        return stack([image for image, _ in items]), [label for _, label in items]

    builder = PipelineBuilder().add_source(for_ever(labelled_epoch(task.source)))
    if unit == "image":  # with twice the tasks, so that a thread never waits for its next file
        builder.pipe(load, concurrency=2 * WORKERS).aggregate(BATCH_SIZE).pipe(collate)
    else:
        builder.aggregate(BATCH_SIZE)
        builder.pipe(lambda items: collate(list(map(load, items))), concurrency=WORKERS)
    pipeline = builder.add_sink(3).build(num_threads=WORKERS)
    with pipeline.auto_stop():
        yield from pipeline.get_iterator(timeout=60)


main({"photos": photos})
