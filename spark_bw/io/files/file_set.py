"""The interface through which format detection reads input files, on a local disk or through Spark."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import BinaryIO, NamedTuple, TypeVar

from spark_bw.errors import ENCODING_ADVICE, InputError, NoInputError
from spark_bw.io import sniffing
from spark_bw.io.file_system import FileSystem
from spark_bw.options import LayoutOptions, SavedLayout, SourceOptions

Result = TypeVar("Result")
FileFunction = Callable[[BinaryIO, str], Result]  # takes a file's stream and its URI
THREAD_COUNT = 16


class ReadHints(NamedTuple):
    """What a format's reader knows about the use of its rows, before the layout is resolved."""

    requested: LayoutOptions
    layout: SavedLayout  # `requested` over the model's saved options
    has_labels: bool
    needs_row_numbers: bool  # to identify results, because no option names an id column

    @staticmethod
    def from_layouts(requested: LayoutOptions, saved: SavedLayout | None, has_labels: bool) -> "ReadHints":
        """`saved` is the layout of the model, if there is one. Its columns help to find a header."""
        merged = (saved or SavedLayout()).model_copy(update=requested.get_explicit())
        if requested.sequence or requested.wide:
            merged = merged.model_copy(update={"value": requested.value, "order": requested.order})
        return ReadHints(requested, merged, has_labels, needs_row_numbers=saved is not None and not merged.id)


class FileSet(ABC):
    options: SourceOptions

    @property
    @abstractmethod
    def files(self) -> list[str]:
        """The sorted URIs of the files."""

    @abstractmethod
    def map_files(self, function: FileFunction[Result], files: Sequence[str]) -> dict[str, Result]:
        """Applies `function`, which may read only the head of a large file, and returns the results in order."""

    @abstractmethod
    def get_file_system(self, path: str) -> FileSystem:
        """Returns the file system of a URI."""

    @cached_property
    def _starts(self) -> dict[str, bytes]:
        return {}

    def read_head(self, file: str | None = None) -> str:
        """Returns the decoded start of `file`, or of the first file."""
        if (file := file or self.files[0]) not in self._starts:
            self._starts.update(self.map_files(sniffing.read_start, [file]))
        return sniffing.decode_head(self._starts[file], file, self.options.encoding)

    def describe_encoding_error(self) -> str:
        """Returns the problem of a row whose bytes are invalid."""
        return f"it is not {self.options.encoding.upper()} text. {ENCODING_ADVICE}"


def check_encoding(name: str) -> None:
    try:
        codecs.lookup(name)
    except LookupError:
        raise InputError(f"There is no encoding {name!r}. Try utf-8, cp1252, latin-1 or utf-16.") from None


def build_missing_path_error(path: str) -> NoInputError:
    return NoInputError(f"There is no such path: {path}. Check its spelling.")


def build_no_files_error(paths: Sequence[str], where: str | None = None) -> NoInputError:
    where_clause = f" where {where}" if where else ""
    return NoInputError(
        f"There are no files in {', '.join(paths)}{where_clause}. Names that begin with _ or a dot are ignored."
    )


def map_concurrently(function: Callable[[str], Result], paths: Sequence[str]) -> dict[str, Result]:
    """Applies `function` to each path, on threads unless the paths are local, and so have no latency to overlap."""
    if len(paths) < 2 or all(path.startswith("file:") for path in paths):
        return {path: function(path) for path in paths}
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        return dict(zip(paths, pool.map(function, paths), strict=True))
