import hashlib

import torch
from timm import create_model
from timm.data import create_dataset, create_loader

torch.manual_seed(0)
model = create_model("test_resnet", num_classes=2)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for use_multi_epochs_loader in False, True:
    loader = create_loader(
        create_dataset("", "images"),
        (3, 96, 96),
        batch_size=4,
        is_training=True,
        auto_augment="rand-m9",
        num_workers=2,
        device=torch.device("cpu"),
        use_multi_epochs_loader=use_multi_epochs_loader,
    )
    for _ in range(2):
        for images, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            digest = hashlib.sha256(images.numpy().tobytes()).hexdigest()
            print(digest, labels.tolist(), loss.item())
