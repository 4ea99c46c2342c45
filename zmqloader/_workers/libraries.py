"""Sets up torch and OpenCV for life in a worker, if and when the dataset imports them."""

import sys
from typing import Any

from zmqloader._base.import_hooks import when_imported
from zmqloader._codec.buffers import SMALLEST_POOLED, BufferPool
from zmqloader._fetch.collate import accept_any_strides


class Libraries:
    def __init__(self, pool: BufferPool, worker_id: int, num_workers: int) -> None:
        self._pool = pool
        self._identity = {"id": worker_id, "num_workers": num_workers}
        self._assignment: tuple[int, Any] = (0, None)
        when_imported("torch", self._prepare_torch)
        when_imported("cv2", lambda cv2: cv2.setNumThreads(0))  # 1 hangs after a fork

    def publish_worker_info(self, seed: int, dataset: Any) -> None:
        """Make `torch.utils.data.get_worker_info()` answer."""
        if seed != self._assignment[0] or dataset is not self._assignment[1]:
            self._assignment = seed, dataset
            when_imported("torch", self._publish)

    def _publish(self, _torch: Any) -> None:
        module: Any = sys.modules["torch.utils.data._utils.worker"]
        seed, dataset = self._assignment
        module._worker_info = module.WorkerInfo(**self._identity, seed=seed, dataset=dataset)

    def _prepare_torch(self, torch: Any) -> None:
        def new_unshared(cls: Any, size: int, *, device: Any = "cpu") -> Any:
            if size < SMALLEST_POOLED or torch.device(device).type != "cpu":
                return cls(size, device=device)
            return torch.from_numpy(self._pool.take(size)).untyped_storage()

        torch.set_num_threads(1)
        # default_collate and its imitators allocate in /dev/shm through this, when in a worker.
        torch.UntypedStorage._new_shared = classmethod(new_unshared)
        accept_any_strides()
