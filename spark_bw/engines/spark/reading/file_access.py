"""Reads the heads and footers of input files in parallel: on the driver's threads, or in one Spark job."""

import io
import os
import pickle
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import BinaryIO
from urllib.parse import unquote

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_bw.engines import storage
from spark_bw.engines.spark import tasks
from spark_bw.engines.spark.connect_file_system import ConnectFileSystem
from spark_bw.engines.spark.settings import parse_version
from spark_bw.io import compression
from spark_bw.io.file_system import FileSystem, escape_glob
from spark_bw.io.files.file_set import FileFunction, Result, map_concurrently
from spark_bw.io.sniffing import HEAD_BYTES, format_path
from spark_bw.io.table import Batches

SMALL_FILE_BYTES = 1 << 20  # reading all of such a file costs about as much as opening it on an object store
FEW_FILES = 64
FILE_PATH, FILE_SIZE = "_metadata.file_path", "_metadata.file_size"


def _apply_to_contents(batches: Batches, function: FileFunction[object], files: frozenset[str]) -> Batches:
    for batch in batches:
        contents = zip(batch.column(0).to_pylist(), batch.column(1), strict=True)
        results = {file: function(io.BytesIO(content.as_py()), file) for file, content in contents if file in files}
        yield tasks.build_payload(0, pickle.dumps(results))


@dataclass
class FileAccess:
    index: DataFrame  # the binaryFile source of the input. It holds the listing, so using it lists nothing again.
    files: list[str]  # sorted URIs, as FILE_PATH spells them
    _file_systems: dict[str, FileSystem] = field(default_factory=dict)

    @cached_property
    def is_local(self) -> bool:
        """True if the files are on this process's disk. A Spark Connect server can have a disk of its own."""
        has_local_scheme = all(file.startswith("file:") for file in self.files)
        return has_local_scheme and all(os.path.exists(storage.to_local_path(unquote(f))) for f in self.files[:1])

    @cached_property
    def _needs_server(self) -> bool:
        return not (self.is_local or storage.is_classic_session(self.index.sparkSession))

    @cached_property
    def local_sizes(self) -> dict[str, int]:
        """The size of each file if `is_local`, and otherwise empty."""
        return {file: storage.to_local_path(unquote(file)).stat().st_size for file in self.files if self.is_local}

    @cached_property
    def large_sizes(self) -> dict[str, int]:
        """The size of each file above SMALL_FILE_BYTES. Spark prunes the other files without a request for each."""
        if self.is_local:
            return {file: size for file, size in self.local_sizes.items() if size > SMALL_FILE_BYTES}
        return dict(self.index.where(F.col(FILE_SIZE) > SMALL_FILE_BYTES).select(FILE_PATH, FILE_SIZE).collect())

    @property
    def has_many_small_files(self) -> bool:
        """True if opening the files costs more than reading them."""
        return len(self.files) > FEW_FILES and sum(self.large_sizes.values()) < len(self.files) * SMALL_FILE_BYTES

    def get_file_system(self, path: str) -> FileSystem:
        """Returns one object for each scheme and authority, because creating one copies Hadoop's configuration."""
        if (root := re.split(r"(?<![:/])/|:/(?!/)", path)[0]) not in self._file_systems:
            self._file_systems[root] = (
                ConnectFileSystem(self.index.sparkSession, None)
                if self._needs_server
                else storage.get_file_system(path)
            )
        return self._file_systems[root]

    def fetch_range(self, file: str, offset: int, nbytes: int) -> bytes:
        """Transfers a part of a file, which a task reads whole. A negative `offset` counts from the end."""
        frame = self.index.sparkSession.read.format("binaryFile").load(escape_glob(unquote(file)))
        return bytes(frame.select(F.substring("content", offset + (offset >= 0), nbytes)).collect()[0][0])

    def _fetch_head(self, file: str) -> BinaryIO:
        """Returns a stream that begins as the text `file` does. The server stops reading after the first lines."""
        spark, codec = self.index.sparkSession, compression.get_codec(file)
        is_native_zstd = file.endswith(".zst") and parse_version(spark.version) >= (4, 1)
        if codec and not (file.endswith((".gz", ".bz2")) or is_native_zstd):
            return io.BytesIO(self.fetch_range(file, 0, 4 * SMALL_FILE_BYTES))
        line = F.substring(F.col("value").cast("binary"), 1, HEAD_BYTES)
        lines = spark.read.text(escape_glob(unquote(file)), lineSep="\n").select(line)
        line_count, head = 16, b""
        while len(head) < HEAD_BYTES and line_count:
            rows = lines.limit(line_count).collect()
            head = b"".join(row[0] + b"\n" for row in rows)
            line_count = (
                min(2 * line_count * HEAD_BYTES // len(head), 512 * line_count) if len(rows) == line_count else 0
            )
        if not codec:
            return io.BytesIO(head)
        with pa.CompressedOutputStream(sink := pa.BufferOutputStream(), codec) as stream:
            stream.write(head)
        return io.BytesIO(sink.getvalue())

    def map_files(
        self, function: FileFunction[Result], files: Sequence[str], on_server: Callable[[str], Result] | None = None
    ) -> dict[str, Result]:
        """Applies `function` to each of `files`, and returns the results in that order.

        A Spark Connect client cannot seek in a remote file. Of a large one, `function` gets only the first HEAD_BYTES
        of text, unless `on_server` replaces it.
        """
        results: dict[str, Result] = {}
        small_files = frozenset(files).difference(self.large_sizes if len(files) > FEW_FILES else ())
        if len(small_files) > FEW_FILES and not self.is_local:
            contents = self.index.where(F.col(FILE_SIZE) <= SMALL_FILE_BYTES).select(FILE_PATH, "content")
            apply_function = partial(_apply_to_contents, function=function, files=small_files)
            for batch_results in tasks.collect_values(tasks.map_partitions(contents, apply_function)):
                results |= batch_results
        file_systems = {file: self.get_file_system(file) for file in files if file not in results}
        unseekable = self.large_sizes if self._needs_server else {}

        def apply_on_driver(file: str) -> Result:
            if file in unseekable:
                return on_server(file) if on_server else function(self._fetch_head(file), file)
            with (
                storage.translate_os_errors("read", format_path(file)),
                file_systems[file].open_file(unquote(file)) as stream,
            ):
                return function(stream, file)

        results |= map_concurrently(apply_on_driver, list(file_systems))
        return {file: results[file] for file in files}
