"""Lists and reads input files on the local disk, with the rules of Spark's file sources."""

import codecs
import glob
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import BinaryIO
from urllib.parse import quote, unquote

from spark_bw.errors import InputError
from spark_bw.io import compression, sniffing
from spark_bw.io.file_system import FileSystem
from spark_bw.io.files.file_set import FileFunction, FileSet, Result, build_missing_path_error, build_no_files_error
from spark_bw.io.local_file_system import LocalFileSystem, to_local_path
from spark_bw.options import SourceOptions

_READ_BYTES = 16 << 20


class SparkRequiredError(Exception):
    """The local engine cannot read the input. The message is a noun phrase that names the cause."""


def _expand_braces(pattern: str) -> list[str]:
    if not (match := re.search(r"(?<!\\)\{([^{}]*)\}", pattern)):
        return [pattern]
    before, after = pattern[: match.start()], pattern[match.end() :]
    return [expanded for option in match[1].split(",") for expanded in _expand_braces(before + option + after)]


def expand_glob(pattern: str) -> list[str]:
    """Returns the paths that a Hadoop glob matches. A path that exists is never treated as a glob."""
    if os.path.exists(pattern):
        return [pattern]
    patterns = (
        re.sub(r"\\(.)|\[\^", lambda match: glob.escape(match[1]) if match[1] else "[!", alternative)
        for alternative in _expand_braces(pattern)
    )
    return sorted({path for pattern in patterns for path in glob.iglob(pattern, include_hidden=True)})


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name.endswith("._COPYING_")


def walk_files(root: str) -> Iterator[str]:
    """Yields the regular files at or below `root`, except hidden ones such as _SUCCESS."""
    if os.path.isdir(root):
        for name in os.listdir(root):
            if not _is_hidden(name):
                yield from walk_files(os.path.join(root, name))
    elif os.path.isfile(root) and not _is_hidden(os.path.basename(root)):
        yield root


def _build_uri(path: str) -> str:
    """Quotes the characters that Hadoop quotes, so that both engines sort the files alike."""
    return "file:" + re.sub(r'[\x00-\x20"#%<>?\[\\\]^`{|}]', lambda match: quote(match[0]), path.replace(os.sep, "/"))


@dataclass
class LocalFileSet(FileSet):
    options: SourceOptions
    entries: list[tuple[str, str]]  # each file's URI, and its path relative to the input path that matched it
    max_bytes: int | None  # of the decompressed content of all the files
    threads: int | None
    _reserved_bytes: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @staticmethod
    def from_paths(
        paths: Sequence[str], options: SourceOptions, max_bytes: int | None = None, threads: int | None = None
    ) -> "LocalFileSet":
        """Lists `paths`, which are files, directories or globs."""
        entries = []
        for path in paths:
            if not (roots := expand_glob(pattern := os.path.abspath(to_local_path(path)))):
                raise build_missing_path_error(pattern)
            try:
                entries += [(_build_uri(file), file[len(root) :]) for root in roots for file in walk_files(root)]
            except PermissionError as error:
                raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        if not entries:
            raise build_no_files_error(paths)
        return LocalFileSet(options, sorted(entries), max_bytes, threads)

    @cached_property
    def files(self) -> list[str]:
        return [file for file, _ in self.entries]

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.options.encoding).name in ("utf-8", "utf-8-sig")

    def get_file_system(self, path: str) -> FileSystem:
        return LocalFileSystem()

    def get_path(self, file: str) -> str:
        return unquote(file).removeprefix("file:")

    @contextmanager
    def open_file(self, file: str) -> Iterator[BinaryIO]:
        try:
            with open(self.get_path(file), "rb") as stream:
                yield stream
        except (FileNotFoundError, PermissionError) as error:
            raise InputError(f"Cannot read {sniffing.format_path(file)}: {error.strerror}.") from None

    def map_files(self, function: FileFunction[Result], files: Sequence[str]) -> dict[str, Result]:
        results = {}
        for file in files:
            with self.open_file(file) as stream:
                results[file] = function(stream, file)
        return results

    def reserve_bytes(self, nbytes: int) -> None:
        """Counts `nbytes` of content. Raises SparkRequiredError if the total exceeds `max_bytes`."""
        with self._lock:
            self._reserved_bytes += nbytes
        if self.max_bytes is not None and self._reserved_bytes > self.max_bytes:
            raise SparkRequiredError(
                f"input above {self.max_bytes >> 20:,} MB, which may not fit in memory (--engine driver has no limit)"
            )

    def reserve_file_sizes(self) -> None:
        self.reserve_bytes(sum(os.path.getsize(self.get_path(file)) for file in self.files))

    def read_utf8(self, file: str) -> bytes:
        """Returns a text file's decompressed content in UTF-8, without a byte-order mark.

        Invalid bytes are kept if the encoding is UTF-8, and otherwise become U+FFFD.
        """
        with self.open_file(file) as raw_stream, sniffing.open_text(raw_stream, file) as stream:
            if compression.get_codec(file):
                chunks = []
                for chunk in iter(partial(stream.read, _READ_BYTES), b""):
                    self.reserve_bytes(len(chunk))
                    chunks.append(chunk)
                data = b"".join(chunks)
            else:
                data = stream.read()
        if not self.is_utf8:
            data = data.decode(self.options.encoding, "replace").encode(errors="replace")
        return data.removeprefix(codecs.BOM_UTF8)
