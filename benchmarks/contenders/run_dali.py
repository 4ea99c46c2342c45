"""DALI on the CPU, with the decoder that is fused with the random crop."""

from harness import BATCH_SIZE, SIDE, WORKERS, long_epoch, measure, photographs
from nvidia.dali import fn, pipeline_def, types


@pipeline_def(batch_size=BATCH_SIZE, num_threads=WORKERS, device_id=None)
def training(paths):
    files, _ = fn.readers.file(files=paths)
    images = fn.decoders.image_random_crop(
        files,
        device="cpu",
        output_type=types.RGB,
        random_area=[0.08, 1.0],
        random_aspect_ratio=[3 / 4, 4 / 3],
    )
    images = fn.resize(images, size=[SIDE, SIDE], interp_type=types.INTERP_LINEAR, antialias=True)
    return fn.flip(images, horizontal=fn.random.coin_flip())


def batches(folder):
    pipeline = training(long_epoch(photographs(folder)))
    pipeline.build()
    while True:
        yield pipeline.run()[0].as_array()


measure(batches)
