"""Tables of pandas, pyarrow, scipy and Hugging Face, and safetensors, travel in a job."""

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import safetensors.torch
import scipy.sparse
import torch
from samples import Computed
from torchvision import tv_tensors
from torchvision.transforms import v2

from zmqloader import ZmqLoader
from zmqloader._ship.pickled_job import PickledJob


def test_tables_give_the_same_rows_on_a_pool(tmp_path, pool):
    numbers = np.arange(300_000)
    frame = pd.DataFrame({"n": numbers, "x": numbers / 2, "when": numbers.astype("M8[s]")})
    frame["text"], frame["kind"] = frame.n.astype(str), pd.Categorical(numbers % 3)
    part, column, table = frame.iloc[1000::2], frame.x, pa.Table.from_pandas(frame)
    sparse = scipy.sparse.csr_array(np.eye(4))
    datasets.Dataset.from_dict({"n": numbers}).save_to_disk(tmp_path / "saved")
    on_disk = datasets.load_from_disk(tmp_path / "saved").select(range(5, 50))
    safetensors.torch.save_file({"x": torch.arange(1e6)}, tmp_path / "a.safetensors")
    weights = safetensors.torch.load_file(tmp_path / "a.safetensors")

    def read(index):
        rows = frame.iloc[index].tolist(), part.iloc[index].tolist(), column[index]
        others = table.slice(index, 1).to_pylist(), on_disk[index], weights["x"][index].item()
        return repr((rows, others, sparse[[index]].toarray()))

    loader = ZmqLoader(Computed(4, read), None, pools=pool.address)
    assert list(loader) == [read(index) for index in range(4)]


def test_a_frames_columns_stay_out_of_the_pickle():
    frame = pd.DataFrame({"x": np.arange(1e6), "when": np.arange(10**6).astype("M8[s]")})
    outline = PickledJob([frame, frame.iloc[10:]], for_pools=False).outline
    assert sum(part.size for part in outline.pickle) < 10_000
    assert sum(part.size for part in outline.arrays) == 16e6


def test_the_options_and_kernels_of_libraries_travel(pool):
    class Flow(tv_tensors.TVTensor): ...

    v2.functional.register_kernel("horizontal_flip", Flow)(lambda flow: -flow.flip(-1))
    flip = v2.RandomHorizontalFlip(1)

    def read(_):
        flipped = flip(torch.arange(2.0).as_subclass(Flow)).tolist()
        kind = type(tv_tensors.Image(torch.ones(1, 1)) + 1).__name__
        return flipped, kind, pd.get_option("display.max_colwidth")

    loader = ZmqLoader(Computed(1, read), collate_fn=list, pools=pool.address)
    with tv_tensors.set_return_type("TVTensor"), pd.option_context("display.max_colwidth", 99):
        assert list(loader) == [[([-1, 0], "Image", 99)]]
    assert list(loader) == [[([-1, 0], "Tensor", 50)]]
