"""Writing to a real S3 server."""

import re
from concurrent.futures import ThreadPoolExecutor

from remote_stores import error_of, numbers_in, write_rows

from zmqloader._store.remote import remove_remote_tree
from zmqloader._store.store import open_folder
from zmqloader._store.writing.merge import merge_stores

PART = f"parts/{'0' * 32}.mdb"


def puts(s3, name):
    return [r for r in s3.proxy.requests() if r.method == "PUT" and re.search(name, r.path)]


def test_a_large_part_goes_up_in_pieces_and_comes_back_whole_despite_faults(s3, tmp_path):
    def round_trip(url):
        data, file = bytes(range(251)) * 140_000, tmp_path / "part"
        file.write_bytes(data)
        open_folder(url).add(PART, file)
        assert not file.exists()
        open_folder(url).fetch(PART, file)
        assert file.read_bytes() == data

    s3.proxy.set(slow_down=0.2, reset=0.2, lose_reply=0.3, cut=0.3, in_a_row=1)
    s3.call(round_trip, s3.url("a"))
    assert s3.sizes("a") == {PART: 251 * 140_000}
    assert len(puts(s3, "partNumber")) >= 3 and s3.faults()


def test_an_append_copies_the_first_part_within_the_server(s3, tmp_path):
    for location in tmp_path / "a", tmp_path / "b":
        write_rows(location, range(1000))
    url = s3.upload(tmp_path / "b", "a")
    expected = write_rows(tmp_path / "a", [1000], "append")
    assert s3.call(write_rows, url, [1000], "append") == expected
    assert s3.fetched() < 600_000
    files = (tmp_path / "a").rglob("*.mdb")
    assert s3.sizes("a").keys() == {str(file.relative_to(tmp_path / "a")) for file in files}


def test_a_root_that_has_changed_is_neither_copied_nor_replaced(s3, tmp_path):
    def write(url):
        from zmqloader._store.remote import uploads
        from zmqloader._store.remote.bucket import Bucket
        from zmqloader._store.remote.urls import parse_url

        folder, file = open_folder(url), tmp_path / "root"
        old = folder.open("data.mdb").version()
        file.write_bytes(new := b"new" * 2_000_000)
        errors = [error_of(folder.replace_root, file, None)]
        folder.replace_root(file, old)
        file.write_bytes(new)  # Even the same bytes are another writer's.
        errors += [error_of(folder.replace_root, file, old), error_of(folder.copy_root, PART, old)]
        assert file.exists()
        # A root of over 4 GB is copied in another way.
        uploads._LARGEST_COPY, bucket = 1000, Bucket("s3", "bucket")
        errors.append(error_of(uploads.copy_root, bucket, parse_url(url), PART, old))
        uploads.copy_root(bucket, parse_url(url), "copy", folder.open("data.mdb").version())
        return errors

    s3.write("a/data.mdb", b"old" * 1000)
    assert all(error.startswith("FileChanged") for error in s3.call(write, s3.url("a")))
    assert s3.sizes("a") == {"data.mdb": 6_000_000, "copy": 6_000_000}


def test_appends_at_once_are_each_kept_once_although_replies_are_lost(s3):
    def append_at_once(url):
        write_rows(url, [0])
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda n: write_rows(url, [n], "append"), [1, 2, 3, 3, 4, 5, 6, 7]))
        return numbers_in(url)

    s3.proxy.set(lose_reply=0.6, slow_down=0.1, match="PUT", latency=0.005)
    assert sorted(s3.call(append_at_once, s3.url("a"))) == [0, 1, 2, 3, 3, 4, 5, 6, 7]
    assert any(put.fault == "lose_reply" for put in puts(s3, "data.mdb"))


def test_a_write_that_is_repeated_after_another_has_built_on_it_is_not_a_conflict(s3, tmp_path):
    def write(url):
        from zmqloader._store.remote.link import Link
        from zmqloader._store.remote.urls import parse_url

        folder, file = open_folder(url), tmp_path / "root"
        request = "replace_root", parse_url(f"{url}/data.mdb"), bytes(file), None, "the0id"
        file.write_bytes(b"first")
        Link().call(*request)
        file.write_bytes(b"second")
        folder.replace_root(file, folder.open("data.mdb").version())
        file.write_bytes(b"first")
        Link().call(*request)

    s3.call(write, s3.url("a"))
    assert s3.read("a/data.mdb") == b"second"


def test_merging_between_disks_and_buckets(s3, tmp_path):
    def merge(first, second, both):
        write_rows(first, range(3))
        write_rows(second, range(3, 5))
        merge_stores([first, second], both)
        merge_stores([both], str(tmp_path / "copy"))
        write_rows(both, [9], "overwrite")

    s3.call(merge, s3.url("first"), str(tmp_path / "second"), s3.url("both"))
    assert numbers_in(str(tmp_path / "copy")) == [*range(5)]
    assert s3.sizes("both").keys() == {"data.mdb"}


def test_only_leftovers_count_as_empty_and_only_one_tree_is_removed(s3):
    def look(*urls):
        found = [open_folder(url).is_empty() for url in urls]
        remove_remote_tree(urls[1])
        remove_remote_tree(urls[1])
        return found

    for name in "a/", "a/parts/", f"a/{PART}", "b/x/file", f"b/{PART}", "bb/file":
        s3.write(name, b"" if name.endswith("/") else b"x")
    s3.proxy.set(short=0.5, cut=0.5, match="GET")
    assert s3.call(look, *map(s3.url, "abc")) == [True, False, True]
    assert {name for name, size in s3.sizes().items() if size} == {f"a/{PART}", "bb/file"}
