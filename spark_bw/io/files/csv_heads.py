"""Reads the head of every CSV file, to group the files by dialect and to find quoted line breaks in the small ones."""

import hashlib
from collections.abc import Collection
from functools import partial
from typing import BinaryIO, NamedTuple

from spark_bw.errors import NoInputError
from spark_bw.io import csv_sniffing, sniffing
from spark_bw.io.csv_sniffing import Dialect
from spark_bw.io.files import quoting
from spark_bw.io.files.file_set import FileSet
from spark_bw.options import LayoutOptions, SourceOptions

_MAX_SEARCH_BYTES = 32 << 20  # of a small file, decompressed


class SniffedFiles(NamedTuple):
    files_by_dialect: dict[Dialect, list[str]]
    head_rows: list[list[str]]  # of the first file that has any
    first_file: str
    has_quotes: bool  # in the head of any file
    has_fffd: bool  # U+FFFD is in the head of a file, and so is data
    has_small_multiline_file: bool  # a file that was read whole may have a line break inside quotes


class _HeadSummary(NamedTuple):
    first_line_digest: bytes
    has_rows: bool  # below its first line
    has_quotes: bool
    has_fffd: bool
    is_multiline: bool  # False for a file that the engine scans itself


def _summarize_head(
    stream: BinaryIO, file: str, options: SourceOptions, scanned_files: Collection[str]
) -> _HeadSummary | None:
    """Returns None for a file with no values."""
    data = sniffing.read_start(stream, file, sniffing.HEAD_BYTES if file in scanned_files else _MAX_SEARCH_BYTES)
    if not (head := sniffing.decode_head(data, file, options.encoding)).strip(" \r\n\t,;"):
        return None
    is_multiline = file not in scanned_files and (
        len(data) == _MAX_SEARCH_BYTES
        or quoting.has_quoted_line_break(data.decode("utf-8-sig", "replace"), options.delimiter)
    )
    digest = hashlib.sha256(head.partition("\n")[0].encode()).digest()
    return _HeadSummary(digest, len(head.strip().splitlines()) > 1, '"' in head, "\ufffd" in head, is_multiline)


def _sniff_dialect(stream: BinaryIO, file: str, options: SourceOptions, layout: LayoutOptions) -> Dialect:
    head = sniffing.decode_head(sniffing.read_start(stream, file), file, options.encoding)
    return csv_sniffing.sniff_dialect(head, options, layout)[0]


def sniff_files(file_set: FileSet, layout: LayoutOptions, scanned_files: Collection[str]) -> SniffedFiles:
    """Groups the non-empty files by dialect. Files share one if their first line is the same header.

    The caller searches `scanned_files` for quoted line breaks itself. The other files are read whole for that.
    """
    options = file_set.options
    summarize_head = partial(_summarize_head, options=options, scanned_files=scanned_files)
    summaries = {file: head for file, head in file_set.map_files(summarize_head, file_set.files).items() if head}
    if not summaries:
        raise NoInputError(f"{sniffing.format_path(file_set.files[0])} is empty, so there are no sequences.")
    first_file = next((file for file, head in summaries.items() if head.has_rows), next(iter(summaries)))
    summaries = {first_file: summaries[first_file]} | summaries  # a header alone says nothing about the columns' types
    file_by_digest: dict[bytes, str] = {}
    examples = {file: file_by_digest.setdefault(head.first_line_digest, file) for file, head in summaries.items()}
    _, *other_examples = file_by_digest.values()
    first_dialect, head_rows = csv_sniffing.sniff_dialect(file_set.read_head(first_file), options, layout)
    sniff_dialect = partial(_sniff_dialect, options=options, layout=layout)
    dialects = {first_file: first_dialect} | file_set.map_files(sniff_dialect, other_examples)
    titled_files = [file for file, example in examples.items() if file != example and dialects[example].header_line > 1]
    dialects |= file_set.map_files(sniff_dialect, titled_files)
    files_by_dialect: dict[Dialect, list[str]] = {}
    for file, example in examples.items():
        files_by_dialect.setdefault(dialects.get(file) or dialects[example], []).append(file)
    *_, has_quotes, has_fffd, is_multiline = map(any, zip(*summaries.values(), strict=True))
    return SniffedFiles(files_by_dialect, head_rows, first_file, has_quotes, has_fffd, is_multiline)
