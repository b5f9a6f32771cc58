"""Checks that a local path means the same file on the executors, as it does on one machine or a shared mount."""

import os
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from pyspark.sql import SparkSession

from spark_bw.engines import storage
from spark_bw.engines.spark import tasks
from spark_bw.engines.spark.failures import unwrap_executor_errors
from spark_bw.engines.spark.settings import get_parallelism, is_local
from spark_bw.errors import InputError
from spark_bw.io.files.local_files import expand_glob, walk_files

SHARED_DISK_ADVICE = "Use a file system that the cluster shares, such as hdfs:// or s3a://."
_MOUNT_TABLE = Path("/proc/self/mounts")
_NODE_LOCAL_TYPES = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "ramfs", "rootfs", "overlay"}


def has_remote_executors(spark: SparkSession) -> bool:
    """Returns whether tasks can run on another machine than this process."""
    return not (is_local(spark) and (storage.is_classic_session(spark) or "SPARK_LOCAL_REMOTE" in os.environ))


def _check_visible_to_executors(spark: SparkSession, absolute_path: str, display_path: str) -> None:
    """Raises InputError unless a task on each core finds `absolute_path`."""

    def check_path(_: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        if not os.path.exists(absolute_path):
            raise InputError(f"{display_path} is on a disk that the executors cannot access. {SHARED_DISK_ADVICE}")
        return iter(())

    task_count = get_parallelism(spark)
    with unwrap_executor_errors():
        tasks.map_partitions(spark.range(0, task_count, 1, task_count), check_path).collect()


def _find_first_file(path: str) -> str | None:
    """Returns a data file at or below `path`, which may be a Hadoop glob."""
    return next((file for root in expand_glob(path) for file in walk_files(root)), None)


def check_shared_input(spark: SparkSession, path: str) -> None:
    """Raises InputError unless the executors see a file of the local input `path`.

    A directory is no evidence, because each machine can have its own at that path.
    """
    if has_remote_executors(spark) and (file_path := _find_first_file(os.path.abspath(storage.to_local_path(path)))):
        _check_visible_to_executors(spark, file_path, path)


def check_shared_directory(spark: SparkSession, path: str) -> None:
    """Raises InputError unless the executors see a new file in the directory of the local `path`."""
    if not has_remote_executors(spark):
        return
    probe_path, file_system = storage.build_sibling_path(path), storage.LocalFileSystem()
    with storage.translate_os_errors("write", path):
        file_system.write_file(probe_path, b"")
    try:
        _check_visible_to_executors(spark, os.path.abspath(storage.to_local_path(probe_path)), path)
    finally:
        file_system.delete_path(probe_path)


def find_mount_type(path: Path) -> str | None:
    """Returns the type of the Linux file system that holds `path`, such as `ext4` or `nfs4`."""
    lines = _MOUNT_TABLE.read_text(errors="replace").splitlines() if _MOUNT_TABLE.exists() else []
    types = {Path(fields[1].replace(r"\040", " ")): fields[2] for fields in map(str.split, lines)}
    return next((types[parent] for parent in (path, *path.parents) if parent in types), None)


def check_network_mount(spark: SparkSession, path: str) -> None:
    """Raises InputError unless the local `path` remains accessible after a driver in cluster mode has exited.

    That the executors see it is not sufficient, because they may all run on the driver's machine.
    """
    local_path = storage.to_local_path(path).resolve()
    if local_path.is_relative_to(Path.cwd()) or find_mount_type(local_path) in _NODE_LOCAL_TYPES:
        raise InputError(f"In cluster mode, {path} is on the driver's disk, and would be lost. {SHARED_DISK_ADVICE}")
    check_shared_directory(spark, path)
