"""Lists the files under the input paths, and loads them with columns that identify each row's file and position."""

import codecs
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, DataFrameReader, SparkSession, Window
from pyspark.sql import functions as F

from spark_bw.engines import storage
from spark_bw.engines.spark.reading import decompression
from spark_bw.engines.spark.reading.decompression import RecordSplitter
from spark_bw.engines.spark.reading.file_access import FEW_FILES, FILE_PATH, FILE_SIZE, FileAccess
from spark_bw.engines.spark.reading.table import INPUT_CHANGED, LINE, OFFSET_BITS, PROBLEM, ROW, SPLIT, quote_column
from spark_bw.engines.spark.settings import parse_version
from spark_bw.io import compression, sniffing
from spark_bw.io.file_system import FileSystem, escape_glob
from spark_bw.io.files.file_set import FileFunction, FileSet, Result, build_no_files_error
from spark_bw.options import SourceOptions

CORRUPT = "_bw_corrupt"  # the text of a record that Spark's parser rejects
_FILE_KEY, _FILE_BITS = "_bw_file_key", "_bw_file_bits"
_JAVA_CHARSETS = {"mac-roman": "MacRoman", "cp932": "windows-31j", "ascii": "US-ASCII"}


@dataclass
class FileListing(FileSet):
    spark: SparkSession
    paths: list[str]  # files, directories or globs
    options: SourceOptions
    access: FileAccess
    is_recursive: bool = False
    partition_filter: str | None = None  # --where, if it refers to partition columns alone

    @property
    def files(self) -> list[str]:
        return self.access.files

    def map_files(self, function: FileFunction[Result], files: Sequence[str]) -> dict[str, Result]:
        return self.access.map_files(function, files)

    def get_file_system(self, path: str) -> FileSystem:
        return self.access.get_file_system(path)

    def create_reader(self, source: str, **options: str | bool) -> DataFrameReader:
        return self.spark.read.format(source).options(recursiveFileLookup=self.is_recursive, **options)

    def _load_partitions(self, reader: DataFrameReader, paths: Sequence[str] | None = None) -> DataFrame:
        frame = reader.load(list(paths or self.paths))
        return frame.where(self.partition_filter) if self.partition_filter else frame

    def load_files(self, reader: DataFrameReader, paths: Sequence[str] | None = None) -> DataFrame:
        """Loads `paths`, or all the files, with the columns that `number_rows` needs."""
        columns = {_FILE_KEY: self._file_keys[0], SPLIT: F.col("_metadata.file_block_start")}
        return self._load_partitions(reader, paths).withColumns(columns)

    @cached_property
    def _file_keys(self) -> tuple[Column, dict[str | int, int]]:
        """A column that identifies a row's file, and for each of its values the file's index shifted by OFFSET_BITS.

        A path costs more than all of a row's other columns, so a hash of size and time replaces it if that is unique.
        """
        path = F.col(FILE_PATH)
        if len(self.files) == 1:
            return path, {}
        if self.access.has_many_small_files:  # their sizes and times would cost a request each
            return path, {file: k << OFFSET_BITS for k, file in enumerate(self.files)}
        file_hash = F.xxhash64(F.col(FILE_SIZE), F.col("_metadata.file_modification_time"))
        rows = sorted(self.access.index.select(path, file_hash).collect())
        self.access.files = [row[0] for row in rows] or self.files
        key_index = 1 if len({row[1] for row in rows}) == len(rows) else 0
        return (path, file_hash)[key_index], {row[key_index]: k << OFFSET_BITS for k, row in enumerate(rows)}

    def number_rows(self, frame: DataFrame) -> DataFrame:
        """Adds ROW to a frame from `load_files`, and the file's index to its SPLIT."""
        frame = frame.withColumn(ROW, F.monotonically_increasing_id())
        file_bits = self._file_keys[1]
        if len(file_bits) > 16:
            lookup = self.spark.createDataFrame(list(file_bits.items()), [_FILE_KEY, _FILE_BITS])
            frame = frame.join(F.broadcast(lookup), _FILE_KEY, "left")
        elif file_bits:
            cases = (F.when(F.col(_FILE_KEY) == key, bits) for key, bits in file_bits.items())
            frame = frame.withColumn(_FILE_BITS, F.coalesce(*cases))
        if file_bits:
            frame = frame.withColumn(SPLIT, F.col(SPLIT) + F.coalesce(F.col(_FILE_BITS), F.raise_error(INPUT_CHANGED)))
        return frame.drop(_FILE_KEY, _FILE_BITS)

    def number_lines(self, frame: DataFrame) -> DataFrame:
        """As `number_rows`. Many small files also get LINE, by a shuffle that costs less than opening them twice.

        Spark omits the shuffle from a job that does not use LINE.
        """
        frame = self.number_rows(frame)
        if not self.access.has_many_small_files or self.access.large_sizes:
            return frame
        by_file = Window.partitionBy(F.shiftright(SPLIT, OFFSET_BITS)).orderBy(SPLIT, ROW)
        return frame.withColumn(LINE, F.row_number().over(by_file).cast("long"))

    @property
    def charset(self) -> str:
        """Java's name for the encoding."""
        name = codecs.lookup(self.options.encoding).name.removesuffix("-sig")
        return _JAVA_CHARSETS.get(name, re.sub("-(?=[lb]e$)", "", name))

    def is_small(self, is_compressed: bool) -> bool:
        """Returns whether the files are local and fit on the driver. Compressed files have a lower limit."""
        if len(self.files) > FEW_FILES or not self.access.is_local:
            return False
        is_compressed |= any(map(compression.get_codec, self.files))
        return sum(self.access.local_sizes.values()) <= (2 if is_compressed else 16) << 20

    @cached_property
    def has_spark_codecs(self) -> bool:
        return decompression.has_spark_codecs(self.access)

    def load_records(self, split_records: RecordSplitter, paths: Sequence[str] | None, **options: str) -> DataFrame:
        """As `load_files` of the text source, for files that Spark cannot decompress."""
        files = self.load_files(self.create_reader("binaryFile", **options), paths)
        return decompression.load_records(files, split_records)

    def read_lines(self, separator: str | None = None) -> DataFrame:
        """Returns the rows of `load_lines`, numbered."""
        return self.number_lines(self.load_lines(separator))

    def load_lines(self, separator: str | None = None, paths: Sequence[str] | None = None, **options: str) -> DataFrame:
        """Returns each decoded line in the column `value`, with PROBLEM set if its bytes are invalid."""
        is_wide = self.charset.startswith(("utf-16", "utf-32"))  # Spark finds line breaks in the undecoded bytes
        if self.has_spark_codecs:
            options |= {"lineSep": separator} if separator and not is_wide else {}
            frame = self.load_files(self.create_reader("text", wholetext=is_wide, **options), paths)
        else:
            split_lines = partial(decompression.split_lines, separator=separator, is_whole=is_wide)
            frame = self.load_records(split_lines, paths, **options)
        line_bytes = F.col("value").cast("binary")
        text = F.decode(line_bytes, self.charset)
        if self.charset == "utf-8":
            has_validator = parse_version(self.spark.version) >= (4, 0)
            is_invalid = ~F.expr("is_valid_utf8(value)") if has_validator else F.encode(text, "utf-8") != line_bytes
            return frame.withColumn(PROBLEM, F.when(is_invalid, self.describe_encoding_error()))
        if is_wide:
            text = F.explode(F.split(F.regexp_replace(text, r"^\ufeff|(\r\n|\r|\n)\z", ""), separator or r"\r\n|\r|\n"))
        frame = frame.withColumn("value", text)
        return frame.withColumn(PROBLEM, F.when(F.col("value").contains("\ufffd"), self.describe_encoding_error()))


def list_files(spark: SparkSession, paths: Sequence[str], options: SourceOptions) -> FileListing:
    """Lists the files under `paths` recursively. A path that exists locally is never treated as a glob."""
    globs = [escape_glob(path) if os.path.exists(path) else path for path in paths]
    if not storage.is_classic_session(spark):
        globs = [glob if storage.has_scheme(glob) else os.path.abspath(glob) for glob in globs]
    index = spark.read.format("binaryFile").load(globs, recursiveFileLookup=True)
    files = sorted(re.sub(r"^([\w+.-]+):///", r"\1:/", file) for file in _list_input_files(index))
    return FileListing(spark, globs, options, FileAccess(index, files), is_recursive=True)


def _list_input_files(frame: DataFrame) -> list[str]:
    """Returns `frame.inputFiles()`, without its two calls to the JVM for each file."""
    if not storage.is_classic_session(spark := frame.sparkSession):
        return frame.inputFiles()
    gateway: Any = spark.sparkContext._gateway
    text = gateway.jvm.scala.runtime.ScalaRunTime.stringOf(frame._jdf.inputFiles())  # a URI's spaces are encoded
    return [file for file in text.removeprefix("Array(").removesuffix(")").split(", ") if file]


def _prune_partitions(listing: FileListing) -> None:
    discovered = listing.spark.read.format("binaryFile").load(listing.paths)
    # Spark silently skips subdirectories that are not partitions.
    listing.is_recursive = len(listing.files) > len(_list_input_files(discovered))
    where, partition_columns = listing.options.where, discovered.columns[4:]  # binaryFile has 4 columns
    if where and partition_columns and not listing.is_recursive:
        with suppress(AnalysisException):  # raised if the predicate refers to other columns too
            partition_schema = discovered.select([quote_column(name) for name in partition_columns]).schema
            _ = listing.spark.createDataFrame([], partition_schema).where(where).schema
            listing.partition_filter, index = where, discovered.where(where)
            listing.access = FileAccess(index, sorted(row[0] for row in index.select(FILE_PATH).collect()))


def discover_partitions(listing: FileListing) -> FileListing:
    """Decides whether subdirectories are partitions, and prunes them by --where. Updates and returns `listing`."""
    if any("=" in file.rpartition("/")[0] for file in listing.files):
        _prune_partitions(listing)
    if not listing.files:
        raise build_no_files_error(listing.paths, listing.partition_filter)
    return listing


def choose_batch_size(head: str, separator: str) -> int:
    """Returns the rows per Arrow batch. Spark 3.5 has no limit on a batch's bytes, so long lines get small batches."""
    line_count = head.count(separator)
    if len(head) > sniffing.HEAD_BYTES / 4 and line_count < 2:
        return 4
    return min(10_000, max(64 * line_count, 64))
