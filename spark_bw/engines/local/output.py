"""Writes the local engine's results to a file, a directory or standard output."""

import gzip
import io
import os
import shutil
import sys
import tempfile
import uuid
from contextlib import nullcontext
from typing import BinaryIO, cast

import pyarrow as pa

from spark_bw.io.files import writers
from spark_bw.io.files.replacement import replace_output
from spark_bw.io.local_file_system import LocalFileSystem, open_for_replacement, to_local_path

_SPOOL_BYTES = 64 << 20
_GZIP_LEVEL = 6  # Hadoop's default


def print_csv(result: pa.RecordBatchReader, threads: int | None) -> None:
    """Prints the rows once they are all computed, so that a bad row raises before anything is printed."""
    with tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as spool:
        writers.write_text(result, stream := cast(BinaryIO, spool), "csv", "", threads)
        spool.seek(0)
        with io.TextIOWrapper(stream, "utf-8", "replace", newline="") as text:
            shutil.copyfileobj(text, sys.stdout)


def write_files(
    result: pa.RecordBatchReader,
    path: str,
    format_name: str,
    is_directory: bool,
    token_separator: str,
    threads: int | None,
) -> None:
    """Writes one file, or a directory with one part file and the marker that Spark's committer leaves."""
    is_compressed = path.endswith(".gz") and format_name != "parquet"
    extension = {"tsv": "csv", "text": "txt", "bed": "txt"}.get(format_name, format_name) + ".gz" * is_compressed

    def write_parts(directory: str) -> None:
        with (
            open_for_replacement(to_local_path(directory) / f"part-00000-{uuid.uuid4()}.{extension}") as file,
            gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0) if is_compressed else nullcontext(file) as stream,
        ):
            if format_name == "parquet":
                writers.write_parquet(result, file)
            else:
                writers.write_text(result, cast(BinaryIO, stream), format_name, token_separator, threads)
        (to_local_path(directory) / "_SUCCESS").touch()

    replace_output(LocalFileSystem(), os.path.abspath(to_local_path(path)), is_directory, write_parts)
