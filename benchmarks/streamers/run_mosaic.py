"""Mosaic Streaming, set up as its manual advises."""

from streaming import MDSWriter, StreamingDataset
from torch.utils.data import DataLoader
from workload import BATCH_SIZE, SHARD_BYTES, TOKENS, WORKERS, Jpegs, main, stack_rows, token_rows

# The manual's remedy for slow downloads. With one canonical node, it needs one shard to start.
SHUFFLE = {"shuffle": True, "shuffle_algo": "py1s", "num_canonical_nodes": 1}


def write(folder, columns, samples):
    with MDSWriter(out=folder, columns=columns, size_limit=SHARD_BYTES) as writer:
        for sample in samples:
            writer.write(sample)


def write_jpegs(folder, photos, count):
    write(folder, {"image": "bytes", "label": "int"}, Jpegs(photos, count))


def write_tokens(folder, count):
    rows = ({"tokens": row} for row in token_rows(count))
    write(folder, {"tokens": f"ndarray:uint16:{TOKENS}"}, rows)


class Transformed(StreamingDataset):
    def __init__(self, crop, **options):
        super().__init__(**options)
        self.crop = crop

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return {**sample, "image": self.crop(sample["image"])} if self.crop else sample["tokens"]


def make_loader(url, cache, seed, crop, **_):
    dataset = Transformed(
        crop, remote=url, local=cache, batch_size=BATCH_SIZE, shuffle_seed=seed, **SHUFFLE
    )
    # Its workers would inherit one open connection, and without TLS take each other's bytes.
    dataset.streams[0]._downloader.clean_up()
    return DataLoader(
        dataset, BATCH_SIZE, num_workers=WORKERS, collate_fn=None if crop else stack_rows
    )


if __name__ == "__main__":
    main({"jpeg": write_jpegs, "tokens": write_tokens}, make_loader)
