"""The tests that are left out on Windows, with the reasons. This module is a pytest plugin.

A name is a folder or a file in tests/, or a file's test. It may have wildcards. Not every test
outside the usual set of .ci/test-windows has been tried, so more of those may need Linux.
"""

import sys
from fnmatch import fnmatchcase
from pathlib import Path

TESTS = Path(__file__).parent.parent

LEFT_OUT = {
    "URLs do not work on Windows": """
        cloud
        pack/test_pack_urls.py
        project/test_s3_fixture.py
    """,
    "They need fork": """
        check
        loader/test_drop_in.py::test_what_workers_put_on_a_queue_arrives
        loader/test_generators.py::test_generators_in_any_place_*Hidden]
        loader/test_loader.py::test_a_manager_proxy_works_in_forked_workers
        media/test_audio.py::test_the_decoders_leave_no_threads_for_a_fork_to_hang_on
        pool/test_job_values.py::test_a_manager_proxy_is_refused_by_a_pool
        store/test_checkpoints.py::test_death_before_any_step_on_the_disk
        store/test_store.py::test_hundreds_of_processes_read_at_once
        workers/test_handles.py
        workers/test_hangs_after_a_fork.py
    """,
    "They need signals or resource limits": """
        loader/test_errors.py::test_a_worker_that_dies_once_changes_no_batch
        pack/test_pack_processes.py::test_a_killed_process_is_replaced
        workers/test_few_descriptors.py
        workers/test_lifetime.py
        workers/test_recovery.py::test_*stopped_*
        workers/test_recovery.py::test_a_replacement_killed_while_starting
        workers/test_recovery.py::test_a_worker_killed_in_the_middle_of_sending
        workers/test_recovery.py::test_sigterm_*
        workers/test_retry_limits.py
    """,
    "They need namespaces": """
        pack/test_pack.py::test_a_full_disk_and_a_read_only_one
        pack/test_pack_processes.py::test_processes_need_no_shared_memory
        project/test_containers.py
        project/test_no_shared_memory.py
    """,
    "They read /proc or /dev, or watch calls that Windows lacks, such as pread": """
        pool/test_job_values.py::test_a_small_text_file_has_a_descriptor_and_is_watched
        pool/test_job_values.py::test_shared_values_are_as_they_were_at_iter
        store/test_joining.py::test_many_parts_are_read_with_few_descriptors
        store/test_read_ahead.py::test_*_asked_for_*
        vision/test_decoded.py::test_a_crop_reads_and_checks_only_its_rows
    """,
    "Only a trainer on Linux knows which files it has mapped": """
        pool/test_job_values.py::test_a_copy_of_a_file_is_accepted_and_another_file_is_not
        pool/test_job_values.py::test_a_map_travels_as_bytes_if_its_file_would_not_do
        pool/test_job_values.py::test_a_workers_own_writes_are_warned_about_once
        pool/test_job_values.py::test_memory_maps_travel_as_paths
    """,
    "They delete an open file, or make a name, a pipe or a shell script that Windows forbids": """
        loader/test_hidden_causes.py::test_files_opened_before_the_fork_are_read_at_private_offsets
        pack/test_pack.py::test_info_shows_fields_sizes_and_class_counts
        pack/test_pack_images.py::test_any_file_name_works_and_the_content_gives_the_format
        pack/test_pack_images.py::test_bad_files_are_all_listed_and_can_be_skipped
        pack/test_pack_readings.py::test_control_characters_in_names_are_escaped
        pack/test_pack_tiles.py::test_whatever_jpegtran_gets_wrong_is_not_stored
        pool/test_job_values.py::test_open_files_go_on_from_where_they_were
    """,
    "A pool on Windows does not forward prints": """
        pool/test_worker_output.py::test_a_slow_sample_is_heard_before_it_ends
        pool/test_worker_output.py::test_every_way_of_printing_arrives_in_marked_lines
    """,
    "Wine makes no symbolic links, and does not list a process's sockets": """
        pack/test_pack_images.py::test_links_are_followed_and_loops_end
        pool/test_pool.py::test_a_pool_listens_on_one_port_and_by_default_on_loopback
    """,
    "Ray is not installed there": """
        pack/test_pack_ray.py
        released/test_released_interface.py::test_public_names_and_signatures_remain
    """,
}


def _is_left_out(path, test=None):
    if sys.platform != "win32" or not path.is_relative_to(TESTS):
        return False
    name = path.relative_to(TESTS).as_posix() + (f"::{test}" if test else "")
    return any(fnmatchcase(name, one) for names in LEFT_OUT.values() for one in names.split())


def pytest_ignore_collect(collection_path):
    return _is_left_out(collection_path) or None


def pytest_collection_modifyitems(config, items):
    left_out = {
        item
        for item in items
        if any(_is_left_out(item.path, test) for test in (None, item.originalname, item.name))
    }
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
