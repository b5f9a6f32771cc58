"""Reads Parquet and ORC files. Spark takes their schema from one file, so the footers of the others are checked."""

from collections.abc import Mapping
from functools import partial
from urllib.parse import unquote

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_bw.engines.spark.reading.listing import FileListing
from spark_bw.engines.spark.reading.table import LINE, SparkTable, name_nanosecond_column, quote_column
from spark_bw.io.file_system import escape_glob
from spark_bw.io.files import footers
from spark_bw.io.files.file_set import ReadHints, map_concurrently

_OPERAND = "_bw_operand"  # replaces a user's column in SQL, where Spark would expand a ${...} in its name


def _infer_schema(listing: FileListing, source: str, file: str) -> pa.Schema:
    """Has Spark read a footer. Spark raises the error that names a damaged file."""
    try:
        frame = listing.spark.read.format(source).load(escape_glob(unquote(file)))
        return pa.schema(SparkTable(frame=frame, source_type=source).types)
    except AnalysisException as error:
        if "UNABLE_TO_INFER_SCHEMA" not in str(error):  # a file with no rows, or one that ignoreCorruptFiles skips
            raise
        return pa.schema([])


def _read_schemas(listing: FileListing, source: str) -> dict[str, pa.Schema]:
    """Returns the schema of every file that has one."""
    access = listing.access
    parsed = access.map_files(partial(footers.read_footer, source=source), listing.files, on_server=lambda _: None)
    inferred = map_concurrently(partial(_infer_schema, listing, source), [f for f in parsed if parsed[f] is None])
    if source == "parquet" and (files := [file for file in inferred if pa.int64() in inferred[file].types]):
        # To Spark, a nanosecond timestamp is an integer. One real footer tells which columns those are.
        smallest_file = min(files, key=lambda file: access.large_sizes.get(file, 0))
        footer = footers.parse_footer(
            access.fetch_range(smallest_file, -footers.TAIL_SIZES[-1], footers.TAIL_SIZES[-1]), source
        )
        nanosecond_fields = {field.name: field for field in footer or () if footers.get_time_unit(field.type) == "ns"}
        for file in files:
            fields = (nanosecond_fields.get(f.name, f) if f.type == pa.int64() else f for f in inferred[file])
            inferred[file] = pa.schema(fields)
    return {file: schema for file, schema in (parsed | inferred).items() if schema}


def _reject_mixed_time_units(frame: DataFrame, schemas: Mapping[str, pa.Schema]) -> DataFrame:
    """Makes a column fail, if it is used, where Spark would silently read its integers in another file's unit."""
    mixed_types = footers.find_mixed_time_units(schemas)
    for name, dtype in frame.dtypes:
        if types := mixed_types.get(name.casefold()):
            message = f"[spark_bw] {footers.describe_mixed_types(name, types)}"
            frame = frame.withColumn(name, F.raise_error(message).cast(dtype))
    return frame


def _convert_nanosecond_columns(frame: DataFrame, schema: pa.Schema) -> DataFrame:
    """Converts nanosecond timestamps, which Spark reads as integers. The integers are kept too, to sort events by."""
    long_columns = {name for name, dtype in frame.dtypes if dtype == "bigint"}
    microseconds = f"({_OPERAND} - pmod({_OPERAND}, 1000)) div 1000"
    local_timestamp = f"TIMESTAMP_NTZ'1970-01-01' + {microseconds} div 86400000000 * INTERVAL 1 DAY"
    local_timestamp += f" + {microseconds} % 86400000000 * INTERVAL '0.000001' SECOND"
    for field in schema:
        if field.name in long_columns and pa.types.is_timestamp(field.type):
            timestamp = F.expr(f"timestamp_micros({microseconds})" if field.type.tz else local_timestamp)
            copies = dict.fromkeys((_OPERAND, name_nanosecond_column(field.name)), quote_column(field.name))
            frame = frame.withColumns(copies).withColumn(field.name, timestamp).drop(_OPERAND)
    return frame


def _filter_and_number_rows(
    listing: FileListing, frame: DataFrame, source_type: str, missing: dict[str, str]
) -> SparkTable:
    """Applies --where before the rows are numbered, so that Spark can push it down."""
    where = listing.options.where
    frame = listing.number_rows(frame.where(where) if where else frame)
    return SparkTable(frame=frame, source_type=source_type, missing_columns=missing, is_prefiltered=bool(where))


def read_parquet(listing: FileListing, hints: ReadHints) -> SparkTable:
    frame = listing.load_files(listing.create_reader("parquet")).withColumn(LINE, F.col("_metadata.row_index") + 1)
    schemas = _read_schemas(listing, "parquet")
    frame = _convert_nanosecond_columns(
        _reject_mixed_time_units(frame, schemas), next(iter(schemas.values()), pa.schema([]))
    )
    return _filter_and_number_rows(listing, frame, "parquet", footers.find_missing_columns(schemas))


def read_orc(listing: FileListing, hints: ReadHints) -> SparkTable:
    """Reads ORC files. They have no row index, so where results need one, the rows are numbered before --where."""
    frame = listing.load_files(listing.create_reader("orc"))
    missing = footers.find_missing_columns(_read_schemas(listing, "orc"))
    if (where := listing.options.where) and hints.needs_row_numbers and "id" not in map(str.casefold, frame.columns):
        unfiltered = listing.number_rows(frame)
        return SparkTable(
            frame=unfiltered.where(where), source_type="orc", unfiltered=unfiltered, missing_columns=missing
        )
    return _filter_and_number_rows(listing, frame, "orc", missing)
