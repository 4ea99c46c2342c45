import sys

import torch
from common import Numbered, Witness
from transformers import Trainer, TrainingArguments

witness = Witness()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(20_000, 1)

    def forward(self, x, index, pid):
        witness.saw(int(trainer.state.epoch), index, pid)
        return {"loss": witness.note_loss(self.layer(x).mean())}


class ZmqTrainer(Trainer):
    def get_train_dataloader(self):
        from zmqloader import ZmqLoader

        return self.accelerator.prepare(
            ZmqLoader(self.train_dataset, 4, shuffle=True, num_workers=2)
        )


arguments = TrainingArguments(
    "output",
    num_train_epochs=2,
    per_device_train_batch_size=4,
    dataloader_num_workers=2,
    use_cpu=True,
    ddp_backend="gloo",
    save_strategy="no",
    report_to="none",
)
torch.manual_seed(0)
kind = ZmqTrainer if sys.argv[1] == "subclass" else Trainer
trainer = kind(Model(), arguments, train_dataset=Numbered())
trainer.train()
witness.report(arguments.process_index)
