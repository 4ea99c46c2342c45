"""Runs what the README and the examples show, and follows the manual's links."""

import re
import sys
from pathlib import Path

import pytest
from packing import jpeg, write_files
from support import ROOT, environment, in_container, need, run

import zmqloader
from zmqloader._cli import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PRELUDE = "import torch\ndataset = torch.utils.data.TensorDataset(torch.arange(100))\n"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[0].read_text(), re.DOTALL)


def photos(folder):
    write_files(folder, {f"photos/{'ab'[n % 2]}/{n}.jpg": jpeg(160, 120, n) for n in range(12)})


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
    assert len(commands) == 4
    script = "\n".join([*commands, "python readme.py"])
    env = environment()
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    done = run(in_container(["sh", "-ec", script], alone=True), cwd=tmp_path, env=env, seconds=110)
    for text in (
        "Tiled 12 of 12",
        "intact",
        "5 run",
        "2 batches",
        "12 samples in",
        "[12, 3, 224, 224]",
    ):
        assert text in done.stdout


def test_the_video_example():
    output = run([sys.executable, ROOT / "examples/video_flow.py"]).stdout
    assert output.count("(8, 3, 64, 64, 3): 8 of 8 follow their flow") == 4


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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
    for name in *zmqloader.__all__, *zmqloader.vision.__all__, *main.commands:
        assert re.search(rf"`(vision\.)?{name}\b", reference), name
    manual = "".join(page.read_text() for page in PAGES)
    for command in main.commands.values():
        for flag in (flag for option in command.params for flag in option.opts):
            assert not flag.startswith("--") or flag in manual, flag
