"""One rank of a DDP training that saves after every step, and may be killed."""

import json
import os
import random
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from zmqloader import ShardSampler, StoreDataset, ZmqLoader, vision


def main(folder, rank, world_size, kill_at, arguments):
    torch.set_num_threads(1)
    meeting = (folder / f"rendezvous-{kill_at}").as_uri()
    dist.init_process_group("gloo", meeting, rank=rank, world_size=world_size)
    dataset = StoreDataset(
        folder.parent / "store",
        decoders={"image": vision.RandomResizedCrop(8, hflip=0.5)},
        transform=lambda sample: (sample["image"], sample["id"], random.random()),
    )
    loader = ZmqLoader(dataset, 4, sampler=ShardSampler(dataset), **arguments)
    torch.manual_seed(0)
    layers = torch.nn.Flatten(), torch.nn.Linear(192, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if (checkpoint := folder / "checkpoint.pt").exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)

    steps = 0
    for epoch in range(loader.state_dict()["epoch"], 3):
        for images, ids, targets in loader:
            if steps == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            (model(vision.normalize(images))[:, 0] - targets).square().mean().backward()
            optimizer.step()
            steps += 1
            with (folder / f"seen{rank}").open("a") as log:
                log.writelines(f"{epoch} {id_}\n" for id_ in ids.tolist())
            if rank == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
            dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(json.loads, sys.argv[2:]))
