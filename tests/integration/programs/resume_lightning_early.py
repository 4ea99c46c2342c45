"""Resumes runs in which Lightning makes the loader's iterator before it restores a checkpoint."""

import random
import warnings

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner

from zmqloader import ZmqLoader

warnings.filterwarnings("ignore")


class Shuffled(torch.utils.data.IterableDataset):
    """Has no state and no length, so Lightning fetches a batch ahead."""

    def __iter__(self):
        left = list(range(12))
        while left:
            yield left.pop(random.randrange(len(left)))


class Endless(torch.utils.data.IterableDataset):
    """Goes on in each epoch where Lightning's limit has ended the last."""

    given = 0

    def __iter__(self):
        while True:
            self.given += 1
            yield self.given

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class Model(lightning.LightningModule):
    def __init__(self, make_loader, estimates_in):
        super().__init__()
        self.make_loader, self.estimates_in, self.batch_size = make_loader, estimates_in, 3
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def train_dataloader(self):
        return self.make_loader(self.batch_size)

    def training_step(self, batch):
        self.seen.append(batch.tolist())
        return self.layer(batch.float()[:, None]).mean()

    def setup(self, stage):
        if self.estimates_in == "setup":
            assert self.trainer.estimated_stepping_batches

    def configure_optimizers(self):
        if self.estimates_in == "optimizers":
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 1e-3)


def make_trainer(saver=None, **arguments):
    lightning.seed_everything(0, verbose=False)
    return lightning.Trainer(
        accelerator="cpu",
        devices=1,
        max_epochs=3,
        logger=False,
        callbacks=saver,
        enable_checkpointing=saver is not None,
        enable_progress_bar=False,
        enable_model_summary=False,
        **arguments,
    )


def shuffled(size, **arguments):
    return ZmqLoader(range(12), size, True, **arguments)


PERSISTENT = {"num_workers": 1, "persistent_workers": True}
RUNS = [
    (shuffled, "optimizers", {}),
    (lambda size: shuffled(size, **PERSISTENT), "setup", {}),
    (lambda size: ZmqLoader(Shuffled(), size), "optimizers", {}),
    (lambda size: ZmqLoader(Shuffled(), size, **PERSISTENT), "setup", {}),
    (lambda size: ZmqLoader(Endless(), size), None, {"limit_train_batches": 4}),
    (lambda size: ZmqLoader(Endless(), size), "optimizers", {"limit_train_batches": 4}),
]
wrong = []
for number, (make_loader, estimates_in, limits) in enumerate(RUNS):
    for step, when in (6, {"every_n_train_steps": 6}), (4, {}):
        folder = f"{number}-{step}"
        saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)
        trainer, whole = make_trainer(saver, **limits), Model(make_loader, estimates_in)
        trainer.fit(whole)
        trainer, rest = make_trainer(**limits), Model(make_loader, estimates_in)
        trainer.fit(rest, ckpt_path=f"{folder}/step={step}.ckpt")
        if rest.seen != whole.seen[step:]:
            wrong.append(f"{folder}:\n{rest.seen}\n{whole.seen[step:]}")
assert not wrong, "\n".join(wrong)

# One trainer goes back to an earlier epoch's checkpoint.
trainer, model = make_trainer(ModelCheckpoint("back", "{step}", save_top_k=-1)), Model(shuffled, "")
trainer.fit(model)
trainer.fit(model, ckpt_path="back/step=4.ckpt")
assert model.seen[12:] == model.seen[4:12]

# The Tuner restores states of its own, which are not to be resumed.
trainer, model = make_trainer(), Model(shuffled, "optimizers")
Tuner(trainer).scale_batch_size(model, max_trials=2, steps_per_trial=1)
model.seen.clear()
trainer.fit(model)
assert sorted(n for batch in model.seen for n in batch) == sorted([*range(12)] * 3)
