"""One rank that reads streams with DataLoader. Given "kill", it kills a worker in the last two."""

import json
import os
import random
import signal
import sys
from pathlib import Path

import datasets
import torch
import webdataset
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
torch.manual_seed(rank)


def augment(number):
    return {"number": number, "noise": random.random(), "pid": os.getpid()}


def read_epochs(dataset, kill=False):
    loader, epochs = DataLoader(dataset, 2, num_workers=2), [[], []]
    for epoch, batches in enumerate(epochs):
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        makers = []
        for batch in loader:
            makers.append(int(batch["pid"][0]))
            batches.append({key: batch[key].tolist() for key in ("number", "noise")})
            if kill and len(batches) == 3:
                os.kill(makers[-1], signal.SIGKILL)
        assert len(set(makers)) == 2 + kill, makers
    return epochs


tars = (
    webdataset.WebDataset("{0..7}.tar", shardshuffle=False, nodesplitter=webdataset.split_by_node)
    .compose(webdataset.detshuffle(5))
    .decode()
    .map(lambda sample: augment(sample["cls"]))
)
lines = datasets.load_dataset("json", data_files="*.jsonl", split="train", streaming=True)
shuffled, in_order = (
    split_dataset_by_node(stream, rank, 2).map(augment, input_columns="number")
    for stream in (lines.shuffle(0, buffer_size=5), lines)
)
streams = {
    "webdataset": read_epochs(tars),
    "shuffled": read_epochs(shuffled, kill="kill" in sys.argv),
    "in order": read_epochs(in_order, kill="kill" in sys.argv),
}
Path(f"streams{rank}.json").write_text(json.dumps(streams))
torch.distributed.destroy_process_group()
