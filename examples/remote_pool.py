"""Has a pool make the batches of an ordinary dataset, and shows that they are the same as here.

On a CPU node:    zmqloader serve --bind tcp://0.0.0.0:5555
On the trainer:   python examples/remote_pool.py tcp://NODE:5555

Both need the same key file, ~/.config/zmqloader/key. The pool needs no copy of this script.
"""

import argparse
import socket
import time

import numpy as np
import torch

from zmqloader import ZmqLoader


class NoisyWaves:
    def __len__(self) -> int:
        return 128

    def __getitem__(self, index: int) -> tuple[np.ndarray, str]:
        time.sleep(0.01)  # as decoding would take
        wave = np.sin(np.linspace(0, index, 16_000)) + np.random.normal(0, 0.1, 16_000)
        return wave.astype(np.float32), socket.gethostname()


def epoch(**placement: object) -> tuple[torch.Tensor, set[str], object]:
    torch.manual_seed(0)
    with ZmqLoader(NoisyWaves(), batch_size=8, shuffle=True, **placement) as loader:
        waves, hosts = zip(*loader, strict=True)
        return torch.cat(waves), {host for batch in hosts for host in batch}, loader.stats()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pools", nargs="+", metavar="tcp://HOST:PORT")
    remote, hosts, stats = epoch(pools=parser.parse_args().pools)
    print(f"Made on {', '.join(sorted(hosts))}\n{stats}")
    print(f"The same as in this process: {torch.equal(remote, epoch()[0])}")


if __name__ == "__main__":
    main()
