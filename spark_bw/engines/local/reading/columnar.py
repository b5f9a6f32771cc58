"""Reads Parquet and ORC files. A column is loaded when it is first used, with the type that Spark would give it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import orc, parquet

from spark_bw.data.block import compute_offsets
from spark_bw.engines.local.reading.table import FileTable
from spark_bw.errors import InputError
from spark_bw.inference.threads import count_cores
from spark_bw.io.files import footers
from spark_bw.io.files.file_set import ReadHints
from spark_bw.io.files.local_files import LocalFileSet, SparkRequiredError
from spark_bw.io.sniffing import format_path

_UTC_TIMESTAMP = pa.timestamp("us", "UTC")
_VALUE_BYTES = 4  # of a value that is encoded as a dictionary index or in a run
_ORC_COMPRESSION_RATIO = 8
_SPARK_TYPES = {
    pa.null(): pa.int32(),
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.string_view(): pa.large_string(),
    pa.binary_view(): pa.large_binary(),
}


class _Footer(NamedTuple):
    schema: pa.Schema
    row_count: int
    nbytes: int  # of the decoded content, estimated


def _convert_type(dtype: pa.DataType) -> pa.DataType:
    """Drops what Arrow restores from its own metadata, such as a dictionary encoding, which Spark ignores."""
    if pa.types.is_dictionary(dtype):
        return _convert_type(dtype.value_type)
    if isinstance(dtype, pa.BaseExtensionType):
        return _convert_type(dtype.storage_type)
    if pa.types.is_list(dtype) or pa.types.is_fixed_size_list(dtype) or pa.types.is_large_list(dtype):
        return (pa.large_list if pa.types.is_large_list(dtype) else pa.list_)(_convert_type(dtype.value_type))
    if pa.types.is_struct(dtype):
        return pa.struct([(field.name, _convert_type(field.type)) for field in dtype])
    if pa.types.is_timestamp(dtype):
        return pa.timestamp(footers.get_time_unit(dtype), dtype.tz and "UTC")
    return pa.int64() if pa.types.is_duration(dtype) else _SPARK_TYPES.get(dtype, dtype)


@contextmanager
def _open_file(file_set: LocalFileSet, file: str, source: str) -> Iterator[parquet.ParquetFile | orc.ORCFile]:
    with file_set.open_file(file), pa.OSFile(file_set.get_path(file)) as stream:
        try:
            if source == "orc":
                yield orc.ORCFile(stream)
            else:
                yield parquet.ParquetFile(stream, coerce_int96_timestamp_unit="us")
        except (OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            if getattr(error, "errno", None):  # the disk failed, and Arrow raises OSError for bad data too
                raise
            raise InputError(f"{format_path(file)} is damaged, or not in the format of the others. {error}") from None


def _read_footer(file_set: LocalFileSet, file: str, source: str) -> _Footer:
    if not (size := os.path.getsize(file_set.get_path(file))):
        return _Footer(pa.schema([]), 0, 0)
    with _open_file(file_set, file, source) as reader:
        if source == "orc":
            types = {f.name: _UTC_TIMESTAMP if pa.types.is_timestamp(f.type) else f.type for f in reader.schema}
            nbytes = max(size * _ORC_COMPRESSION_RATIO, reader.nrows * len(types) * _VALUE_BYTES)
            return _Footer(pa.schema(types), reader.nrows, nbytes)
        metadata = reader.metadata
        if b"VectorUDT" in (metadata.metadata or {}).get(b"org.apache.spark.sql.parquet.row.metadata", b""):
            raise SparkRequiredError("a column of pyspark.ml vectors")
        legacy_timestamps = {column.path for column in reader.schema if column.physical_type == "INT96"}
        types = {f.name: _UTC_TIMESTAMP if f.name in legacy_timestamps else f.type for f in reader.schema_arrow}
        row_groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = (row_group.column(k) for row_group in row_groups for k in range(row_group.num_columns))
        nbytes = sum(max(chunk.total_uncompressed_size, chunk.num_values * _VALUE_BYTES) for chunk in chunks)
        return _Footer(pa.schema(types), metadata.num_rows, nbytes)


def _unify_types(schemas: Mapping[str, pa.Schema]) -> tuple[dict[str, pa.DataType], dict[str, str]]:
    """Returns the types of the first file's columns, widened for the others, and an error for each that has none."""
    examples: dict[str, dict[pa.DataType, str]] = {}
    for schema, file in {schema: file for file, schema in schemas.items()}.items():
        for field in schema:
            if not pa.types.is_null(field.type):
                examples.setdefault(field.name.casefold(), {})[_convert_type(field.type)] = file
    types, errors, mixed_units = {}, {}, footers.find_mixed_time_units(schemas)
    for field in next(iter(schemas.values()), ()):
        file_by_type, conflict = examples.get(key := field.name.casefold(), {}), mixed_units.get(key)
        types[field.name] = _convert_type(field.type)
        if len(file_by_type) > 1 or (file_by_type and pa.types.is_null(field.type)):
            try:
                candidates = [pa.schema({key: dtype}) for dtype in file_by_type]
                types[field.name] = pa.unify_schemas(candidates, promote_options="permissive")[0].type
            except (pa.ArrowInvalid, pa.ArrowTypeError):
                conflict = conflict or " and ".join(f"{t} in {format_path(file)}" for t, file in file_by_type.items())
        if conflict:
            errors[field.name] = footers.describe_mixed_types(field.name, conflict)
    return types, errors


def _read_columnar(file_set: LocalFileSet, hints: ReadHints, source: str) -> FileTable:
    footer_by_file = {file: _read_footer(file_set, file, source) for file in file_set.files}
    file_set.reserve_bytes(sum(footer.nbytes for footer in footer_by_file.values()))
    schemas = {file: footer.schema for file, footer in footer_by_file.items() if footer.schema}
    types, errors = _unify_types(schemas)
    files = [file for file in file_set.files if footer_by_file[file].row_count]

    def read_file(file: str, names: Sequence[str]) -> pa.Table:
        """Matches the columns in any letter case, as Spark does."""
        file_names = {key(name): name for key in (str.casefold, str) for name in schemas[file].names}
        matches = {name: match for name in names if (match := file_names.get(name) or file_names.get(name.casefold()))}
        with _open_file(file_set, file, source) as reader:
            rows = reader.read(list(dict.fromkeys(matches.values())))
        nulls = pa.nulls(footer_by_file[file].row_count)
        columns = (rows[matches[name]] if name in matches else nulls for name in names)
        return pa.table(
            [cells.cast(types[name], safe=False) for name, cells in zip(names, columns, strict=True)], names
        )

    def load_columns(names: list[str]) -> dict[str, pa.ChunkedArray]:
        if conflicts := [errors[name] for name in names if name in errors]:
            raise InputError(conflicts[0])
        with ThreadPoolExecutor(file_set.threads or count_cores()) as pool:  # the caller may be in the shared pool
            tables = list(pool.map(partial(read_file, names=names), files))
        return {
            name: pa.chunked_array([c for rows in tables for c in rows[name].chunks], types[name]) for name in names
        }

    return FileTable(
        rows=pa.table({}),
        source_type=source,
        file_offsets=compute_offsets(np.array([footer_by_file[file].row_count for file in file_set.files])),
        lazy_types=types,
        load_columns=load_columns,
        missing_columns=footers.find_missing_columns(schemas),
    )


read_parquet = partial(_read_columnar, source="parquet")
read_orc = partial(_read_columnar, source="orc")
