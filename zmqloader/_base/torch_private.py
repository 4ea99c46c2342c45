"""Wraps every use of a private name of torch. Look here first when a new torch breaks something.

Torch is imported only inside functions, so that pools and workers can start without it. Our loader
and iterator also define the private methods that DataLoader and frameworks call on them.
"""

import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

COLLATE_MODULE = "torch.utils.data._utils.collate"


def index_sampler_of(loader: Any) -> Any:
    """Return what gives each batch's indices: the batch sampler, or else the sampler."""
    return loader._index_sampler


def is_batched(loader: Any) -> bool:
    """Return True if the loader collates several samples into each batch."""
    return bool(loader._auto_collation)


def reported_length_of(loader: Any) -> int | None:
    """Return the length of the loader's IterableDataset, if `len(loader)` has asked for it."""
    length: int | None = loader._IterableDataset_len_called
    return length


def replace_get_iterator(make_iterator: Callable[[Any], Any]) -> None:
    """Have every DataLoader use `make_iterator(loader)`, or its own iterator if that is None."""
    from torch.utils.data import DataLoader

    original = DataLoader._get_iterator

    def get_iterator(loader: Any) -> Any:
        iterator = make_iterator(loader)
        return original(loader) if iterator is None else iterator

    DataLoader._get_iterator = get_iterator  # type: ignore[method-assign, assignment]


def before_each_torch_iterator(callback: Callable[[Any], None]) -> None:
    """Call `callback(loader)` whenever one of torch's own iterators, or a subclass, is made."""
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    original = _BaseDataLoaderIter.__init__

    def start(iterator: Any, loader: Any) -> None:
        callback(loader)
        original(iterator, loader)

    _BaseDataLoaderIter.__init__ = start  # type: ignore[method-assign, assignment]


def base_iterator_class() -> type:
    """Return the class from which all of torch's own iterators derive."""
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    return _BaseDataLoaderIter


def is_called_by_torch_iterator() -> bool:
    """Return True if one of torch's own iterators is asking its sampler for indices."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(frame.f_code.co_name == "_next_index" for frame in frames)


def pin_batch(batch: Any) -> Any:
    """Pin the batch as DataLoader does. Tensors that are pinned already are not copied."""
    from torch.utils.data._utils.pin_memory import pin_memory

    return pin_memory(batch)


def is_profiling() -> bool:
    return bool(sys.modules["torch"]._C._autograd._profiler_enabled())


def datapipe_world() -> tuple[int, int]:
    """Return the world size and the rank by which DataLoader shards a DataPipe."""
    from torch.utils.data.dataloader import _get_distributed_settings

    world: tuple[int, int] = _get_distributed_settings()
    return world


def with_datapipe_sharding(worker_init_fn: Callable[[int], None] | None) -> Callable[[int], None]:
    """Return a worker_init_fn that first gives the worker its shard of a DataPipe."""
    from torch.utils.data.dataloader import _sharding_worker_init_fn

    return partial(_sharding_worker_init_fn, worker_init_fn, *datapipe_world())


def draw_datapipe_seed(generator: Any, process_group: Any) -> int:
    """Draw the seed that a DataPipe shuffles with. All ranks of the group get the same one."""
    from torch.utils.data.dataloader import _share_dist_seed

    return int(_share_dist_seed(generator, process_group))


def set_worker_info(**fields: Any) -> None:
    """Make `torch.utils.data.get_worker_info()` answer with these fields."""
    module: Any = sys.modules["torch.utils.data._utils.worker"]
    module._worker_info = module.WorkerInfo(**fields)


def replace_shared_allocator(allocate: Callable[..., Any]) -> None:
    """Replace what `default_collate` and its imitators call in a worker to get /dev/shm memory.

    `allocate` takes the storage's class, a size in bytes, and the keyword `device`.
    """
    sys.modules["torch"].UntypedStorage._new_shared = classmethod(allocate)


def collate_rules() -> dict[Any, Callable[..., Any]]:
    """Return `default_collate`'s functions by type. It is empty until torch is imported."""
    module = sys.modules.get(COLLATE_MODULE)
    return module.default_collate_fn_map if module else {}


def collate_numpy_arrays(arrays: list[Any], rules: Any) -> Any:
    """Collate arrays as `default_collate` does. `rules` is a dict like `collate_rules()`."""
    return sys.modules[COLLATE_MODULE].collate_numpy_array_fn(arrays, collate_fn_map=rules)


def split_tensor(tensor: Any) -> tuple[Any, type, bool, Any]:
    """Return a plain view of the tensor, its class, its `requires_grad` and its attributes."""
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunctionSubclass():
        plain, requires_grad = tensor.detach().as_subclass(torch.Tensor), tensor.requires_grad
    return plain, type(tensor), requires_grad, torch._utils._get_obj_state(tensor)


def rebuild_tensor(plain: Any, kind: type, requires_grad: bool, attributes: Any) -> Any:
    """Undo `split_tensor`."""
    import torch

    arguments = kind, plain, requires_grad
    return torch._tensor._rebuild_from_type_v2(
        torch.Tensor._make_subclass, kind, arguments, attributes or {}
    )


def can_swap_memory() -> bool:
    """Return False for an older torch, such as 2.11, which lacks what `swap_memory` needs."""
    return hasattr(sys.modules["torch"].UntypedStorage, "_swap_data_ptr_")


def swap_memory(storage: Any, other: Any) -> None:
    """Exchange the memory of two storages of one size."""
    storage._swap_data_ptr_(other)


def split_typed_storage(storage: Any) -> tuple[Any, Any]:
    """Return a TypedStorage's bytes, as an UntypedStorage, and its dtype."""
    return storage._untyped_storage, storage.dtype


def rebuild_typed_storage(untyped: Any, dtype: Any) -> Any:
    """Undo `split_typed_storage`, without the warning that TypedStorage is deprecated."""
    import torch

    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def pretend_process_group(rank: int, world_size: int, backend: str) -> None:
    """Make `torch.distributed` answer as in that rank. A collective raises, as it has no peers."""
    from torch.distributed import distributed_c10d

    c10d: Any = distributed_c10d
    group = c10d.ProcessGroup(rank, world_size)
    c10d._world.pg_map[group] = backend, None
    c10d._world.pg_group_ranks[group] = {number: number for number in range(world_size)}
    c10d._update_default_pg(group)


def device_of_storage(storage: Any) -> Any:
    """Return a storage's device. Asking a TypedStorage itself would give a deprecation warning."""
    return getattr(storage, "_untyped_storage", storage).device


def skip_sharing_while(is_skipped: Callable[[], bool]) -> None:
    """Make `share_memory_()` leave a tensor where it is, whenever `is_skipped()` is true."""
    storage_class = sys.modules["torch"].UntypedStorage
    original = storage_class.share_memory_

    def share_memory_(storage: Any, *arguments: Any, **keywords: Any) -> Any:
        return storage if is_skipped() else original(storage, *arguments, **keywords)

    storage_class.share_memory_ = share_memory_


def skip_worker_count_warning(is_skipped: Callable[[Any], bool]) -> None:
    """Keep the loaders for which `is_skipped` is true from warning of too many workers."""
    from torch.utils.data import DataLoader

    original = DataLoader.check_worker_number_rationality

    def check(loader: Any) -> None:
        if not is_skipped(loader):
            original(loader)

    DataLoader.check_worker_number_rationality = check  # type: ignore[method-assign, assignment]


def before_each_v2_step(v2: Any, callback: Callable[[Any, list[Any], list[bool]], None]) -> None:
    """Call `callback` with each of torchvision's v2 steps, its inputs, and which it will change."""
    original = v2.Transform._needs_transform_list

    def choose(step: Any, inputs: list[Any]) -> list[bool]:
        is_taken: list[bool] = original(step, inputs)
        callback(step, inputs, is_taken)
        return is_taken

    v2.Transform._needs_transform_list = choose


def v2_group_of(kind: type) -> str:
    """Return the family of one of torchvision's v2 classes, such as "geometry" or "color"."""
    return kind.__module__.rpartition("._")[2]


# Where torchvision keeps the choice that `tv_tensors.set_return_type` makes.
TV_RETURN_TYPE = "torchvision.tv_tensors._torch_function_helpers", "_TORCHFUNCTION_SUBCLASS"
# The dicts, or dicts of dicts, in which users register a function for a type.
COLLATE_REGISTRY = COLLATE_MODULE, "default_collate_fn_map"
KERNEL_REGISTRY = "torchvision.transforms.v2.functional._utils", "_KERNEL_REGISTRY"
