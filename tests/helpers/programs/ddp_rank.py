"""One rank of test_no_shared_memory's DDP run. Writes the batches it saw to a JSON file."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, default_collate

from zmqloader import StoreDataset, ZmqLoader


def main(folder, rank, arguments):
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=2)
    dataset = StoreDataset(
        folder / "store", transform=lambda s: (torch.from_numpy(s["x"]), s["id"], torch.rand(()))
    )
    sampler = DistributedSampler(dataset)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(len(dataset[0][0]), 1))
    torch.manual_seed(0)
    report = {"expected": [], "seen": [], "draws": []}
    # The second calls default_collate in a worker, where it would use shared memory.
    for epoch, collate_fn in enumerate([None, lambda samples: default_collate(samples)]):
        sampler.set_epoch(epoch)
        report["expected"] += sampler
        for x, ids, draws in ZmqLoader(
            dataset, 4, sampler=sampler, collate_fn=collate_fn, **arguments
        ):
            assert torch.equal(x, ids[:, None].expand_as(x).float())
            model(x).sum().backward()
            report["seen"] += ids.tolist()
            report["draws"] += draws.tolist()
    (folder / f"rank{rank}.json").write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3]))
