"""The whole job on one machine: make images, pack them, start a pool, train on two DDP ranks."""

import os
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from PIL import Image, ImageDraw

RANKS = 2
IMAGES_PER_CLASS = 500
LOOPBACK = {"linux": "lo", "darwin": "lo0"}  # On Windows, its name depends on the language.
ZMQLOADER = [sys.executable, "-m", "zmqloader"]


def draw_shapes(root: Path) -> None:
    rng = random.Random(0)
    for shape in "cross", "disc", "ring", "square":
        (root / shape).mkdir(parents=True)
        for number in range(IMAGES_PER_CLASS):
            image = Image.new("RGB", (40, 40), tuple(rng.randrange(100) for _ in "RGB"))
            ink = tuple(rng.randrange(140, 256) for _ in "RGB")
            x, y, radius = rng.randint(16, 24), rng.randint(16, 24), rng.randint(6, 11)
            box = x - radius, y - radius, x + radius, y + radius
            draw = ImageDraw.Draw(image)
            if shape == "cross":
                draw.line((x - radius, y, x + radius, y), ink, 3)
                draw.line((x, y - radius, x, y + radius), ink, 3)
            elif shape == "square":
                draw.rectangle(box, ink)
            else:
                draw.ellipse(box, ink if shape == "disc" else None, ink, 2)
            image.save(root / shape / f"{number:03}.jpg", quality=90)


def start(stack: ExitStack, command: list, **options: object) -> subprocess.Popen:
    process = stack.enter_context(subprocess.Popen(command, text=True, **options))
    stack.callback(process.terminate)
    return process


def rank_environment(rank: int) -> dict[str, str]:
    environment = {
        **os.environ,
        **dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(RANKS)),
        "OMP_NUM_THREADS": "1",
    }
    if loopback := LOOPBACK.get(sys.platform):
        environment.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if not os.access("/dev/shm", os.W_OK):
        environment["NCCL_SHM_DISABLE"] = "1"
    return environment


def wait_for(ranks: list[subprocess.Popen]) -> None:
    """A rank that fails would leave the other waiting for it."""
    while True:
        codes = [rank.poll() for rank in ranks]
        if any(codes):
            sys.exit("A rank failed.")
        if None not in codes:
            return
        time.sleep(0.1)


def main() -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="zmqloader-demo-")))
        images, store, key = folder / "shapes", folder / "shapes.lmdb", folder / "key"
        draw_shapes(images)
        for arguments in ("pack", images, store, "--quality=90"), ("info", store), ("keygen", key):
            print(f"\n$ zmqloader {' '.join(map(str, arguments))}", flush=True)
            subprocess.run([*ZMQLOADER, *arguments], check=True)
        os.environ["ZMQLOADER_KEY_FILE"] = str(key)

        serve = ["serve", "--bind", "tcp://127.0.0.1:0", "--workers", "2"]
        print(f"\n$ zmqloader {' '.join(serve)}", flush=True)
        banner = start(stack, [*ZMQLOADER, *serve], stdout=subprocess.PIPE).stdout.readline()
        address = re.search(r"tcp://\S+", banner)
        if address is None:
            sys.exit("The pool did not start.")
        print(f"{banner}\nTraining on {RANKS} ranks", flush=True)

        train = [sys.executable, Path(__file__).with_name("train_ddp.py"), store]
        train += ["--size=32", "--least-area=0.6", "--val", store]
        train += ["--pool", address[0], "--init-method", (folder / "rendezvous").as_uri()]
        wait_for([start(stack, train, env=rank_environment(rank)) for rank in range(RANKS)])


if __name__ == "__main__":
    main()
