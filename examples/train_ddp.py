"""ImageNet-style training with DDP, from stores made by `zmqloader pack --tile`.

torchrun --nproc-per-node 8 examples/train_ddp.py train.lmdb --val val.lmdb --workers 8
torchrun --nproc-per-node 8 examples/train_ddp.py train.lmdb --pool tcp://cpu1:5555

With --checkpoint, kill it at any time and start it again, on any number of ranks.
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from zmqloader import ShardSampler, StoreDataset, ZmqLoader, vision

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store")
    parser.add_argument("--val", help="a store to evaluate on after each epoch")
    parser.add_argument("--model", help="one of torchvision's, such as resnet50; else a tiny one")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--least-area", type=float, default=0.08, help="of a random crop")
    parser.add_argument("--batch-size", type=int, default=64, help="for each rank")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--save-every", type=int, default=100, help="steps")
    parser.add_argument("--workers", type=int, default=0, help="local workers for each rank")
    parser.add_argument("--pool", action="append", help="an address or a folder; may be repeated")
    parser.add_argument("--pool-timeout", type=float, help="seconds to wait for a pool")
    parser.add_argument("--init-method", default="env://")
    return parser.parse_args()


def join_ranks(init_method: str) -> torch.device:
    if "RANK" not in os.environ:
        sys.exit("Start this with torchrun --nproc-per-node N.")
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    gpus = torch.cuda.device_count()
    device = (
        torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
    )
    if gpus:
        torch.cuda.set_device(device)
    # NCCL needs a GPU for each rank, and Windows does not have it.
    has_nccl = dist.is_nccl_available() and gpus >= int(os.environ["LOCAL_WORLD_SIZE"])
    backend = "nccl" if has_nccl else "gloo"
    dist.init_process_group(backend, init_method, rank=rank, world_size=world_size)
    return device


def make_model(name: str | None, classes: int) -> nn.Module:
    if name:
        import torchvision

        return torchvision.models.get_model(name, num_classes=classes)
    layers: list[nn.Module] = []
    for inputs, outputs in (3, 16), (16, 32), (32, 64):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def make_loader(options: argparse.Namespace, training: bool, device: torch.device) -> ZmqLoader:
    if training:
        crop = vision.RandomResizedCrop(options.size, (options.least_area, 1), hflip=0.5)
    else:
        crop = vision.CenterCrop(options.size, resize=options.size * 8 // 7)
    store = options.store if training else options.val
    dataset = StoreDataset(store, fields=("image", "label"), decoders={"image": crop})
    return ZmqLoader(
        dataset,
        batch_size=options.batch_size,
        sampler=ShardSampler(dataset, shuffle=training, even=training),
        num_workers=options.workers,
        pools=options.pool,
        pool_timeout=options.pool_timeout,
        device=device,
    )


def save(parts: dict, path: Path | None) -> None:
    """Any one rank's loader state serves them all."""
    if path and dist.get_rank() == 0:
        unfinished = path.with_name(path.name + ".tmp")
        torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
        unfinished.replace(path)


@torch.no_grad()
def accuracy(model: nn.Module, loader: ZmqLoader, device: torch.device) -> float:
    """Ranks may have unequal steps here, so `model` must be without its DDP wrapper."""
    right = torch.zeros((), device=device)
    for images, labels in loader:
        right += (model(vision.normalize(images, MEAN, STD)).argmax(1) == labels).sum()
    dist.all_reduce(right)
    return right.item() / len(loader.dataset)


def main() -> None:
    options = parse_options()
    device = join_ranks(options.init_method)
    torch.manual_seed(0)
    loader = make_loader(options, True, device)
    validation = make_loader(options, False, device) if options.val else None
    bare = make_model(options.model, len(loader.dataset.classes)).to(device)
    model = nn.parallel.DistributedDataParallel(bare)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    parts = {"model": bare, "optimizer": optimizer, "loader": loader}
    if options.checkpoint and options.checkpoint.exists():
        for name, state in torch.load(options.checkpoint, "cpu", weights_only=True).items():
            parts[name].load_state_dict(state)
        if dist.get_rank() == 0:
            print("Resuming at epoch {epoch}, batch {batches}".format(**loader.state_dict()))

    for epoch in range(loader.state_dict()["epoch"], options.epochs):
        model.train()
        totals = torch.zeros(2, device=device)  # loss and samples
        for step, (images, labels) in enumerate(loader, 1):
            loss = nn.functional.cross_entropy(model(vision.normalize(images, MEAN, STD)), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            totals[0] += loss.detach() * len(labels)
            totals[1] += len(labels)
            if step % options.save_every == 0:
                save(parts, options.checkpoint)
        dist.all_reduce(totals)
        stats = loader.stats(reset=True)
        line = f"epoch {epoch}  loss {totals[0] / totals[1].clamp(1):.3f}"
        line += f"  {stats.samples_per_second * dist.get_world_size():,.0f} samples/s"
        if validation is not None:
            line += f"  accuracy {accuracy(bare.eval(), validation, device):.1%}"
        save(parts, options.checkpoint)
        if dist.get_rank() == 0:
            print(
                line if epoch < options.epochs - 1 else f"{line}\n\nOn rank 0: {stats}", flush=True
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
