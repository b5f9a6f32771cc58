"""Remote files for a Spark Connect client, which has no JVM.

The server lists and reads any file system, with its own credentials, but it writes a named file only to its default
file system. On any other, the client writes through PyArrow, with the client's credentials.
"""

import io
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, BinaryIO
from urllib.parse import unquote

from spark_bw.engines.spark.failures import convert_storage_error
from spark_bw.io.file_system import FileEntry, escape_glob

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_CHUNK_BYTES = 8 << 20  # a gRPC message holds 128 MiB


@contextmanager
def _translate_server_errors() -> Iterator[None]:
    from pyspark.errors import PySparkException

    try:
        yield
    except PySparkException as error:
        raise convert_storage_error(str(error)) from None


def read_hadoop_setting(spark: "SparkSession", key: str) -> str | None:
    """Returns a value from the server's Hadoop configuration, which only SQL's SET exposes."""
    with _translate_server_errors():
        value = spark.sql(f"SET `{key.replace('`', '')}`").collect()[0].value
    return None if value == "<undefined>" else str(value)


class ConnectFileSystem:
    """Implements the `FileSystem` protocol. `default_uri` is the server's default file system, if that is remote."""

    has_atomic_rename = False

    def __init__(self, spark: "SparkSession", default_uri: str | None) -> None:
        self._spark, self._default_uri = spark, default_uri

    def _load_files(self, path: str) -> "DataFrame":
        return self._spark.read.format("binaryFile").load(escape_glob(path), recursiveFileLookup=True)

    def _list_relative_names(self, path: str) -> list[FileEntry]:
        """Returns the files at or below `path`, named relative to it. A file at `path` itself has an empty name."""
        with _translate_server_errors():
            rows = self._load_files(path).selectExpr("path", "length", "unix_millis(modificationTime)").collect()
        root = re.sub(r"^\w[\w+.-]*:(//[^/]*)?", "", path).rstrip("/")
        relative_name = re.compile(rf"{re.escape(root)}(?:/(.*))?$")
        matches = ((relative_name.search(unquote(uri)), size, time) for uri, size, time in rows)
        return [FileEntry(match[1] or "", size, time / 1e3) for match, size, time in matches if match]

    def open_file(self, path: str) -> BinaryIO:
        """Transfers the entire file."""
        starts = f"explode(sequence(1, int(length) + 1, {_CHUNK_BYTES})) AS start"
        with _translate_server_errors():
            chunks = self._load_files(path).selectExpr("content", starts)
            rows = chunks.selectExpr("start", f"substring(content, start, {_CHUNK_BYTES})").collect()
        return io.BytesIO(b"".join(chunk for _, chunk in sorted(rows)))

    def _get_default_path(self, path: str) -> str | None:
        """Returns `path` without its scheme and authority, if it is on the server's default file system."""
        if self._default_uri and path.startswith(f"{self._default_uri}/"):
            return path.removeprefix(self._default_uri)
        return None

    def _read_s3_options(self, bucket: str) -> dict[str, str | None]:
        """Returns the server's endpoint and region for `bucket`, so that the client writes where the server reads."""

        def read_option(name: str) -> str | None:
            keys = (f"fs.s3a.bucket.{bucket}.{name}", f"fs.s3a.{name}")
            return next(filter(None, (read_hadoop_setting(self._spark, key) for key in keys)), None)

        endpoint = read_option("endpoint")
        return {
            "endpoint_override": None if endpoint == "s3.amazonaws.com" else endpoint,
            "region": read_option("endpoint.region"),
            "scheme": "http" if read_option("connection.ssl.enabled") == "false" else "https",
        }

    def write_file(self, path: str, data: bytes) -> None:
        """The server copies an upload once it is complete, so killing the client cannot leave a partial file."""
        from pyarrow import fs

        if default_path := self._get_default_path(path):
            with tempfile.NamedTemporaryFile() as file, _translate_server_errors():
                file.write(data)
                file.flush()
                self._spark.copyFromLocalToFs(file.name, default_path)
        else:
            scheme, _, key = path.partition("://")
            if scheme.startswith("s3"):
                file_system = fs.S3FileSystem(**self._read_s3_options(bucket=key.partition("/")[0]))
            else:
                file_system, key = fs.FileSystem.from_uri(path)
            stream = file_system.open_output_stream(key, compression=None)
            stream.write(data)
            stream.close()

    def list_entries(self, directory: str) -> list[FileEntry]:
        """Omits the names that Spark's readers skip, which begin with a dot or an underscore."""
        with suppress(FileNotFoundError):
            files = self._list_relative_names(directory)
            children = {file.name.partition("/")[0]: file for file in files if file.name}
            return sorted(file._replace(name=name) for name, file in children.items())
        return []

    def has_path(self, path: str) -> bool:
        with suppress(FileNotFoundError), _translate_server_errors():
            return bool(self._load_files(path).columns)
        return False

    def is_directory(self, path: str) -> bool:
        with suppress(FileNotFoundError):
            return all(file.name for file in self._list_relative_names(path))
        return False

    def rename_path(self, source: str, target: str) -> None:
        self.write_file(target, self.open_file(source).read())
        self.delete_path(source)

    def delete_path(self, path: str) -> None:
        """Uses the call with which `pyspark.ml` overwrites a saved model, the only deletion that the server offers."""
        from pyspark.ml.connect.readwrite import RemoteMLWriter

        with _translate_server_errors():
            RemoteMLWriter.handleOverwrite(path, shouldOverwrite=True)
