"""Two ranks read two epochs through one of our samplers, under a framework."""

import sys

import torch
from common import LENGTH, Numbered, Witness

from zmqloader import LengthBatchSampler, ShardSampler, ZmqLoader, ZmqLoaderError

witness = Witness()


def make_loaders(**place):
    by_length = LengthBatchSampler(torch.arange(LENGTH) / 1000 + 1, 4.5, **place)
    return (
        ZmqLoader(Numbered(), batch_sampler=by_length, num_workers=1),
        ZmqLoader(Numbered(), 4, sampler=ShardSampler(Numbered(), **place), num_workers=1),
    )


def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    for loader in make_loaders():
        try:
            accelerator.prepare(loader)
        except ZmqLoaderError as error:
            assert "rank=0, world_size=1" in str(error)
        else:
            raise AssertionError("samples would be divided twice")
    loaders = accelerator.prepare(*make_loaders(rank=0, world_size=1))
    for epoch, loader in enumerate(loaders):
        for batch in loader:
            witness.saw(epoch, batch["index"], batch["pid"])
    witness.report(accelerator.process_index)
    accelerator.end_training()


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(20_000, 1)

        def training_step(self, batch):
            witness.saw(self.current_epoch, batch["index"], batch["pid"])
            return self.layer(batch["x"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-4)

    quiet = {"logger": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, max_epochs=2, use_distributed_sampler=False, **quiet
    )
    trainer.fit(Model(), make_loaders()[0])
    witness.report(trainer.global_rank)


{"accelerate": with_accelerate, "lightning": with_lightning}[sys.argv[1]]()
