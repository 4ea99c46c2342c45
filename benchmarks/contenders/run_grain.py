"""Grain, from an ArrayRecord file that is written for random access, with OpenCV."""

from pathlib import Path

import grain
import opencv_crop
from absl import flags
from array_record.python.array_record_module import ArrayRecordWriter
from harness import BATCH_SIZE, WORKERS, main, photographs

flags.FLAGS.mark_as_parsed()  # Grain expects to be run by absl


def write_photos(task):
    writer = ArrayRecordWriter(task.source, "group_size:1,uncompressed")
    for label, path in enumerate(photographs(task.write)):
        writer.write(label.to_bytes(4, "little") + Path(path).read_bytes())
    writer.close()


def load(record):
    return opencv_crop.crop(memoryview(record)[4:]), int.from_bytes(record[:4], "little")


def photos(task):
    source = grain.sources.ArrayRecordDataSource(task.source)
    samples = grain.MapDataset.source(source).shuffle(seed=0).repeat().map(load)
    if task.setting == "threads":
        return iter(samples.batch(BATCH_SIZE).to_iter_dataset(grain.ReadOptions(WORKERS, 4)))
    # It advises against reading threads for data that is in memory.
    batches = samples.to_iter_dataset(grain.ReadOptions(0, 0)).batch(BATCH_SIZE)
    options = grain.MultiprocessingOptions(num_workers=WORKERS, per_worker_buffer_size=2)
    return iter(batches.mp_prefetch(options))


if __name__ == "__main__":
    main({"photos": photos}, {"photos": write_photos})
