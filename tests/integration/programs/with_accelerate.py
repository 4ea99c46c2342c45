import torch
from accelerate import Accelerator
from common import Numbered, Witness, loader_arguments

from zmqloader import ZmqLoader

accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(20_000, 1)
loader = ZmqLoader(Numbered(), 4, shuffle=True, **loader_arguments())
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), 1e-4), loader
)
witness = Witness()
for epoch in range(2):
    for batch in loader:
        witness.saw(epoch, batch["index"], batch["pid"])
        accelerator.backward(model(batch["x"]).mean())
        optimizer.step()
witness.report(accelerator.process_index)
accelerator.end_training()
