"""The local file system, which needs no JVM."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from spark_bw.io.file_system import FileEntry, build_sibling_path


@contextmanager
def open_for_replacement(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file, which atomically replaces `path` if the block exits without an exception."""
    path = Path(os.path.realpath(path))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        raise NotADirectoryError(errno.ENOTDIR, f"{error.filename} is a file, not a directory") from None
    temporary_path = Path(build_sibling_path(path.as_posix()))
    try:
        with temporary_path.open("xb") as file:
            if path.exists():
                temporary_path.chmod(path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def to_local_path(path: str) -> Path:
    return Path(re.sub(r"^file:(/*(?=/))?", "", path)).expanduser()


class LocalFileSystem:
    has_atomic_rename = True

    def open_file(self, path: str) -> BinaryIO:
        return to_local_path(path).open("rb")

    def write_file(self, path: str, data: bytes) -> None:
        with open_for_replacement(to_local_path(path)) as file:
            file.write(data)

    def list_entries(self, directory: str) -> list[FileEntry]:
        entries = []
        for file in to_local_path(directory).iterdir() if self.is_directory(directory) else ():
            with suppress(FileNotFoundError):  # another writer's temporary file was renamed
                entries.append(FileEntry(file.name, file.stat().st_size, file.stat().st_mtime))
        return sorted(entries)

    def has_path(self, path: str) -> bool:
        return to_local_path(path).exists()

    def is_directory(self, path: str) -> bool:
        return to_local_path(path).is_dir()

    def rename_path(self, source: str, target: str) -> None:
        to_local_path(source).replace(to_local_path(target))

    def delete_path(self, path: str) -> None:
        if self.is_directory(path) and not to_local_path(path).is_symlink():
            shutil.rmtree(to_local_path(path), ignore_errors=True)
        else:
            to_local_path(path).unlink(missing_ok=True)
