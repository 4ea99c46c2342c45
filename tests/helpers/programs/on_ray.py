"""Pools on a Ray cluster of a head and two CPU nodes. Run it inside `in_container`."""

import sys

import psutil
import pytest
import ray
from faults import hashes, quiet_hashes, seeded
from ray.cluster_utils import Cluster
from samples import noisy
from support import is_alive, wait_until

from zmqloader import PoolError
from zmqloader.ray import start_pools

DATASET = noisy(200)


def server_at(address):
    port = int(address.rpartition(":")[2])
    listening = (c for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN)
    return psutil.Process(next(c.pid for c in listening if c.laddr.port == port))


def wait_for_pools(pools, count, but_not=()):
    def find():
        found = pools.addresses()
        return len(found) == count and not set(found) & set(but_not) and found

    return wait_until(find, f"there are {count} pools")


def check(cluster, nodes):
    expected = quiet_hashes(DATASET)
    with start_pools(2, workers=1, encrypt=True) as pools:
        first = wait_for_pools(pools, 2)
        assert len({node_of(server_at(address), nodes) for address in first}) == 2

        def kill_both():
            server_at(first[0]).kill()
            server_at(first[1]).parent().kill()  # its actor

        assert hashes(seeded(DATASET, pools=pools, encrypt=True), {10: kill_both}) == expected
        wait_for_pools(pools, 2, but_not=first)
        print("restarted")

        events = {10: lambda: pools.scale(1), 50: lambda: pools.scale(2)}
        assert hashes(seeded(DATASET, pools=pools), events) == expected
        servers = list(map(server_at, wait_for_pools(pools, 2)))
        count = ray.remote(num_cpus=0)(lambda copy: len(copy.addresses()))
        assert ray.get(count.remote(pools), timeout=60) == 2
        print("scaled")

        family = [*servers, *(p for server in servers for p in server.children(recursive=True))]
        # All the nodes have one address, so Ray may have attached this process to any of them.
        other = next(n for n in nodes if n.node_id != ray.get_runtime_context().get_node_id())
        events = {10: lambda: cluster.remove_node(other, allow_graceful=False)}
        assert hashes(seeded(DATASET, pools=pools), events) == expected
        print("lost a node")
    wait_until(lambda: not any(map(is_alive, family)), "the pools are gone")
    with pytest.raises(PoolError, match="have been closed"):
        list(seeded(DATASET, pools=pools))
    with pytest.raises(PoolError, match=r"a pool cannot start on .*/no/store does not exist"):
        start_pools(1, workers=1, stores="/no/store")


def node_of(process, nodes):
    raylets = {node.all_processes["raylet"][0].process.pid for node in nodes}
    return next(parent.pid for parent in process.parents() if parent.pid in raylets)


if __name__ == "__main__":
    small = {"object_store_memory": 80 << 20, "plasma_directory": sys.argv[1]}
    cluster = Cluster()
    try:
        cluster.add_node(num_cpus=0, include_dashboard=False, **small)
        nodes = [cluster.add_node(num_cpus=1, **small) for _ in range(2)]
        ray.init(cluster.address)
        check(cluster, nodes)
    finally:
        ray.shutdown()
        cluster.shutdown()
