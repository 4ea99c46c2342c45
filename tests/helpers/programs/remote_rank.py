"""One rank of a DDP training from a store's URL, which compares each batch with a local copy's."""

import json
import random
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from zmqloader import ShardSampler, StoreDataset, ZmqLoader
from zmqloader._trainer.engine import engine


def with_noise(sample):
    return sample[0], sample[1] + random.random()


def batches_of(dataset, **arguments):
    sampler = ShardSampler(dataset, block_size=96, open_blocks=2)
    return ZmqLoader(dataset, 64, sampler=sampler, generator=torch.Generator(), **arguments)


def main(folder, rank, local, url, limit, arguments):
    torch.set_num_threads(1)
    engine.FIRST_ANSWER_SECONDS = 60  # The epoch is short, and every pool is to take part.
    warnings.simplefilter("error", UserWarning)
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    # Without a transform each batch is read as a whole, so the ranks read in different ways.
    options = {"fields": ("row", "number"), "transform": with_noise if rank else None}
    datasets = StoreDataset(url, cache_limit=limit, **options), StoreDataset(local, **options)
    loader, expected = batches_of(datasets[0], **arguments), batches_of(datasets[1])
    numbers = []
    for (rows, ids), (local_rows, local_ids) in zip(loader, expected, strict=True):
        assert torch.equal(rows, local_rows)
        assert torch.equal(ids, local_ids)
        optimizer.zero_grad()
        model(rows[:, :8].float()).square().mean().backward()
        optimizer.step()
        numbers += ids.long().tolist()
    sources = {name: source.batches for name, source in loader.stats().sources.items()}
    (folder / f"rank{rank}.json").write_text(json.dumps([numbers, sources]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *json.loads(sys.argv[2]))
