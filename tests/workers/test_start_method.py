import sys

from support import run, write_script

SCRIPT = """
    import multiprocessing, sys

    def started_by(**options):
        def is_forked(_):
            return "torch._C" in sys.modules

        [answer] = ZmqLoader([0], num_workers=1, collate_fn=is_forked, **options)
        return "fork" if answer else "spawn"

    {before_import}
    from zmqloader import ZmqLoader
"""


def methods(folder, rest, before_import=""):
    source = SCRIPT.format(before_import=before_import) + rest
    return run(write_script(folder, source)).stdout.split()


def test_a_library_that_touches_the_default_context_does_not_choose(tmp_path):
    rest = """
    import tqdm
    list(tqdm.tqdm(range(2)))
    print(multiprocessing.get_start_method(allow_none=True), started_by())
    for method in "forkserver", "spawn", "fork", None:
        multiprocessing.set_start_method(method, force=True)
        multiprocessing.Lock()
        print(started_by())
    """
    default = "forkserver" if sys.version_info >= (3, 14) else "fork"
    assert methods(tmp_path, rest) == [default, "fork", "spawn", "spawn", "fork", "fork"]


def test_nor_does_one_that_comes_before_our_import(tmp_path):
    rest = """
    print(started_by(), started_by(multiprocessing_context="forkserver"))
    """
    assert methods(tmp_path, rest, "multiprocessing.Lock()") == ["fork", "spawn"]


def test_spawn_may_be_chosen_before_our_import(tmp_path):
    rest = """
    print(started_by())
    """
    assert methods(tmp_path, rest, "multiprocessing.set_start_method('spawn')") == ["spawn"]
