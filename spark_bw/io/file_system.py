"""The file system protocol, which local disks, Hadoop and Spark Connect implement."""

import re
import uuid
from typing import BinaryIO, NamedTuple, Protocol


class FileEntry(NamedTuple):
    name: str
    size: int
    modified: float  # seconds since 1970


class FileSystem(Protocol):
    """Raises FileNotFoundError or PermissionError for a bad path, and a plain OSError for an outage."""

    @property
    def has_atomic_rename(self) -> bool:
        """Whether a directory can be renamed in one step. On an object store, a rename copies each file."""

    def open_file(self, path: str) -> BinaryIO: ...
    def write_file(self, path: str, data: bytes) -> None:
        """Writes atomically: readers see either the complete new file or the previous state."""

    def list_entries(self, directory: str) -> list[FileEntry]:
        """Returns the entries; none if the directory does not exist."""

    def has_path(self, path: str) -> bool: ...
    def is_directory(self, path: str) -> bool: ...
    def rename_path(self, source: str, target: str) -> None:
        """Moves a file, atomically replacing one at `target`. With `has_atomic_rename`, also moves a directory."""

    def delete_path(self, path: str) -> None:
        """Removes a file, or a directory recursively, if it exists."""


def join_path(directory: str, *names: str) -> str:
    return "/".join([directory.rstrip("/"), *names])


def escape_glob(path: str) -> str:
    return re.sub(r"([\[\]{}*?\\])", r"\\\1", path)


def build_sibling_path(path: str, suffix: str = "tmp") -> str:
    """Returns a unique path in the directory of `path`. It is hidden, so Spark's readers skip it."""
    directory, slash, name = path.rstrip("/").rpartition("/")
    return f"{directory}{slash}.{name[:100]}.{uuid.uuid4().hex[:12]}.{suffix}"
