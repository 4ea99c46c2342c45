"""Sets up torch and OpenCV for life in a worker, if the dataset has imported them."""

import sys
from typing import Any

from zmqloader._wire.buffers import SMALLEST_POOLED, BufferPool


def prepare_libraries(pool: BufferPool) -> None:
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)

        def new_unshared(cls: Any, size: int, *, device: Any = "cpu") -> Any:
            if size < SMALLEST_POOLED or torch.device(device).type != "cpu":
                return cls(size, device=device)
            return torch.from_numpy(pool.take(size)).untyped_storage()

        # default_collate and its imitators allocate in /dev/shm through this, when in a worker.
        torch.UntypedStorage._new_shared = classmethod(new_unshared)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)  # 1 hangs after a fork


def publish_worker_info(worker_id: int, num_workers: int, seed: int, dataset: Any) -> None:
    """Make `torch.utils.data.get_worker_info()` answer."""
    module: Any = sys.modules.get("torch.utils.data._utils.worker")
    if module:
        module._worker_info = module.WorkerInfo(
            id=worker_id, num_workers=num_workers, seed=seed, dataset=dataset
        )
