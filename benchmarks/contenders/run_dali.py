"""DALI on the CPU, with the decoder that is fused with the random crop."""

from harness import BATCH_SIZE, SIDE, WORKERS, labelled_epoch, main
from nvidia.dali import fn, pipeline_def, types


@pipeline_def(batch_size=BATCH_SIZE, num_threads=WORKERS, device_id=None)
def training(paths, numbers):
    files, labels = fn.readers.file(files=paths, labels=numbers)
    images = fn.decoders.image_random_crop(
        files,
        device="cpu",
        output_type=types.RGB,
        random_area=[0.08, 1.0],
        random_aspect_ratio=[3 / 4, 4 / 3],
    )
    images = fn.resize(images, size=[SIDE, SIDE], interp_type=types.INTERP_LINEAR, antialias=True)
    return fn.flip(images, horizontal=fn.random.coin_flip()), labels


def photos(task):
    pipeline = training(*map(list, zip(*labelled_epoch(task.source), strict=True)))
    pipeline.build()
    while True:
        yield [output.as_array() for output in pipeline.run()]


main({"photos": photos})
