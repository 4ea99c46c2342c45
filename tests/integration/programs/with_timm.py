import hashlib

import torch
from timm.data import create_dataset, create_loader

torch.manual_seed(0)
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
            print(hashlib.sha256(images.numpy().tobytes()).hexdigest(), labels.tolist())
