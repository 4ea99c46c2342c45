"""Runs the pools and the trainer in FOLDER/plan.json, each on a host of its own.

Run it inside `in_container`. Each container's output goes to FOLDER/HOST.log. When the trainer has
ended, the pools are stopped as an engine stops them. It prints what it saw of each container.
"""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

TRAINING_SECONDS, STARTING_SECONDS, GRACE_SECONDS = 150, 60, 30


def shell(command):
    subprocess.run(command, shell=True, check=True, timeout=30)


class Container:
    def __init__(self, folder, host, address, command, ready_port, cpus):
        self.host, self._address, self._port = host, address, ready_port
        self._log = folder / f"{host}.log"
        shell(
            f"ip netns add {host} && ip link add {host} type veth peer name eth0 netns {host}"
            f" && ip link set {host} master switch up && ip -n {host} link set lo up"
            f" && ip -n {host} addr add {address}/24 dev eth0 && ip -n {host} link set eth0 up"
        )
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                ["ip", "netns", "exec", host, *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-cpus:]),
            )

    def wait_until_ready(self):
        deadline = time.monotonic() + STARTING_SECONDS
        while "Serving on" not in self._log.read_text():
            assert self.process.poll() is None and time.monotonic() < deadline, self.host
            time.sleep(0.05)
        if self._port:
            socket.create_connection((self._address, self._port), STARTING_SECONDS).close()

    def stop(self):
        (first,) = psutil.Process(self.process.pid).children()
        root = Path(f"/proc/{first.pid}/root")
        shm = os.statvfs(root / "dev/shm")
        seen = {
            "shm_bytes": shm.f_blocks * shm.f_frsize,
            "is_read_only": bool(os.statvfs(root).f_flag & os.ST_RDONLY),
            "zombies": sum(child.status() == psutil.STATUS_ZOMBIE for child in first.children()),
        }
        first.terminate()
        return {**seen, "exit_code": self.process.wait(GRACE_SECONDS)}


def main(folder):
    shell("mount -t tmpfs tmpfs /run && ip link add switch type bridge")
    shell("ip addr add 10.0.0.254/24 dev switch && ip link set switch up")
    *plans, last = json.loads((folder / "plan.json").read_text())
    pools = [Container(folder, **plan) for plan in plans]
    for pool in pools:
        pool.wait_until_ready()
    trainer = Container(folder, **last)
    seen = {trainer.host: {"exit_code": trainer.process.wait(TRAINING_SECONDS)}}
    print(json.dumps(seen | {pool.host: pool.stop() for pool in pools}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
