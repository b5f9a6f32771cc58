"""Finds the large CSV files that Spark can split, and splits into records those that it cannot decompress."""

import csv
import io
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_bw.engines.spark.reading.file_access import FILE_SIZE, SMALL_FILE_BYTES
from spark_bw.engines.spark.reading.listing import FileListing
from spark_bw.engines.spark.settings import is_local
from spark_bw.io import compression
from spark_bw.io.csv_sniffing import Dialect
from spark_bw.io.files.quoting import build_line_break_patterns


def _scan_for_quoted_line_breaks(lines: DataFrame, delimiter: str | None) -> set[int]:
    """Returns the sizes of such files in a text source. The scan splits the files, and a size is cheap in each row."""
    line = F.col("value")
    flags = [F.max(line.rlike(pattern)) for pattern in build_line_break_patterns(delimiter)]
    rows = lines.where(line.contains('"')).groupBy(FILE_SIZE).agg(*flags).collect()
    return {size for size, opens, closes in rows if opens and closes}


def _has_quote(stream: BinaryIO, file: str) -> bool:
    """Returns True for a compressed file too, which Spark's tasks decompress in parallel."""
    chunks = iter(partial(stream.read, SMALL_FILE_BYTES), b"")
    return bool(compression.get_codec(file)) or any(b'"' in chunk for chunk in chunks)


def _may_have_quotes(listing: FileListing) -> bool:
    """If the executors run on this machine, a search for one byte is far faster than their scan of every line."""
    if not (listing.access.is_local and is_local(listing.spark)):
        return True
    return any(listing.map_files(_has_quote, [file])[file] for file in list_scanned_files(listing))


def list_scanned_files(listing: FileListing) -> dict[str, int]:
    """Returns the files, with their sizes, that Spark searches for quoted line breaks. The others are read whole."""
    return {} if listing.is_small(is_compressed=False) else listing.access.large_sizes


def find_splittable_sizes(listing: FileListing, has_small_multiline_file: bool) -> set[int] | None:
    """Returns the sizes of the large files that can be parsed line by line, or None if every file can."""
    if listing.charset != "utf-8" or not listing.has_spark_codecs:
        return set()
    sizes, multiline_sizes = set(list_scanned_files(listing).values()), set()
    if sizes and _may_have_quotes(listing):
        lines = listing.load_files(listing.create_reader("text")).where(F.col(FILE_SIZE) > SMALL_FILE_BYTES)
        multiline_sizes = _scan_for_quoted_line_breaks(lines, listing.options.delimiter)
    return sizes - multiline_sizes if multiline_sizes or has_small_multiline_file else None


def split_records(stream: BinaryIO, encoding: str, dialect: Dialect, skips_header: bool) -> Iterator[bytes]:
    """Yields the non-blank records of a CSV file in UTF-8. As in Spark's reader, invalid bytes become U+FFFD."""
    lines: list[str] = []

    def read_lines() -> Iterator[str]:
        for k, line in enumerate(io.TextIOWrapper(stream, encoding, "replace", newline="")):
            lines.append(line if k else line.removeprefix("\ufeff"))
            yield lines[-1]

    csv.field_size_limit(2**31 - 1)
    escapechar = None if dialect.escape == '"' else dialect.escape
    for _ in csv.reader(read_lines(), delimiter=dialect.delimiter, escapechar=escapechar, skipinitialspace=True):
        if (record := "".join(lines).rstrip("\r\n")).strip():
            if not skips_header:
                yield record.encode()
            skips_header = False
        lines.clear()
