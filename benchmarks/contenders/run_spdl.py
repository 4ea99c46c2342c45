"""SPDL: a pipeline of threads, in which FFmpeg decodes, crops, scales and flips."""

import random

import spdl.io
from harness import BATCH_SIZE, SIDE, WORKERS, long_epoch, measure, photographs, random_box
from spdl.pipeline import PipelineBuilder


def decode(path):
    packets = spdl.io.demux_image(path)
    left, top, width, height = random_box(packets.codec.width, packets.codec.height)
    steps = [
        f"crop={width}:{height}:{left}:{top}",
        *["hflip"] * (random.random() < 0.5),
        f"scale={SIDE}:{SIDE}:flags=bilinear",
        "format=pix_fmts=rgb24",
    ]
    return spdl.io.decode_packets(packets, filter_desc=",".join(steps))


def collate(frames):
    return spdl.io.to_numpy(spdl.io.convert_frames(frames))


def batches(folder):
    pipeline = (
        PipelineBuilder()
        .add_source(long_epoch(photographs(folder)))
        .pipe(decode, concurrency=2 * WORKERS)  # so that a thread never waits for its next file
        .aggregate(BATCH_SIZE)
        .pipe(collate)
        .add_sink(3)
        .build(num_threads=WORKERS)
    )
    with pipeline.auto_stop():
        yield from pipeline.get_iterator(timeout=60)


measure(batches)
