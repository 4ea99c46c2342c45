"""Unchanged scripts on pools: `zmqloader run --pools`, `install(pools=)` and $ZMQLOADER_POOLS."""

import socket
import sys

import pytest
from support import cli, cli_error, environment, run, write_script

SCRIPT = """
    import os, random, sys
    import psutil, torch, torch.distributed as dist
    from torch.utils.data import DataLoader, IterableDataset

    class Files:
        def __len__(self):
            return 6

        def __getitem__(self, index):
            with open("data.txt") as file:
                ancestors = [str(process.pid) for process in psutil.Process().parents()]
                return file.read()[index], random.random(), os.environ.get("POOL") in ancestors

    class ByRank(IterableDataset):
        def __iter__(self):
            return iter(range(dist.get_rank(), 4, dist.get_world_size()))

    if __name__ == "__main__":
        os.environ["POOL"] = sys.argv[2]
        if "RANK" in os.environ:
            dist.init_process_group("gloo")
            sys.stdout.write(f"{list(DataLoader(ByRank(), None, num_workers=1))}\\n")
            dist.destroy_process_group()
        torch.manual_seed(0)
        batches = list(DataLoader(Files(), None, shuffle=True, num_workers=int(sys.argv[1])))
        sys.stdout.write(f"{[b[:2] for b in batches]} {all(b[2] for b in batches)}\\n")
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with the script, and what it prints if a pool gives DataLoader's batches."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "data.txt").write_text("abcdef")
    plain = run([*write_script(folder, SCRIPT, "train.py"), 3, 0], cwd=folder).stdout
    return folder, plain.replace("False", "True")


def test_run_gives_dataloaders_batches_from_the_scripts_folder(project, pool):
    folder, expected = project
    program = "-m", "train", 3, pool.process.pid
    assert cli("run", "--pools", pool.address, *program, cwd=folder).stdout == expected


def test_torchruns_ranks_find_the_pools_in_the_environment(project, pool):
    folder, expected = project
    torchrun = "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    variables = environment(ZMQLOADER_POOLS=f" {pool.address},", GLOO_SOCKET_IFNAME="lo")
    done = cli("run", *torchrun, "train.py", 3, pool.process.pid, cwd=folder, env=variables)
    assert sorted(done.stdout.splitlines(True)) == sorted(["[0, 2]\n", "[1, 3]\n", *[expected] * 2])


def test_install_takes_a_key_and_demands_encryption_also_in_children(project, start_pool, tmp_path):
    folder, expected = project
    cli("keygen", tmp_path / "key")
    pool = start_pool("--encrypt", "--key-file", tmp_path / "key", "--announce", tmp_path / "pools")
    code = f"""
        import runpy, subprocess, sys, zmqloader
        zmqloader.install(pools="pools", key_file="key", encrypt=True)
        subprocess.run([sys.executable, "train.py", *sys.argv[1:]], cwd="{folder}", check=True)
    """
    assert (
        run([*write_script(tmp_path, code), 3, pool.process.pid], cwd=tmp_path).stdout == expected
    )


def test_run_refuses_a_pool_that_does_not_encrypt(project, pool):
    done = cli(
        "run",
        "--encrypt",
        "--pools",
        pool.address,
        "-m",
        "train",
        1,
        0,
        cwd=project[0],
        check=False,
    )
    assert "does not encrypt" in done.stderr


def test_with_batch_seeding_the_pools_give_the_local_batches(project, pool):
    options, folder = ("run", "--seeding=batch"), project[0]
    local = cli(*options, "train.py", 2, 0, cwd=folder).stdout
    remote = cli(*options, f"--pools={pool.address}", "train.py", 1, pool.process.pid, cwd=folder)
    assert remote.stdout == local.replace("False", "True") != project[1]


def test_a_loader_without_workers_says_that_it_does_not_use_the_pools(project, pool):
    done = cli("run", "--pools", pool.address, "train.py", 0, pool.process.pid, cwd=project[0])
    assert done.stdout.endswith("False\n")
    assert done.stderr.count("num_workers=0, so it makes its batches in the trainer") == 1


def test_a_missing_files_error_names_the_host_and_both_folders(start_pool, tmp_path):
    pool, folder = start_pool(hide=tmp_path), tmp_path / "project"
    folder.mkdir()
    write_script(folder, SCRIPT, "train.py")
    errors = cli("run", "--pools", pool.address, "train.py", 1, 0, cwd=folder, check=False).stderr
    assert f"working folder on {socket.gethostname()} is {pool.folder()}," in errors
    assert f"the trainer's is {folder}." in errors


def test_mistakes_are_named_before_the_script_starts(project, tmp_path):
    script = project[0] / "train.py"
    assert "not a pool address" in cli_error("run", "--pools", "5555", script)
    assert "ZMQLOADER_POOLS" in cli_error("run", script, env=environment(ZMQLOADER_POOLS="5555"))
    missing = "--key-file", tmp_path / "missing"
    assert "does not exist" in cli_error("run", "--pools", "127.0.0.1:1", *missing, script)
    assert cli("run", sys.executable, "-c", "print(1)", env=environment(ZMQLOADER_POOLS="")).stdout
