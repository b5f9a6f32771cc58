"""Executor-local copies of cached partitions, which Python workers memory-map instead of receiving them from the JVM.

A file has no name, so the kernel deletes it when the last worker that has it open exits, even after SIGKILL. The other
workers of the executor open it through /proc, at a `Location` that the driver passes from one pass to the next.
"""

import errno
import mmap
import os
import pickle
import shutil
import stat
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import IO, NamedTuple

from spark_bw.data.block import Block

IDLE_TIMEOUT_SECONDS = 300.0  # after which a worker closes a file that no driver has released
MAX_OPEN_FILES = 200  # in one worker; each takes two descriptors
MAX_RETAINED_BYTES = 128 << 20  # of the lane plans that one worker keeps between passes
PLAN_BYTES_PER_SEQUENCE = 100
MIN_FREE_FRACTION = 0.25  # of the disk, for Spark's shuffles; YARN and Kubernetes evict work at 0.1
_ALIGNMENT = 64
_open_files: dict[bytes, "BlockFile"] = {}  # by key


class Location(NamedTuple):
    """An open descriptor of a file. On another host, or after the process exits, it can name any other file."""

    process_id: int
    descriptor: int
    inode: int


class BlockFile:
    """The blocks of one partition: its key, each block's aligned buffers, a pickled index, and the index's offset."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.last_use = file, time.monotonic()
        self.location = Location(os.getpid(), file.fileno(), os.fstat(file.fileno()).st_ino)
        self.retained_bytes = 0
        # A private mapping keeps arrays writable, as they are after unpickling, so they need no other compiled kernel.
        self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._index: list[tuple[bytes, list[slice]]] = pickle.loads(self._map[int.from_bytes(self._map[-8:]) : -8])
        self._blocks: dict[int, Block] = {}

    def __iter__(self) -> Iterator[Block]:
        view = memoryview(self._map)
        available_bytes = MAX_RETAINED_BYTES - sum(file.retained_bytes for file in list(_open_files.values()))
        for index, (pickled, buffer_ranges) in enumerate(self._index):
            self.last_use = time.monotonic()
            if (block := self._blocks.get(index)) is None:
                block = pickle.loads(pickled, buffers=map(view.__getitem__, buffer_ranges))
                if (plan_bytes := PLAN_BYTES_PER_SEQUENCE * len(block)) <= available_bytes:
                    self._blocks[index] = block
                    self.retained_bytes += plan_bytes
                    available_bytes -= plan_bytes
            yield block
            # YARN counts mapped pages toward a container's memory, once for each worker. They stay in the page cache.
            self._map.madvise(mmap.MADV_DONTNEED)


class BlockWriter:
    """Writes a partition's file. After any failure, such as a full or read-only disk, it discards what it gets."""

    def __init__(self, key: bytes, partition_id: int) -> None:
        directories = os.environ.get("SPARK_LOCAL_DIRS", tempfile.gettempdir()).split(",")
        self._key, self._directory = key, directories[partition_id % len(directories)]
        self._index: list[tuple[bytes, list[slice]]] = []
        self._file: IO[bytes] | None = None
        if _can_map_files() and len(_open_files) < MAX_OPEN_FILES:
            with suppress(OSError):
                self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115 (it outlives the task)
                self._file.write(key)

    def write_block(self, block: Block) -> Block:
        """Appends `block` to the file, and returns it."""
        if not (file := self._file):
            return block
        buffers: list[pickle.PickleBuffer] = []
        pickled, buffer_ranges = pickle.dumps(block, protocol=5, buffer_callback=buffers.append), []
        try:
            usage = shutil.disk_usage(self._directory)
            if usage.free - block.nbytes < MIN_FREE_FRACTION * (usage.free + usage.used):
                raise OSError(errno.ENOSPC, "The disk's free space is below MIN_FREE_FRACTION.")
            for buffer in buffers:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                buffer_ranges.append(slice(begin := file.tell(), begin + file.write(buffer.raw())))
            self._index.append((pickled, buffer_ranges))
        except OSError:
            self.close()
        return block

    def publish_file(self) -> Location | None:
        """Completes the file and hands it to this worker. Returns None if it could not be written."""
        if file := self._file:
            with suppress(OSError):
                file.write(pickle.dumps(self._index) + file.tell().to_bytes(8))
                file.flush()
                block_file, self._file = _register_file(self._key, file), None
                return block_file.location
        return None

    def close(self) -> None:
        """Deletes the file, unless it has been published."""
        file, self._file = self._file, None
        if file:
            with suppress(OSError):  # flushing to a full disk
                file.close()


def _can_map_files() -> bool:
    """Returns False if this worker exits after its task, or if spark.executor.pyspark.memory limits its mappings."""
    if sys.platform != "linux" or not os.environ.get("SPARK_REUSE_WORKER"):
        return False
    import resource

    return resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY


def close_unused_files() -> None:
    """Closes this worker's files that have been released, or have been idle for IDLE_TIMEOUT_SECONDS."""
    for key, block_file in list(_open_files.items()):
        is_idle = time.monotonic() - block_file.last_use > IDLE_TIMEOUT_SECONDS
        if is_idle or not os.fstat(block_file.location.descriptor).st_size:
            del _open_files[key]
            block_file.file.close()  # a running task keeps the mapping


@cache
def _start_cleanup_thread() -> None:
    def run_cleanup() -> None:
        while True:
            time.sleep(1)
            close_unused_files()

    threading.Thread(target=run_cleanup, name="spark_bw-block-files", daemon=True).start()


def _register_file(key: bytes, file: IO[bytes]) -> BlockFile:
    _start_cleanup_thread()
    block_file = _open_files[key] = BlockFile(file)
    return block_file


def _open_location(key: bytes, location: Location) -> IO[bytes] | None:
    """Opens the file at `location` only if it belongs to this user and starts with `key`."""
    path = f"/proc/{location.process_id}/fd/{location.descriptor}"
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode) or (status.st_ino, status.st_uid) != (location.inode, os.geteuid()):
        return None
    file = open(path, "r+b")  # noqa: SIM115 (it outlives the task)
    if file.read(len(key)) == key:
        return file
    file.close()
    return None


def open_block_file(key: bytes, location: Location | None) -> BlockFile | None:
    """Returns the file of `key` if this worker has it open, or can open it at `location`."""
    if block_file := _open_files.get(key):
        return block_file
    with suppress(OSError):
        if location and len(_open_files) < MAX_OPEN_FILES and (file := _open_location(key, location)):
            return _register_file(key, file)
    return None


def release_block_file(key: bytes, location: Location | None) -> None:
    """Truncates the file of `key`, which frees its disk space and makes every worker close it."""
    if block_file := open_block_file(key, location):
        block_file.file.truncate(0)
