"""Reads the schemas in the footers of Parquet and ORC files, and compares those of an input's files."""

import io
from collections.abc import Mapping
from contextlib import suppress
from typing import BinaryIO

import pyarrow as pa
from pyarrow import orc, parquet

from spark_bw.io.sniffing import format_path

TAIL_SIZES = (1 << 16, 1 << 20, 1 << 24)  # the bytes that are read from the end of a file, until they hold its footer


def parse_footer(tail: bytes, source: str) -> pa.Schema | None:
    """Returns None if `tail` does not hold a footer that PyArrow understands."""
    with suppress(OSError, pa.ArrowException):  # the bytes are in memory, so this is no outage
        if source == "orc":
            return orc.ORCFile(pa.BufferReader(tail)).schema
        return parquet.ParquetFile(pa.BufferReader(tail), coerce_int96_timestamp_unit="us").schema_arrow
    return None


def read_footer(stream: BinaryIO, file: str, source: str) -> pa.Schema | None:
    if not (size := stream.seek(0, io.SEEK_END)):
        return pa.schema([])
    for nbytes in TAIL_SIZES:
        stream.seek(max(size - nbytes, 0))
        if (schema := parse_footer(stream.read(), source)) is not None:
            return schema.remove_metadata()
    return None


def get_time_unit(dtype: pa.DataType) -> str | None:
    """Returns "ns" for the timestamps that Spark reads as integers, and "us" for those that it converts."""
    return ("ns" if dtype.unit == "ns" else "us") if pa.types.is_timestamp(dtype) else None


def find_missing_columns(schemas: Mapping[str, pa.Schema]) -> dict[str, str]:
    """Maps each column that not every file has to the first file without it."""
    file_by_names: dict[tuple[str, ...], str] = {}
    for file, schema in schemas.items():
        file_by_names.setdefault(tuple(schema.names), file)
    all_names = {name for names in file_by_names for name in names}
    missing_columns: dict[str, str] = {}
    for names, file in file_by_names.items():
        present = set(map(str.casefold, names))
        missing_columns = {
            name: format_path(file) for name in all_names if name.casefold() not in present
        } | missing_columns
    return missing_columns


def find_mixed_time_units(schemas: Mapping[str, pa.Schema]) -> dict[str, str]:
    """Maps each casefolded column whose integers have different units in different files to a list of its types."""
    examples: dict[str, dict[str | None, str]] = {}
    for schema, file in {schema: file for file, schema in schemas.items()}.items():
        for field in schema:
            if (unit := get_time_unit(field.type)) or field.type == pa.int64():
                examples.setdefault(field.name.casefold(), {})[unit] = f"{field.type} in {format_path(file)}"
    return {name: " and ".join(types.values()) for name, types in examples.items() if len(types) > 1}


def describe_mixed_types(name: str, types: str) -> str:
    return f"Column {name!r} is {types}. Write the files with one type."
