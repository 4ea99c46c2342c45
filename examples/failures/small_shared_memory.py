"""Speech batches of 150 MB, bucketed and padded, on two ranks under mp.spawn.

DataLoader fails when /dev/shm has Docker's 64 MB. To get that without Docker:

    unshare -rm sh -c 'mount -t tmpfs -o size=64m tmpfs /dev/shm && python small_shared_memory.py'
"""

import torch
from side_by_side import side_by_side
from torch.nn.utils.rnn import pad_sequence

RANKS = 2
BATCH_SIZE = 50
LENGTHS = [750_000 + index * 7919 % 30_000 for index in range(300)]


class Utterances:
    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, index):
        return torch.full((LENGTHS[index],), float(index)), index


def pad(samples):
    waves, indices = zip(*samples, strict=True)
    return pad_sequence(waves, batch_first=True), indices


def train(rank, loader_class):
    by_length = sorted(range(len(LENGTHS)), key=LENGTHS.__getitem__)
    buckets = [by_length[i : i + BATCH_SIZE] for i in range(0, len(LENGTHS), BATCH_SIZE)]
    mine = buckets[rank::RANKS]
    loader = loader_class(Utterances(), batch_sampler=mine, collate_fn=pad, num_workers=1)
    for bucket, (waves, indices) in zip(mine, loader, strict=True):
        assert waves.nbytes >= 150e6
        assert waves[:, 0].tolist() == list(indices) == bucket


def scenario(loader_class):
    torch.multiprocessing.spawn(train, (loader_class,), RANKS)
    return "every rank got its batches of 150 MB"


if __name__ == "__main__":
    # A spawned worker could spend all of DataLoader's timeout importing torch.
    side_by_side(scenario, multiprocessing_context="fork")
