"""Accesses any Hadoop file system through the JVM, with the cluster's credentials."""

import io
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any, BinaryIO

from spark_bw.engines.spark.failures import convert_storage_error
from spark_bw.io.file_system import FileEntry, build_sibling_path

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer
    from pyspark.sql import SparkSession


# An object appears, whole, when its stream is closed. A rename is a copy.
_OBJECT_STORE_SCHEMES = {"s3", "s3a", "s3n", "gs", "oss", "cosn", "obs"}


@contextmanager
def _translate_java_errors() -> Iterator[None]:
    from py4j.protocol import Py4JJavaError
    from pyspark.errors import PySparkException

    try:
        yield
    except (Py4JJavaError, PySparkException) as error:
        raise convert_storage_error(str(getattr(error, "java_exception", None) or repr(error))) from None


class _HadoopStream(io.RawIOBase):
    def __init__(self, stream: Any, size: int) -> None:
        self._stream, self._size, self._position = stream, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def _read_bytes(self, count: int) -> bytes:
        if (count := min(count, self._size - self._position)) <= 0:
            return b""
        with _translate_java_errors():
            self._stream.seek(self._position)
            data = bytes(self._stream.readNBytes(count))
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self._read_bytes(self._size)

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        data = self._read_bytes(len(view))
        view[: len(data)] = data
        return len(data)

    def close(self) -> None:
        if not self.closed:
            self._stream.close()
        super().close()


class HadoopFileSystem:
    """Implements the `FileSystem` protocol for the Hadoop file system that holds `path`."""

    def __init__(self, spark: "SparkSession", path: str) -> None:
        gateway: Any = spark.sparkContext._gateway
        self._gateway, self._hadoop = gateway, gateway.jvm.org.apache.hadoop.fs
        self._create_path = self._hadoop.Path
        self._configuration = spark._jsparkSession.sessionState().newHadoopConf()
        with _translate_java_errors():
            self._file_system = self._create_path(path).getFileSystem(self._configuration)
        self.has_atomic_rename = self._file_system.getUri().getScheme() not in _OBJECT_STORE_SCHEMES

    def open_file(self, path: str) -> BinaryIO:
        with _translate_java_errors():
            size = self._file_system.getFileStatus(self._create_path(path)).getLen()
            return io.BufferedReader(_HadoopStream(self._file_system.open(self._create_path(path)), size))

    def _create_file(self, path: str, write_content: Callable[[Any], object]) -> None:
        """Closing publishes an object, so a stream is not closed after an error."""
        with _translate_java_errors():
            write_content(stream := self._file_system.create(self._create_path(path), True))
            stream.close()

    def write_file(self, path: str, data: bytes) -> None:
        if not self.has_atomic_rename:
            return self._create_file(path, lambda stream: stream.write(bytearray(data)))
        temporary_path = build_sibling_path(path)
        try:
            self._create_file(temporary_path, lambda stream: stream.write(bytearray(data)))
            # With a .crc file, Hadoop would reject the model after a manual edit.
            directory, slash, name = temporary_path.rpartition("/")
            self.delete_path(f"{directory}{slash}.{name}.crc")
            self.rename_path(temporary_path, path)
        finally:
            self.delete_path(temporary_path)

    def list_entries(self, directory: str) -> list[FileEntry]:
        with suppress(FileNotFoundError), _translate_java_errors():
            return sorted(
                FileEntry(status.getPath().getName(), status.getLen(), status.getModificationTime() / 1e3)
                for status in self._file_system.listStatus(self._create_path(directory))
            )
        return []

    def has_path(self, path: str) -> bool:
        with _translate_java_errors():
            return bool(self._file_system.exists(self._create_path(path)))

    def is_directory(self, path: str) -> bool:
        with suppress(FileNotFoundError), _translate_java_errors():
            return bool(self._file_system.getFileStatus(self._create_path(path)).isDirectory())
        return False

    def rename_path(self, source: str, target: str) -> None:
        source_path, target_path = self._create_path(source), self._create_path(target)
        with _translate_java_errors():
            if not self.has_atomic_rename and self.has_path(target):
                with closing(self._file_system.open(source_path)) as content:
                    self._create_file(target, content.transferTo)
                self.delete_path(source)
            elif not self._file_system.rename(source_path, target_path):
                # HDFS replaces a file only with this flag, which only FileContext exposes.
                flags = self._gateway.new_array(self._hadoop.Options.Rename, 1)
                flags[0] = self._hadoop.Options.Rename.OVERWRITE
                context = self._hadoop.FileContext.getFileContext(self._file_system.getUri(), self._configuration)
                context.rename(source_path, target_path, flags)

    def delete_path(self, path: str) -> None:
        with _translate_java_errors():
            self._file_system.delete(self._create_path(path), True)
