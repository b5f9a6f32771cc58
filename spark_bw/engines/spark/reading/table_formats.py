"""Reads catalog tables and other Spark sources, and the directory of a Delta Lake, Hudi or Iceberg table."""

import re
from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import unquote

from pyspark.sql import SparkSession

from spark_bw.engines.spark.reading import snapshots
from spark_bw.engines.spark.reading.listing import FileListing
from spark_bw.engines.spark.reading.table import SparkTable
from spark_bw.errors import InputError
from spark_bw.io.files.table_formats import TableFormat
from spark_bw.io.sniffing import format_path
from spark_bw.options import SourceOptions

PACKAGES = {
    "delta": "io.delta:delta-spark",
    "hudi": "org.apache.hudi:hudi-spark-bundle",
    "iceberg": "org.apache.iceberg:iceberg-spark-runtime",
}


def read_spark_source(spark: SparkSession, paths: Sequence[str], options: SourceOptions) -> SparkTable:
    """Reads `options.table`, or `paths` with the source `options.format`."""
    source = str(options.format).lower()
    if options.table:
        frame, snapshot = snapshots.load_by_name(spark, options.table)
    elif source in snapshots.FORMATS and len(paths) == 1:
        frame, snapshot = snapshots.load_by_path(spark, source, paths[0])
    else:
        frame, snapshot = spark.read.format(str(options.format)).load(list(paths) or None), None
    table = SparkTable.from_frame(frame.where(options.where) if options.where else frame, source_type="table")
    return replace(table, snapshot=snapshot)


def read_table_format(listing: FileListing, table: TableFormat) -> SparkTable:
    """Reads a table's directory through its own source, because its data files include deleted rows."""
    prefix = f"{format_path(table.root)} is a {table.name.title()} table"
    is_inside_root = all(unquote(file).startswith(f"{table.root}/") for file in listing.files)
    is_root = listing.paths[0].rstrip("/").rpartition("/")[2] in (table.root.rpartition("/")[2], ".")
    if len(listing.paths) > 1 or not (is_inside_root and is_root):
        raise InputError(
            f"{prefix}, whose files include deleted rows. Give its directory alone, and filter with --where."
        )
    options = listing.options.model_copy(update={"format": table.name})
    try:
        result = read_spark_source(listing.spark, [table.root], options)
        _ = result.frame.schema  # Spark Connect resolves the source lazily
    except Exception as error:
        if table.name == "iceberg" and re.search("TABLE_OR_VIEW_NOT_FOUND|NoSuchTableException", str(error)):
            raise InputError(f"{prefix} whose current snapshot only its catalog knows. Give --table NAME.") from None
        if not re.search("DATA_SOURCE_NOT_FOUND|Failed to find (the )?data source", str(error)):
            raise
        raise InputError(
            f"{prefix}, and Spark lacks the package that reads it. Run the job with spark-submit --packages and "
            f"the {PACKAGES[table.name]} that matches your Spark version."
        ) from None
    return result
