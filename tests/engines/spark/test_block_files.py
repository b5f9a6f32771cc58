"""Passes read executor-local files, fall back to the cached blocks without them, and leave nothing behind."""

import mmap
import os
import resource
import shutil
import sys
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import spark_bw as bw
from spark_bw.data.block import Block
from spark_bw.data.channel import Numbers
from spark_bw.engines.dataset import open_dataset
from spark_bw.engines.spark import block_cache, block_files, tasks
from spark_bw.inference.forward_backward import compute_expected_counts
from spark_bw.io.request import Request
from spark_bw.training.corpus import Task
from tests.engines.spark.test_capacity import build_configured_session
from tests.engines.spark.test_row_identity import OPTIONS, PartitionLoss, build_unstable_frame
from tests.engines.spark.test_training import build_frame
from tests.reference import assert_close, build_sticky_model, flatten_parameters

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="block files need /proc"),
    pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning"),
]
VALUES = np.arange(20_000.0).reshape(2, -1)
BLOCK = Block(np.array([0, 10_000]), (Numbers(VALUES),), np.ones(1), np.zeros(1, bool), np.zeros(1, np.int64))


@pytest.fixture
def worker_directory(tmp_path, monkeypatch):
    """The local directory of an executor, for which this process is a Python worker."""
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(tmp_path))
    monkeypatch.setenv("SPARK_REUSE_WORKER", "1")
    monkeypatch.setattr(block_files, "MIN_FREE_FRACTION", 0)
    monkeypatch.setattr(block_files, "_open_files", {})
    monkeypatch.setattr(block_files, "_start_cleanup_thread", lambda: None)
    yield tmp_path
    monkeypatch.setattr(block_files, "IDLE_TIMEOUT_SECONDS", -1)
    block_files.close_unused_files()


def write_file(key=b"key"):
    with closing(block_files.BlockWriter(key, partition_id=0)) as writer:
        assert writer.write_block(BLOCK) is BLOCK
        return writer.publish_file()


def format_path(location):
    return Path(f"/proc/{location.process_id}/fd/{location.descriptor}")


def test_file_is_private_has_no_name_and_keeps_its_block_objects(worker_directory):
    status = format_path(location := write_file()).stat()
    assert (status.st_mode & 0o777, status.st_nlink, list(worker_directory.iterdir())) == (0o600, 0, [])
    (block,) = file = block_files.open_block_file(b"key", location)
    assert np.array_equal(block.channels[0].values, VALUES)
    assert list(file) == [block]


def test_location_of_another_file_is_ignored(worker_directory):
    location = write_file()
    assert block_files.open_block_file(b"other key", location) is None
    assert block_files.open_block_file(b"k", location._replace(inode=location.inode + 1)) is None
    assert block_files.open_block_file(b"k", location._replace(descriptor=10**6)) is None


def test_released_and_idle_files_are_closed(worker_directory, monkeypatch):
    paths = [format_path(write_file(key)) for key in (b"released", b"idle")]
    block_files.release_block_file(b"released", None)
    block_files.close_unused_files()
    assert [path.exists() for path in paths] == [False, True]
    monkeypatch.setattr(block_files, "IDLE_TIMEOUT_SECONDS", 0)
    block_files.close_unused_files()
    assert not paths[1].exists()


def test_no_file_is_kept_if_the_disk_is_nearly_full_unwritable_or_fails(worker_directory, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        assert write_file() is None
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with monkeypatch.context() as patch:
        patch.setattr(block_files, "MIN_FREE_FRACTION", 0.1)
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**9, used=9 * 10**9))
        assert write_file() is None
    monkeypatch.setenv("SPARK_LOCAL_DIRS", str(worker_directory / "missing"))
    assert write_file() is None
    assert not block_files._open_files


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, True), ({"io_encryption_enabled": "TRUE"}, False), ({"bw_blockFiles_enabled": False}, False)],
)
def test_settings_can_forbid_files(settings, expected):
    assert block_cache._allows_block_files(build_configured_session(**settings)) == expected


@pytest.fixture
def small_files(monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)
    if usage.free < 1.02 * block_files.MIN_FREE_FRACTION * (usage.free + usage.used):
        pytest.skip("the disk is too full for workers to write block files")
    monkeypatch.setattr(block_cache, "MIN_FILE_BYTES", 0)


@pytest.mark.parametrize("uses_tree", [False, True])
def test_passes_give_identical_sums_with_and_without_files(spark, small_files, monkeypatch, uses_tree):
    if uses_tree:
        monkeypatch.setattr(tasks, "MAX_REDUCE_BYTES", 1)

    def is_mapped(block):
        owner = block.channels[0].codes
        while isinstance(owner, np.ndarray):
            owner = owner.base
        return [isinstance(owner, memoryview) and isinstance(owner.obj, mmap.mmap)]

    def run_pass():
        mapped, counts = corpus.sum_over_blocks([Task(None, is_mapped), Task(None, compute_counts)])
        sums.append(counts.transitions.tolist())
        return mapped

    compute_counts, sums = partial(compute_expected_counts, model=build_sticky_model().parameters), []
    request = Request.from_training_keywords({"engine": "spark"}, table=True)
    with open_dataset(build_frame(spark), request).open_corpus(3) as corpus:
        assert run_pass() == [False, False]
        assert run_pass() == [True, True]
        runner = corpus.cache._runner
        os.truncate(format_path(runner._locations[0]), 0)  # the workers close it, as if they had exited
        wait_until_closed(runner._locations[0].inode)
        assert run_pass() == [False, True]
        runner._locations = {**runner._locations, 1: None}  # as after a failed write
        assert run_pass()[0]
        inodes = [location.inode for location in runner._locations.values() if location]
    assert sums == [sums[0]] * 4
    wait_until_closed(*inodes)


def wait_until_closed(*inodes):
    """Waits until no Python worker of this process has an unnamed file with one of the `inodes`."""

    def is_open(path):
        with suppress(OSError):
            return (status := path.stat()).st_ino in inodes and not status.st_nlink

    deadline = time.monotonic() + 30
    while any(is_open(p) for child in psutil.Process().children(True) for p in Path(f"/proc/{child.pid}/fd").glob("*")):
        assert time.monotonic() < deadline, "a worker still has the file open"
        time.sleep(0.05)


def test_files_keep_the_original_rows_of_a_recomputed_partition(classic, small_files, tmp_path):
    frame = build_unstable_frame(classic, marker := tmp_path / "lost", 5, is_cyclic=False)
    expected = bw.fit([row.steps for row in frame.collect()], **OPTIONS | {"engine": "driver"})
    actual = bw.fit(frame, callback=PartitionLoss(classic, marker), **OPTIONS)
    assert_close(flatten_parameters(actual), flatten_parameters(expected))
