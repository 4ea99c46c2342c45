"""`info`, `verify` and `serve` with URLs, and `doctor`."""

import json
import re

from packing import jpeg, write_files
from remote_stores import write_rows
from s3_server import SECRET
from support import ROOT, wait_until

from zmqloader._cli.doctor import check_cache


def test_verify_looks_at_the_server_and_not_at_the_cache(s3, tmp_path):
    write_rows(tmp_path / "a", range(300))
    write_rows(tmp_path / "a", range(300, 400), "append")
    url = s3.upload(tmp_path / "a", "a")
    assert f"{url} is intact: 400 samples" in s3.cli("verify", url).stdout
    name = "a/" + max(s3.sizes("a"), key=s3.sizes("a").get)
    data = bytearray(s3.read(name))
    data[100_000] ^= 1
    s3.write(name, bytes(data))
    assert f"1 of the 400 records in {url} are damaged" in s3.cli_error("verify", url)


def test_no_command_quotes_a_secret(s3, tmp_path):
    url = f"s3://id:{SECRET}@bucket/a"
    for arguments in ["info", url], ["serve", "--store", url], ["merge", url, url, tmp_path / "b"]:
        error = s3.cli_error(*arguments)
        assert "must not hold credentials" in error and SECRET not in error


def test_a_pool_serves_a_url_with_its_own_cache_and_answers_while_the_server_stalls(s3, tmp_path):
    def train(address):
        from zmqloader import StoreDataset, ZmqLoader

        write_rows(url, [600], "append")
        options = {"fields": ["number"], "pools": address, "cache_dir": "/dev/null/cache"}
        wait_until(
            lambda: len(StoreDataset("a.lmdb", **options)) == 601, "the pool sees the append"
        )
        with ZmqLoader(StoreDataset("a.lmdb", **options), 50, pools=address) as loader:
            return [int(number) for (numbers,) in loader for number in numbers]

    write_rows(tmp_path / "a", range(600))
    url = s3.upload(tmp_path / "a", "a.lmdb")
    pool = s3.start_pool("--store", url, env={"ZMQLOADER_CACHE_DIR": str(tmp_path / "pool")})
    assert s3.call(train, pool.address) == [*range(601)]
    assert len(list(tmp_path.glob("pool/*/links/*"))) > 4
    s3.proxy.set(stall=1, in_a_row=None)
    status = json.loads(s3.cli("status", "--json", pool.address).stdout)
    assert re.search(rf"'path': '{url}'.*'samples': 601", str(status))


def test_doctor_names_the_cache_and_a_limit_that_its_disk_cannot_hold(tmp_path, monkeypatch):
    monkeypatch.setenv("ZMQLOADER_CACHE_DIR", str(tmp_path / "cache"))
    for limit, outcome, text in (
        ("2MiB", "ok", f"kept in {tmp_path}/cache, up to 2.0 MiB"),
        ("9PB", "note", "but its disk has room for"),
        ("lots", "FAIL", "must be a size"),
    ):
        monkeypatch.setenv("ZMQLOADER_CACHE_LIMIT", limit)
        (finding,) = check_cache()
        assert finding.outcome == outcome and text in finding.text
    assert not list(tmp_path.iterdir())


def test_the_first_examples_of_the_manual(s3, tmp_path):
    page = (ROOT / "docs/cloud.md").read_text().replace("s3://bucket/", s3.url(""))
    commands, example = re.findall(r"(?ms)^```\w+\n(.*?)^```", page)[:2]
    write_files(tmp_path, {f"photos/{'ab'[n % 2]}/{n}.jpg": jpeg(48, 32, n) for n in range(4)})
    pack, info = (line.split()[1:] for line in commands.splitlines())
    s3.cli(*pack, cwd=tmp_path)
    assert re.search(r"(?s)train.lmdb.*\b4\b.*image", s3.cli(*info).stdout)
    names = "from zmqloader import *; from zmqloader import vision; crop = vision.CenterCrop(8)\n"
    assert "[4, 8, 8, 3]" in s3.script(names + example).stdout
