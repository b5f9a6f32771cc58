"""Resolves paths, and reads and writes small files.

One rule applies to every path: if it has no scheme, it is on the active SparkSession's default file system, as it is
for Spark's own readers. With no session, or with `file:`, it is local and needs no JVM.
"""

import errno
import os
import posixpath
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from spark_bw.engines.spark.connect_file_system import ConnectFileSystem, read_hadoop_setting
from spark_bw.engines.spark.hadoop_file_system import HadoopFileSystem
from spark_bw.errors import InputError
from spark_bw.io.file_system import FileSystem, build_sibling_path, join_path
from spark_bw.io.local_file_system import LocalFileSystem, open_for_replacement, to_local_path

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

__all__ = ["LocalFileSystem", "build_sibling_path", "join_path", "open_for_replacement", "to_local_path"]
PathLike = str | os.PathLike[str]
_SCHEME = re.compile(r"file:|[A-Za-z][A-Za-z0-9+.-]+:/")
_BAD_PATH_ERRNOS = {
    errno.ENOENT, errno.EACCES, errno.EPERM, errno.EROFS, errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.EINVAL,
    errno.ENAMETOOLONG, errno.ELOOP,
}  # fmt: skip
_DEFAULT_URIS: "WeakKeyDictionary[SparkSession, str | None]" = WeakKeyDictionary()


def get_active_session() -> "SparkSession | None":
    """Returns this process's SparkSession or None, without importing PySpark."""
    if "pyspark.sql" in sys.modules:
        with suppress(RuntimeError, sys.modules["pyspark.errors"].PySparkException):
            session: SparkSession = sys.modules["pyspark.sql"].SparkSession.active()
            return session
    return None


def is_under_spark_submit() -> bool:
    return "PYSPARK_GATEWAY_PORT" in os.environ


def get_configuration_directory() -> Path:
    """Returns the directory of spark-defaults.conf, which need not exist."""
    return Path(os.environ.get("SPARK_CONF_DIR") or Path(os.environ.get("SPARK_HOME", os.devnull), "conf"))


def is_classic_session(spark: "SparkSession | None") -> bool:
    """Returns whether `spark` is a session with a local JVM, as opposed to a Spark Connect session."""
    return spark is not None and "_jsparkSession" in vars(spark)


def has_scheme(path: str) -> bool:
    return bool(_SCHEME.match(path))


def _get_default_uri(spark: "SparkSession") -> str | None:
    """Returns the session's default file system, such as `hdfs://namenode:8020`, or None if that is local."""
    if spark not in _DEFAULT_URIS:
        if is_classic_session(spark):
            uri = spark.sparkContext._jsc.hadoopConfiguration().get("fs.defaultFS")
        else:
            uri = read_hadoop_setting(spark, "fs.defaultFS") or ""
        _DEFAULT_URIS[spark] = re.sub(r"/$", "", uri) if has_scheme(uri) and not uri.startswith("file:") else None
    return _DEFAULT_URIS[spark]


def qualify_path(path: str) -> str:
    """Adds the scheme to a path on a remote default file system, and makes a `file:` path absolute.

    HDFS forbids a colon in a name, so there it becomes %3A, as in the partition directories that Spark writes.
    """
    if path.startswith("file:"):
        return f"file:{os.path.abspath(to_local_path(path))}"
    if not has_scheme(path) and (spark := get_active_session()) and (default_uri := _get_default_uri(spark)):
        if not path.startswith("/"):  # Hadoop's working directory is the user's home directory
            is_classic = is_classic_session(spark)
            user = spark.sparkContext.sparkUser() if is_classic else spark.sql("SELECT current_user()").collect()[0][0]
            path = f"/user/{user}/{path}"
        path = default_uri + posixpath.normpath(path)
    match = re.fullmatch(r"((?:s?webhdfs|hdfs|viewfs):(?://[^/]*)?)(.*)", path)
    return match[1] + match[2].replace(":", "%3A") if match else path


def is_local_path(path: str) -> bool:
    return not has_scheme(path := qualify_path(path)) or path.startswith("file:")


def get_file_system(path: str) -> FileSystem:
    """Returns the file system of `path`, whose methods take qualified paths."""
    if is_local_path(path):
        return LocalFileSystem()
    if (spark := get_active_session()) is None:
        raise InputError(f"{path} is read and written through Spark. Start a SparkSession first.")
    if is_classic_session(spark):
        return HadoopFileSystem(spark, path)
    return ConnectFileSystem(spark, _get_default_uri(spark))


@contextmanager
def translate_os_errors(action: str, path: str) -> Iterator[None]:
    """Names the `action` and `path` in an OSError. A bad path becomes an InputError; an outage stays an OSError."""
    try:
        yield
    except OSError as error:
        message = f"Cannot {action} {path}: {error.strerror or error}."
        if error.errno == errno.ENOENT and not is_local_path(path):
            message += " For a file on the driver's disk, begin its path with file:."
        raise (InputError if error.errno in _BAD_PATH_ERRNOS else OSError)(message) from None


def read_file(path: PathLike) -> bytes:
    with (
        translate_os_errors("read", name := qualify_path(os.fspath(path))),
        get_file_system(name).open_file(name) as file,
    ):
        return file.read()


def write_file(path: PathLike, data: bytes) -> None:
    """Writes atomically. Raises OSError for any failure, a bad path included."""
    try:
        get_file_system(name := qualify_path(os.fspath(path))).write_file(name, data)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror or error}.") from None


def check_output(path: str, overwrite: bool, allow_directory: bool = False) -> None:
    """Raises InputError, before the work starts, if the output exists or cannot be written."""
    has_slash, path = path.endswith("/"), qualify_path(path)
    with translate_os_errors("write", path):
        file_system = get_file_system(path)
        if (file_system.is_directory(path) or has_slash) and not allow_directory:
            raise InputError(f"{path} is a directory. Give the name of a file to write.")
        if file_system.has_path(path) and not overwrite:
            raise InputError(f"{path} exists. Choose another name, or add --overwrite to replace it.")
        file_system.write_file(probe_path := build_sibling_path(path), b"")
        file_system.delete_path(probe_path)
