"""Decompresses in Python the text files that Spark has no codec for, such as those of the `lz4` command."""

import codecs
import io
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import BinaryIO
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import BinaryType, StructField, StructType

from spark_bw.engines.spark import tasks
from spark_bw.engines.spark.reading.file_access import FILE_PATH, FileAccess
from spark_bw.engines.spark.reading.table import quote_column
from spark_bw.engines.spark.settings import parse_version
from spark_bw.io import compression, sniffing
from spark_bw.io.file_system import escape_glob
from spark_bw.io.table import Batches

RecordSplitter = Callable[[BinaryIO], Iterable[bytes]]
_HADOOP_EXTENSIONS = (".gz", ".bz2", ".zst", ".lz4", ".snappy")
_BATCH_BYTES = 1 << 20


def _check_framing(file: BinaryIO, path: str) -> bool:
    """Returns whether a file has Hadoop's framing. Hadoop's codec would read any other as empty, or not at all."""
    is_hadoop = compression.has_hadoop_framing(file, path)
    sniffing.read_start(file, path, 1)
    return is_hadoop


def has_spark_codecs(access: FileAccess) -> bool:
    """Returns whether Spark can decompress all the files itself."""
    spark, files = access.index.sparkSession, [file for file in access.files if compression.get_codec(file)]
    if not all(file.endswith(_HADOOP_EXTENSIONS) for file in files):
        return False
    if (zstd_files := [file for file in files if file.endswith(".zst")]) and parse_version(spark.version) < (4, 1):
        try:  # earlier versions need Hadoop's native library
            spark.read.text(escape_glob(unquote(zstd_files[0]))).select(F.length("value")).first()
        except Exception as error:
            if "native zStandard library not available" not in str(error):
                raise
            return False
    return all(
        access.map_files(_check_framing, [file for file in files if file.endswith((".lz4", ".snappy"))]).values()
    )


def split_lines(stream: BinaryIO, separator: str | None, is_whole: bool) -> Iterable[bytes]:
    """Returns the records of Spark's text source, with `separator` as its lineSep and `is_whole` as its wholetext."""
    if is_whole:
        return [stream.read()]
    if separator:
        return stream.read().removeprefix(codecs.BOM_UTF8).split(separator.encode())
    lines = (line.removesuffix("\n").encode("latin-1") for line in io.TextIOWrapper(stream, "latin-1"))
    return (line if k else line.removeprefix(codecs.BOM_UTF8) for k, line in enumerate(lines))


def _batch_records(records: Iterable[bytes]) -> Iterator[list[bytes]]:
    batch, nbytes = [], 0
    for record in records:
        batch.append(record)
        if (nbytes := nbytes + len(record) + 1) > _BATCH_BYTES:
            yield batch
            batch, nbytes = [], 0
    yield batch


def _split_files(batches: Batches, split_records: RecordSplitter) -> Batches:
    """Replaces the first two columns, a file's path and content, with a row for each record."""
    for batch in batches:
        for row_index, path in enumerate(batch.column(0).to_pylist()):
            with sniffing.open_text(io.BytesIO(batch.column(1)[row_index].as_py()), path) as stream:
                for records in _batch_records(split_records(stream)):
                    others = [column.take(np.full(len(records), row_index)) for column in batch.columns[2:]]
                    yield pa.record_batch([pa.array(records, pa.binary()), *others], ["value", *batch.schema.names[2:]])


def load_records(files: DataFrame, split_records: RecordSplitter) -> DataFrame:
    """Returns the records of a binaryFile source in the column `value`, with its partition and added columns."""
    other_fields = files.schema.fields[4:]  # binaryFile has 4 columns
    contents = files.select(FILE_PATH, "content", *(quote_column(field.name) for field in other_fields))
    schema = StructType([StructField("value", BinaryType()), *other_fields])
    records = tasks.map_partitions(contents, partial(_split_files, split_records=split_records), schema)
    return records.withColumn("value", F.col("value").cast("string"))
