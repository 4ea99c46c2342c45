import sys

import lightning
import torch
from common import Numbered, Witness, loader_arguments


def make_loader():
    if sys.argv[1] == "unmodified":
        return torch.utils.data.DataLoader(Numbered(), 4, shuffle=True, num_workers=2)
    from zmqloader import ZmqLoader  # In a hook, Lightning has wrapped only the earlier classes.

    return ZmqLoader(Numbered(), 4, shuffle=True, **loader_arguments())


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(20_000, 1)
        self.witness = Witness()

    def train_dataloader(self):
        return make_loader()

    def training_step(self, batch):
        self.witness.saw(self.current_epoch, batch["index"], batch["pid"])
        return self.witness.note_loss(self.layer(batch["x"]).mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


lightning.seed_everything(0, workers=True)
model = Model()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=2,
    logger=False,
    enable_checkpointing=False,
)
# Lightning rebuilds a loader from its attributes, or from the arguments that it saw in a hook.
trainer.fit(model, make_loader() if sys.argv[1] == "argument" else None)
model.witness.report(trainer.global_rank)
