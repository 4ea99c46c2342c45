import itertools
import sys

import datasets
import pytest
import webdataset
from resuming import assert_resumes
from samples import noisy
from test_frameworks import PROGRAMS, run_offline
from torch.utils.data import RandomSampler, default_collate
from torchdata.stateful_dataloader import sampler as stateful

from zmqloader import ZmqLoader, ZmqLoaderError

pytestmark = pytest.mark.timeout(400)

DATASET = noisy(11, size=2)


@pytest.mark.parametrize(
    ("kind", "devices"),
    [("shuffle", 1), ("limited", 1), ("stream", 1), ("shuffle", 2), ("shard", 2)],
)
def test_lightnings_checkpoints(tmp_path, kind, devices):
    run_offline([sys.executable, PROGRAMS / "resume_lightning.py", kind, devices], tmp_path)


def test_lightning_makes_its_iterator_before_it_restores(tmp_path):
    run_offline([sys.executable, PROGRAMS / "resume_lightning_early.py"], tmp_path)


def hugging_face_stream(shuffled):
    stream = datasets.Dataset.from_dict({"n": range(12)}).to_iterable_dataset(num_shards=4)
    return stream.shuffle(0, buffer_size=4) if shuffled else stream


def as_tuple(samples):
    return (default_collate(samples)["n"],)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("arguments", [{}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_a_hugging_face_stream(shuffled, sets_epoch, arguments):
    def make():
        return ZmqLoader(hugging_face_stream(shuffled), 4, collate_fn=as_tuple, **arguments)

    def set_epoch(loader, epoch):
        loader.dataset.set_epoch(epoch)

    every = 4 if arguments else 1
    batches = assert_resumes(make, {}, {}, every=every, set_epoch=sets_epoch and set_epoch)
    assert sorted(n for _, (batch,) in batches for n in batch) == sorted([*range(12)] * 2)


@pytest.mark.parametrize("taken", [0, 1])
def test_a_hugging_face_stream_keeps_the_place_and_the_epoch_that_it_was_given(taken):
    used, stream = hugging_face_stream(False), hugging_face_stream(False)
    for one in used, stream:
        one.set_epoch(3)
    samples = iter(used)
    list(itertools.islice(samples, 5))
    stream.load_state_dict(used.state_dict())
    first, second = ZmqLoader(stream, None), ZmqLoader(hugging_face_stream(False), None)
    before = list(itertools.islice(first, taken))
    second.load_state_dict(first.state_dict())
    assert before + list(second) == list(samples)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("streams", [False, True])
def test_other_hugging_face_rows_are_refused_and_the_same_are_not(streams):
    def make(seed, folder="a"):
        rows = [{"file": f"/{folder}/{n}", "x": {"tokens": [[n, 1]]}} for n in range(40)]
        data = datasets.Dataset.from_list(rows).train_test_split(0.2, seed=seed)["train"]
        data = data if folder == "a" else data.flatten_indices(new_fingerprint="other")
        return ZmqLoader(data.to_iterable_dataset(4) if streams else data, 4, collate_fn=list)

    first, same = make(1), make(1, "b")
    list(itertools.islice(first, 2))
    same.load_state_dict(first.state_dict())
    assert len(list(same)) == 6
    with pytest.raises(ZmqLoaderError, match="where the dataset had values"):
        make(2).load_state_dict(first.state_dict())


def test_a_state_that_lacks_the_shuffle_buffer_says_so(monkeypatch):
    first, second = (ZmqLoader(hugging_face_stream(True), 2) for _ in "12")
    with monkeypatch.context() as patch:  # Release 0.1.0 saved the stream's own state.
        patch.setattr("zmqloader._fetch.stream.dataset_place.has_incomplete_state", lambda _: False)
        next(iter(first))
        state = first.state_dict()
    second.load_state_dict(state)
    with pytest.warns(UserWarning, match="will lack those samples"):
        iter(second)


def test_a_webdataset_pipeline_that_counts_its_epochs():
    def make():
        shards = webdataset.SimpleShardList(list("0123456"))
        stages = webdataset.detshuffle(4), webdataset.map(lambda shard: (int(shard["url"]),))
        return ZmqLoader(webdataset.DataPipeline(shards, *stages), 3)

    batches = assert_resumes(make, {}, {}, epochs=3)
    assert batches[0][1] != batches[3][1]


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
