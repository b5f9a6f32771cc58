"""Recognizes the directory of a Delta Lake, Hudi or Iceberg table."""

import re
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

from spark_bw.io.file_system import FileSystem, join_path
from spark_bw.io.files.file_set import FileSet, map_concurrently


class TableFormat(NamedTuple):
    name: str  # of the Spark source
    root: str


def _detect_table_format(file_system: FileSystem, directory: str) -> str | None:
    with suppress(PermissionError):  # only possible above the input, whose own directories have been listed
        for name, marker in (("delta", "_delta_log"), ("hudi", ".hoodie")):
            if file_system.has_path(join_path(directory, marker)):
                return name
        if any(".metadata.json" in entry.name for entry in file_system.list_entries(join_path(directory, "metadata"))):
            return "iceberg"
    return None


def find_table_format(file_set: FileSet) -> TableFormat | None:
    """Returns the table that any of the files belongs to, by the directories above them."""
    data_files = [file for file in file_set.files if file.endswith((".parquet", ".orc", ".avro", ".metadata.json"))]
    directories = set()
    for parent in {unquote(file).rpartition("/")[0] for file in data_files}:
        while re.search(r"[^:/]/", parent) or re.search(r"://[^/]+$|^file:/+[^/]+$", parent):
            if "=" not in parent.rpartition("/")[2]:  # a partition is never a table's root
                directories.add(parent)
            parent = parent.rpartition("/")[0]
    file_systems = {directory: file_set.get_file_system(directory) for directory in sorted(directories)}
    names = map_concurrently(lambda root: _detect_table_format(file_systems[root], root), list(file_systems))
    return next((TableFormat(name, root) for root, name in names.items() if name), None)
