"""Runs what the manual and the examples show, and follows the manual's links."""

import ast
import re
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from packing import coco, hdf5, jpeg, npy, parquet, png, write_files, zipped
from recordings import frame_files, movie, sound
from support import ROOT, environment, in_container, need, run

import zmqloader
from zmqloader._cli import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PRELUDE = "import torch\ndataset = torch.utils.data.TensorDataset(torch.arange(100))\n"


# Stands in for a second machine called cpu1: its name leads to loopback, and its home is a folder.
# `serve` starts a pool in the background, and waits until it listens. A pool on cpu1 cannot see
# the trainer's files.
TWO_MACHINES = r"""
echo "127.0.0.1 localhost cpu1 $(uname -n)" > ../hosts
mount --bind ../hosts /etc/hosts
torchrun() { python -m torch.distributed.run "$@"; }
scp() { test "$4" = cpu1: && cp "$1" "$2" "$3" ../cpu1; }
on_cpu1() { unshare --mount sh -ec 'cd ../cpu1; mount -t tmpfs tmpfs ../trainer; "$@"' sh "$@"; }
serve() {
    : > ../log
    "$@" >> ../log &
    until grep "Serving on" ../log; do kill -0 $!; sleep 0.1; done
}
"""

# The names that the pages' short examples use without defining them.
EXAMPLE_NAMES = """
import logging, math, os, random, types
from pathlib import Path
import numpy as np, torch
from zmqloader import ShardSampler, StoreDataset, ZmqLoader, vision
crop = vision.RandomResizedCrop(32)
dataset = val_set = StoreDataset("train.lmdb", fields=("image", "label"), decoders={"image": crop})
loader = ZmqLoader(dataset, 64)
state, rank, my_dataset = loader.state_dict(), 0, types.SimpleNamespace()
make_model, train_step = lambda: torch.nn.Linear(1, 1), lambda images, labels: None
model = make_model()
"""
# Messages that the code joins from several strings.
JOINED_MESSAGES = {
    "cannot reach the pool at": "cannot reach … the pool at",
    "refused the key in": "refused the key",
    "workers died making batch": "workers died making",
}


def blocks(language, page=PAGES[0]):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def photos(folder, count=12):
    write_files(folder, {f"photos/{'ab'[n % 2]}/{n}.jpg": jpeg(160, 120, n) for n in range(count)})


def run_shell(script, folder, seconds=110):
    """Return the script's output. It has only loopback, and all that it starts ends with it."""
    env = environment()
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    command = in_container(["sh", "-ec", script], alone=True)
    return run(command, cwd=folder, env=env, seconds=seconds).stdout


def test_the_readme(tmp_path):
    """`make demo` has a test of its own."""
    need("jpegtran")
    photos(tmp_path)
    one_word, tuned = blocks("python")
    (tmp_path / "train.py").write_text(
        PRELUDE + "print(len(list(torch.utils.data.DataLoader(dataset, 20, num_workers=1))), 'run')"
    )
    (tmp_path / "readme.py").write_text(
        f"{PRELUDE}{one_word}print(len(list(loader)), 'batches')\n{tuned}print(images.shape)"
    )
    lines = [line.partition("#")[0] for block in blocks("sh") for line in block.splitlines()]
    commands = [line + "&" * ("serve" in line) for line in lines if line.startswith("zmqloader")]
    assert len(commands) == 5
    output = run_shell("\n".join([*commands, "python readme.py"]), tmp_path)
    for text in (
        "Tiled 12 of 12",
        "intact",
        "5 run",
        "Checked 1 loader",
        "2 batches",
        "12 samples in",
        "[12, 3, 224, 224]",
    ):
        assert text in output


@pytest.mark.timeout(300)
def test_getting_started(tmp_path):
    """Runs every command and script on the page, in the page's order."""
    need("jpegtran")
    page, folder = ROOT / "docs/getting-started.md", tmp_path / "trainer"
    (tmp_path / "cpu1").mkdir()
    photos(folder, 80)
    write_files(folder, dict(zip(["load.py", "train.py"], blocks("python", page), strict=True)))
    commands = "".join(blocks("sh", page))
    commands = re.sub(r"(?m)^(?=zmqloader serve.*--store)", "serve on_cpu1 ", commands)
    commands = re.sub(r"(?m)^(?=zmqloader serve)", "serve ", commands)
    output = run_shell(TWO_MACHINES + commands, folder, seconds=290)
    for text in (
        "Tiled 80 of 80",
        "Drew preview.png",
        "torch.uint8 [32, 224, 224, 3] -> torch.float32 [32, 3, 224, 224]",
        "Serving on tcp://127.0.0.1:5555 with 2 workers",
        "workers     2, 0 busy",
    ):
        assert text in output
    # In each run, rank 0 takes half of the samples for 3 epochs, and gets them from the pool.
    assert output.count("120 samples in") == 2
    sources = re.findall(r"(?m)^(tcp://\S+) +[\d.]+ +6 ", output)
    assert sources == ["tcp://127.0.0.1:5555", "tcp://cpu1:5556"]
    losses = re.findall(r"epoch \d: loss [\d.]+", output)
    assert len(losses) == 6
    assert losses[:3] == losses[3:]


def write_sources(folder):
    """Write the inputs that docs/packing.md describes."""
    photo, mask, array = jpeg(48, 32), png(size=(48, 32)), npy(np.zeros((2, 3)))
    files = {"birds.csv": blocks("text", ROOT / "docs/packing.md")[0]}
    for name in "0001", "0002":
        images = "photos/cat unlabelled pets/train/cat pets/train/dog pets/val/cat birds"
        images += " scenes/images drives/rgb detection/images loose"
        files |= {f"{place}/{name}.jpg": photo for place in images.split()}
        files |= {f"{place}/{name}.png": mask for place in ("scenes/masks", "drives/gt")}
        files[f"detection/labels/{name}.txt"] = "0 0.5 0.5 0.2 0.2\n"
        files |= {f"loose/{name}.cls": "1", f"clips/{name}.npy": array}
        files |= {f"sr/HR/{name}.jpg": jpeg(96, 64), f"sr/LR/X2/{name}x2.jpg": photo}
        files |= frame_files(f"sequences/{name}", ["frame1.png", "frame2.png"])
        files |= {f"speech/{name}.wav": sound(), f"speech/{name}.txt": "hello"}
        files |= {f"sounds/bell/{name}.wav": sound(40_000), f"films/archery/{name}.mp4": movie(16)}
        files |= {f"scans/{name}.h5": hdf5({"x": [1]}), "digits.h5": hdf5({"x": [1]})}
    box = {"image_id": 0, "category_id": 3, "bbox": [1, 1, 9, 9]}
    files["coco/annotations/instances_train.json"] = coco(["1.jpg"], [box], size=(48, 32))
    files |= {"coco/train/1.jpg": photo, "download.zip": zipped({"flowers/rose/1.jpg": photo})}
    files["hub/data/train-00000-of-00001.parquet"] = parquet({"image": [photo]})
    write_files(folder, files)
    photos(folder, 80)
    np.savez(folder / "digits.npz", train_x=np.zeros((5, 8, 8), np.uint8), train_y=np.arange(5))
    (folder / "shards").mkdir()
    with tarfile.open(folder / "shards/0.tar", "w") as shard:
        shard.add(folder / "loose", ".")


@pytest.mark.timeout(300)
def test_the_short_examples(tmp_path):
    """Runs the commands that make and read stores, and then each page's Python in its order."""
    need("jpegtran")
    folder = tmp_path / "trainer"
    write_sources(folder)
    script = TWO_MACHINES
    for name in "packing", "images", "stores", "audio-video":
        commands = "".join(blocks("sh", ROOT / f"docs/{name}.md"))
        script += re.sub(r"zmqloader pack(?!.*--append)", r"\g<0> --overwrite", commands)
    script += "serve zmqloader serve --workers 1 --store train.lmdb\npython examples.py"
    program = ""
    for page in PAGES[1:]:
        if page.stem not in ("getting-started", "architecture", "performance", "wire-protocol"):
            elsewhere = r'\.ray |\.fit\(|"s3://'  # Other tests have what these need.
            examples = [b for b in blocks("python", page) if not re.search(elsewhere, b)]
            source = "".join([EXAMPLE_NAMES, *examples])
            program += f"exec(compile({source!r}, {page.name!r}, 'exec'), {{}})\n"
    write_files(folder, {"examples.py": program})
    output = run_shell(script, folder, seconds=290)
    assert set(re.findall(r"\(--layout (\S+)\)", output)) == set(
        re.findall(r"(?m)^\| \[`(\S+)`\]", (ROOT / "docs/packing.md").read_text())
    )
    assert "0 samples were replaced" in output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_python_example_compiles(page):
    for block in blocks("python", page):
        compile(block, page.name, "exec")


def test_troubleshooting_quotes_the_real_messages():
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("zmqloader/**/*.py"))
    constants = (node for tree in trees for node in ast.walk(tree) if type(node) is ast.Constant)
    texts = "\n".join(node.value for node in constants if isinstance(node.value, str))
    cells = re.findall(r"(?m)^\| (`.*?`) \|", (ROOT / "docs/troubleshooting.md").read_text())
    assert cells
    for quote in re.findall(r"`(.*?)`", " ".join(cells)):
        for words in JOINED_MESSAGES.get(quote, quote).split("…"):
            assert words.strip() in texts, quote


def test_the_video_example():
    output = run([sys.executable, ROOT / "examples/video_flow.py"]).stdout
    assert output.count("(8, 3, 64, 64, 3): 8 of 8 follow their flow") == 4


@pytest.mark.parametrize("name", ["super_resolution", "speech", "frame_interpolation"])
def test_an_example_goes_from_files_to_training_on_a_pool(name):
    output = run([sys.executable, ROOT / f"examples/{name}.py"]).stdout
    losses = list(map(float, re.findall(r"epoch \d: loss ([\d.]+)", output)))
    assert len(losses) == 4 and losses[-1] < losses[0]
    assert re.search(r"(?m)^tcp://127.0.0.1:", output)


def test_the_remote_pool_example(pool):
    output = run([sys.executable, ROOT / "examples/remote_pool.py", pool.address]).stdout
    assert pool.address in output
    assert output.endswith("The same as in this process: True\n")


def test_the_ddp_example_goes_on_from_its_checkpoint(tmp_path):
    photos(tmp_path)
    run([sys.executable, "-m", "zmqloader", "pack", "photos", "store"], cwd=tmp_path)
    env = environment(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    command = [sys.executable, ROOT / "examples/train_ddp.py", "store", "--checkpoint=last.pt"]
    for epoch in range(2):
        options = [f"--epochs={epoch + 1}", f"--init-method=file://{tmp_path}/meet{epoch}"]
        output = run(command + options, cwd=tmp_path, env=env | {"GLOO_SOCKET_IFNAME": "lo"}).stdout
        assert re.findall(r"epoch (\d)  loss", output) == [str(epoch)]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text())
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{name}#{anchor}"


def test_every_public_name_and_option_is_in_the_manual():
    reference = (ROOT / "docs/reference.md").read_text()
    decoders = *zmqloader.vision.__all__, *zmqloader.audio.__all__, *zmqloader.video.__all__
    for name in *zmqloader.__all__, *decoders, *main.commands:
        assert re.search(rf"`(\w+\.)?{name}\b", reference), name
    manual = "".join(page.read_text() for page in PAGES)
    for command in main.commands.values():
        for flag in (flag for option in command.params for flag in option.opts):
            assert not flag.startswith("--") or flag in manual, flag
