"""This module serves a pool's status over HTTP, for Prometheus (`serve --metrics`)."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from zmqloader._base.errors import PoolError
from zmqloader._wire.addresses import host_and_port, join_address

# These are the metrics' descriptions, by their keys in the status. Anyone who can reach the port
# can read the metrics, so they hold only counts and no names.
_GAUGES = {
    "workers": "Workers that may work at once",
    "busy_workers": "Workers that are at work",
    "trainers": "Loaders that use the pool",
    "open_tasks": "Batches that are queued or being made",
    "draining": "1 once the pool has been told to stop",
}
_COUNTERS = {
    "batches": "Batches made",
    "samples": "Samples in those batches",
    "bytes": "Bytes in those batches",
    "dataset_seconds": "Time that workers spent in datasets",
    "collate_seconds": "Time that workers spent collating",
    "replaced_samples": "Samples that failed and were replaced",
    "failed_batches": "Batches that raised an error",
    "restarts": "Workers that died and were replaced",
}


class Metrics(Collector):
    """An HTTP server that gives out the counts in `status` as Prometheus metrics.

    The pool replaces `status` once a second. The server's threads read nothing else of the pool, so
    they need no lock.
    """

    def __init__(self, address: str, status: dict[str, Any]) -> None:
        self.status = status
        registry = CollectorRegistry()
        registry.register(self)
        host, port = host_and_port(address)
        try:
            self._server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise PoolError(f"cannot serve metrics on {host}:{port}: {error.strerror}") from None
        self.url = f"{join_address(host, self._server.server_port)}/metrics".replace(
            "tcp", "http", 1
        )

    def collect(self) -> Iterator[Metric]:
        status = self.status
        clients = status["clients"]
        values = {
            **status,
            "trainers": len(clients),
            "open_tasks": sum(c["tasks"] for c in clients),
        }
        for kind, texts in (GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS):
            for name, text in texts.items():
                yield kind(f"zmqloader_{name}", text, value=float(values[name]))

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
