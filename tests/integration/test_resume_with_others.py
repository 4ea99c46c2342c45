import sys

import pytest
from resuming import assert_resumes
from samples import noisy
from test_frameworks import PROGRAMS, run_offline
from torch.utils.data import RandomSampler
from torchdata.stateful_dataloader import sampler as stateful

from zmqloader import ZmqLoader

pytestmark = pytest.mark.timeout(400)

DATASET = noisy(11, size=2)


@pytest.mark.parametrize(
    ("kind", "devices"),
    [("shuffle", 1), ("limited", 1), ("stream", 1), ("shuffle", 2), ("shard", 2)],
)
def test_lightnings_checkpoints(tmp_path, kind, devices):
    run_offline([sys.executable, PROGRAMS / "resume_lightning.py", kind, devices], tmp_path)


SAMPLERS = {
    "random": lambda: stateful.RandomSampler(DATASET),
    "replacement": lambda: stateful.RandomSampler(DATASET, True, 70),
    "torchs": lambda: RandomSampler(DATASET),
    "distributed": lambda: stateful.StatefulDistributedSampler(DATASET, 2, 1),
}


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("batched", [False, True])
def test_torchdatas_samplers(name, batched):
    def make(**placement):
        sampler, size = SAMPLERS[name](), 20 if name == "replacement" else 2
        if batched:
            batches = stateful.BatchSampler(sampler, size, False)
            return ZmqLoader(DATASET, batch_sampler=batches, **placement)
        return ZmqLoader(DATASET, size, sampler=sampler, **placement)

    def set_epoch(loader, epoch):
        if name == "distributed":
            loader.batch_sampler.sampler.set_epoch(epoch)

    assert_resumes(make, {"num_workers": 2}, {"num_workers": 1}, set_epoch=set_epoch)
