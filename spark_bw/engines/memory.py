"""The memory that this process may use."""

import os
from contextlib import suppress


def get_memory_bytes() -> int:
    """Returns the machine's physical memory, or the container's limit if that is lower."""
    memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 8 << 30
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError), open(path) as limit_file:
            memory_bytes = min(memory_bytes, int(limit_file.read()))
    return memory_bytes
