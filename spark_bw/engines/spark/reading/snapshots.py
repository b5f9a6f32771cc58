"""Loads a Delta Lake or Iceberg table at its current version, so that a commit between two jobs changes neither."""

import logging
import re

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from spark_bw.io.sniffing import format_path
from spark_bw.model.file import Snapshot

log = logging.getLogger("spark_bw")
FORMATS = ("delta", "iceberg")
VersionedFrame = tuple[DataFrame, Snapshot | None]


def _record_snapshot(frame: DataFrame, format_name: str, table: str, version: int | None) -> VersionedFrame:
    """An Iceberg table has no `version` before its first commit, and then stays empty."""
    if version is None:
        return frame.limit(0), None
    log.info("Reading the %s table %s at version %d.", format_name.title(), table, version)
    return frame, Snapshot(format=format_name, table=table, version=version)


def _find_delta_version(spark: SparkSession, identifier: str) -> int:
    return int(spark.sql(f"DESCRIBE HISTORY {identifier} LIMIT 1").collect()[0].version)


def load_by_path(spark: SparkSession, format_name: str, path: str) -> VersionedFrame:
    reader = spark.read.format(format_name)
    _ = reader.load(path).schema  # raises the clearest error for a missing package or table
    if format_name == "iceberg":  # a metadata file fixes the snapshot and the current schema, which can be newer
        entry = reader.load(f"{path}#metadata_log_entries").collect()[-1]
        return _record_snapshot(reader.load(entry.file), format_name, format_path(path), entry.latest_snapshot_id)
    if re.search(r"@(v\d+|\d{17})$", path):  # Delta Lake's syntax for a version or a timestamp
        return reader.load(path), None
    version = _find_delta_version(spark, "delta.`" + path.replace("`", "``") + "`")
    return _record_snapshot(reader.load(path, versionAsOf=version), format_name, format_path(path), version)


def _load_iceberg_by_name(spark: SparkSession, name: str, current: DataFrame) -> VersionedFrame:
    """`name` can end in a selector, such as `.branch_audit`."""
    table, reference = name, spark.conf.get("spark.wap.branch", None)
    if match := re.fullmatch(r"(.+\..+)\.`?(?:branch|tag)_(.+?)`?", name):
        table, reference = match.groups()
    try:
        versions = {row.name: row.snapshot_id for row in spark.table(f"{table}.refs").collect()}
    except AnalysisException:  # a metadata table, or a name that selects a snapshot itself
        return current, None
    if (version := versions.get(reference, versions.get("main"))) is None:
        return _record_snapshot(current, "iceberg", name, None)
    frame = spark.read.option("versionAsOf", version).table(table)
    if frame.schema != current.schema:  # the columns changed after the snapshot; this option keeps the current ones
        frame = spark.read.option("snapshot-id", version).table(table)
    return _record_snapshot(frame, "iceberg", name, version)


def load_by_name(spark: SparkSession, name: str) -> VersionedFrame:
    """Loads a catalog table or a view. Only a Delta Lake or Iceberg table has a snapshot."""
    current = spark.table(name)
    _ = current.schema  # Spark Connect resolves the name lazily, and the SQL below must get a valid one
    details = {row[0]: row[1] for row in spark.sql(f"DESCRIBE TABLE EXTENDED {name}").collect()}
    provider = (details.get("Provider") or "").lower()
    if provider == "iceberg":
        return _load_iceberg_by_name(spark, name, current)
    if provider != "delta":
        return current, None
    version = _find_delta_version(spark, name)
    return _record_snapshot(spark.read.option("versionAsOf", version).table(name), provider, name, version)
