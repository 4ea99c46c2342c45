"""Keeping thousands of batches under `ulimit -n 256`. DataLoader holds a descriptor for each."""

import resource

import torch
from side_by_side import side_by_side


def scenario(loader_class):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    dataset = [torch.zeros(20_000)] * 3000
    kept = list(loader_class(dataset, num_workers=2))
    return f"kept {len(kept)} batches"


if __name__ == "__main__":
    side_by_side(scenario)
