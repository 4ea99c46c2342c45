from torch.utils.data import Dataset


class Twelve(Dataset):
    epoch = 0

    def __len__(self):
        return 12

    def set_epoch(self, epoch):
        self.epoch = epoch


class Apply(Twelve):
    def __init__(self, function):
        self.function = function

    def __getitem__(self, index):
        return self.function(index)


def each_epoch(loader, epochs):
    for epoch in epochs:
        loader.dataset.set_epoch(epoch)
        yield list(loader)
