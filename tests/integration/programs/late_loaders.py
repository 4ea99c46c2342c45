"""Trains with Lightning and with transformers, which make a validation loader only much later.

That loader's dataset has a NaN.
"""

import sys

import torch
from torch.utils.data import DataLoader


class Training(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return {"x": torch.rand(4)}


class Validation(Training):
    def __getitem__(self, index):
        return {"x": torch.rand(4) / index * index}


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def train_dataloader(self):
            return DataLoader(Training(), 4, shuffle=True, num_workers=2)

        def val_dataloader(self):
            return DataLoader(Validation(), 4)

        def training_step(self, batch):
            return self.layer(batch["x"]).mean()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-4)

    late = {"num_sanity_val_steps": 0, "check_val_every_n_epoch": 2}
    trainer = lightning.Trainer(accelerator="cpu", default_root_dir="output", logger=False, **late)
    trainer.fit(Model())


def with_transformers():
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).mean()}

    arguments = TrainingArguments("output", use_cpu=True, report_to="none")
    Trainer(Model(4, 1), arguments, train_dataset=Training(), eval_dataset=Validation()).train()


{"lightning": with_lightning, "transformers": with_transformers}[sys.argv[1]]()
