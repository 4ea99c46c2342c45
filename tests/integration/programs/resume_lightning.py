"""Trains with a checkpoint at every turn, and then again from each. Asserts on every rank."""

import random
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from zmqloader import ShardSampler, ZmqLoader

KIND, DEVICES = sys.argv[1], int(sys.argv[2])
LENGTH = 6 * DEVICES


class Noisy:
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return torch.tensor([index, random.random()])


class Stream(torch.utils.data.IterableDataset):
    given = 0

    def __iter__(self):
        while self.given < 3:
            self.given += 1
            yield Noisy()[self.given]
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class Model(lightning.LightningModule):
    def __init__(self, workers):
        super().__init__()
        self.layer, self.workers, self.seen = torch.nn.Linear(2, 1), workers, []

    def train_dataloader(self):
        if KIND == "stream":
            return ZmqLoader(Stream(), 1, num_workers=2)
        order = {"sampler": ShardSampler(Noisy())} if KIND == "shard" else {"shuffle": True}
        return ZmqLoader(Noisy(), 2, num_workers=self.workers, **order)

    def val_dataloader(self):
        return ZmqLoader(Noisy(), 6)

    def training_step(self, batch):
        self.seen.append((self.current_epoch, self.global_step, batch.tolist()))
        return self.layer(torch.dropout(batch, 0.5, True)).mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-2)


def fit(workers, validates, callback=None, checkpoint=None, epochs=3):
    lightning.seed_everything(0, verbose=False)
    model = Model(workers)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=DEVICES,
        max_epochs=epochs,
        logger=False,
        callbacks=callback,
        enable_checkpointing=callback is not None,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        limit_val_batches=int(validates),
        limit_train_batches=2 if KIND == "limited" else None,
    )
    trainer.fit(model, ckpt_path=checkpoint)
    trainer.save_checkpoint(f"after-{epochs}.ckpt")
    trainer.strategy.barrier()
    return model.seen


WAYS = {
    "step": (False, {"every_n_train_steps": 1}),
    "epoch": (False, {}),
    "after-validation": (True, {"save_on_train_epoch_end": False}),
    "epoch-with-validation": (True, {"save_on_train_epoch_end": True}),
}
wrong = []
for way, (validates, when) in WAYS.items():
    whole = fit(1, validates, ModelCheckpoint(way, "{step}", save_top_k=-1, **when))
    paths = {int(path.stem[5:]): path for path in Path(way).iterdir()}
    assert len(paths) >= 3
    for step in sorted(paths)[:-1]:
        if (rest := fit(2, validates, checkpoint=paths[step])) != whole[step:]:
            wrong.append(f"{way} {step}:\n{rest}\n{whole[step:]}")
whole, start = fit(1, False), fit(1, False, epochs=1)
if DEVICES == 1:
    # A run that was resumed from an epoch's last step saves checkpoints that resume too.
    last = len(start)
    for way, steps in ("step", [last + 1, 2 * last]), ("epoch", [2 * last]):
        saver = ModelCheckpoint(f"again-{way}", "{step}", save_top_k=-1, **WAYS[way][1])
        assert fit(1, False, saver, f"step/step={last}.ckpt") == whole[last:]
        for step in steps:
            assert fit(1, False, checkpoint=f"again-{way}/step={step}.ckpt") == whole[step:]
assert start + fit(2, False, checkpoint="after-1.ckpt") == whole
assert not wrong, "\n".join(wrong)
