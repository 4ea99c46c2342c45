"""Two DDP ranks and two pools, each in a network namespace. Run it inside `in_container`.

The pools are found by one name. It prints each rank's hashes from a quiet and a troubled run.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

BATCHES = 60
PAUSES = 10, 20, 30, 40, 50
HOSTS = {"rank0": "10.0.0.1", "rank1": "10.0.0.2", "pool0": "10.0.0.3", "pool1": "10.0.0.4"}


def shell(command):
    subprocess.run(command, shell=True, check=True, timeout=30)


def train(folder, rank):
    import torch
    import torch.distributed as dist
    from faults import digest
    from samples import noisy

    from zmqloader import ZmqLoader

    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=2)
    dataset, runs = noisy(4 * BATCHES), []
    sampler = torch.utils.data.DistributedSampler(dataset)
    for where in {"num_workers": 1}, {"pools": "tcp://pools.test:5555"}:
        runs.append([])
        torch.manual_seed(0)
        for number, batch in enumerate(ZmqLoader(dataset, 2, sampler=sampler, **where)):
            runs[-1].append(digest(batch))
            dist.all_reduce(batch[1])
            if "pools" in where and number in PAUSES:
                print(flush=True)
                input()
    print(json.dumps(runs))
    dist.destroy_process_group()


class Cluster:
    def __init__(self, folder):
        self.folder, self.processes = folder, []
        self.list_pools("pool0")
        (folder / "host.conf").write_text("multi on\n")
        shell(f"mount -t tmpfs tmpfs /run && mount --bind '{folder}/hosts' /etc/hosts")
        shell("ip link add switch type bridge && ip link set switch up")
        for host, address in HOSTS.items():
            shell(
                f"ip netns add {host} && ip link add {host} type veth peer name eth0 netns {host}"
                f" && ip link set {host} master switch up && ip -n {host} link set lo up"
                f" && ip -n {host} addr add {address}/24 dev eth0 && ip -n {host} link set eth0 up"
            )

    def list_pools(self, *hosts):
        lines = ["127.0.0.1 localhost", *(f"{HOSTS[host]} pools.test" for host in hosts)]
        (self.folder / "hosts").write_text("\n".join(lines) + "\n")

    def start(self, host, *arguments):
        settings = {"GLOO_SOCKET_IFNAME": "eth0", "RESOLV_HOST_CONF": f"{self.folder}/host.conf"}
        with open(self.folder / f"{host}.log", "w") as log:
            self.processes.append(
                subprocess.Popen(
                    ["ip", "netns", "exec", host, sys.executable, *map(str, arguments)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                    env={**os.environ, **settings},
                )
            )
        return self.processes[-1]

    def serve(self, host):
        pool = self.start(host, "-m", "zmqloader", "serve", "--bind=0.0.0.0:5555", "--workers=2")
        assert "Serving" in pool.stdout.readline()
        return pool

    def wait_for_both_ranks_at(self, host):
        from support import wait_until

        log = self.folder / f"{host}.log"
        wait_until(lambda: log.read_text().count("joined") >= 2, f"both ranks are at {host}")


def direct(cluster):
    ranks = [cluster.start(f"rank{rank}", __file__, cluster.folder, rank) for rank in range(2)]
    first, second = cluster.serve("pool0"), cluster.serve("pool1")

    def join():
        cluster.list_pools("pool0", "pool1")
        cluster.wait_for_both_ranks_at("pool1")

    def restart_one_and_lose_the_other():
        first.kill()
        first.wait(30)
        shell("ip link set pool0 master switch")
        cluster.serve("pool0")
        cluster.wait_for_both_ranks_at("pool0")
        second.kill()

    for fault in (
        join,
        lambda: shell(
            "ip netns exec pool1 tc qdisc add dev eth0 root tbf rate 200kbit burst 9k limit 1m"
        ),
        lambda: shell("ip netns exec pool1 tc qdisc del dev eth0 root"),
        lambda: shell("ip link set pool0 nomaster"),  # a black hole: no packet, and no reset
        restart_one_and_lose_the_other,
    ):
        assert [rank.stdout.readline() for rank in ranks] == ["\n", "\n"]
        fault()
        for rank in ranks:
            print(file=rank.stdin, flush=True)
    print(json.dumps([json.loads(rank.stdout.readline()) for rank in ranks]))


if __name__ == "__main__":
    if len(sys.argv) > 2:
        train(Path(sys.argv[1]), int(sys.argv[2]))
    else:
        cluster = Cluster(Path(sys.argv[1]))
        try:
            direct(cluster)
        finally:
            for process in cluster.processes:
                process.kill()
