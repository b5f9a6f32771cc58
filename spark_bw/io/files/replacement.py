"""Replaces a result file or directory, on either engine. A failed run leaves an earlier output intact."""

from collections.abc import Callable

from spark_bw.errors import InputError
from spark_bw.io.file_system import FileSystem, build_sibling_path, join_path


def check_replaceable(file_system: FileSystem, path: str) -> None:
    """Raises InputError for a directory with files other than results, which --overwrite must not delete."""
    entries = file_system.list_entries(path) if file_system.is_directory(path) else []
    if names := [entry.name for entry in entries if not entry.name.startswith(("part-", "_", "."))]:
        raise InputError(
            f"{path} is a directory that holds more than results, such as {names[0]}. Choose another name."
        )


def list_parts(file_system: FileSystem, directory: str) -> list[str]:
    return [entry.name for entry in file_system.list_entries(directory) if entry.name.startswith("part-")]


def _replace_parts(file_system: FileSystem, target: str, write_parts: Callable[[str], None]) -> None:
    """Writes a directory on an object store, without a rename. The old parts are deleted after the new ones commit.

    Until then the directory has no _SUCCESS file, so a kill between the two steps leaves it marked as incomplete.
    """
    if file_system.has_path(target) and not file_system.is_directory(target):
        raise InputError(f"{target} is a file, and this result is a directory. Delete it, or choose another name.")
    old_parts, marker = list_parts(file_system, target), join_path(target, "_SUCCESS")
    if not old_parts:
        return write_parts(target)
    file_system.delete_path(marker)
    try:
        write_parts(target)
    except Exception:  # the committer has removed the new parts
        if list_parts(file_system, target) == old_parts:
            file_system.write_file(marker, b"")
        raise
    for name in ("_SUCCESS", *old_parts):
        file_system.delete_path(join_path(target, name))
    file_system.write_file(marker, b"")


def replace_output(
    file_system: FileSystem, target: str, is_directory: bool, write_parts: Callable[[str], None]
) -> None:
    """Writes the absolute `target`. `write_parts` adds part files to a directory: only one unless `is_directory`."""
    if is_directory and not file_system.has_atomic_rename:
        return _replace_parts(file_system, target, write_parts)
    source = staging = build_sibling_path(target)
    try:
        write_parts(staging)
        if not is_directory:
            (part_name,) = list_parts(file_system, staging)
            file_system.delete_path(join_path(staging, f".{part_name}.crc"))
            source = join_path(staging, part_name)
        if not (file_system.has_path(target) and (is_directory or file_system.is_directory(target))):
            return file_system.rename_path(source, target)
        if not file_system.has_atomic_rename:
            raise InputError(f"{target} is a directory, and this result is a file. Delete it, or choose another name.")
        # No file system replaces a directory in one step, so the old one is renamed first.
        file_system.rename_path(target, backup := build_sibling_path(target, "old"))
        try:
            file_system.rename_path(source, target)
        except BaseException:
            file_system.rename_path(backup, target)
            raise
        file_system.delete_path(backup)
    finally:
        file_system.delete_path(staging)
