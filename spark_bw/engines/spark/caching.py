"""Caches DataFrames of payloads: the packed input with its summary, and shuffled copies of it."""

import pickle
import uuid
from contextlib import ExitStack
from functools import partial, reduce
from operator import add
from typing import Any

from pyspark import StorageLevel
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_bw.engines.spark import balancing, tasks
from spark_bw.engines.spark.failures import unwrap_executor_errors
from spark_bw.engines.spark.jobs import describe_jobs
from spark_bw.engines.spark.reading.source import Source
from spark_bw.engines.spark.settings import (
    ARROW_BATCH_BYTES,
    ARROW_BATCH_ROWS,
    PASS_BATCH_BYTES,
    Settings,
    bind_settings,
    parse_version,
    suppress_refusal,
)

_CACHE_SETTINGS: Settings = {
    "spark.sql.inMemoryColumnarStorage.batchSize": 1,
    "spark.sql.inMemoryColumnarStorage.compressed": False,
    "spark.sql.optimizer.canChangeCachedPlanOutputPartitioning": False,
}


def build_input_rows(source: Source) -> DataFrame:
    """Returns the rows of `source`, in a session that has the settings for packing them and caching the payloads."""
    settings = _CACHE_SETTINGS | {ARROW_BATCH_ROWS: source.batch_rows}
    if source.is_events:  # with a byte limit, Spark 4 measures the batch after each row, which costs more than the row
        settings[ARROW_BATCH_BYTES] = 2**31 - 1
    return bind_settings(source.build_rows(), settings)


def limit_batches_to_blocks(payloads: DataFrame) -> DataFrame:
    """Returns `payloads` in a session that sends about one block in each Arrow batch.

    Spark 4 rebuilds a lost partition with the limits of the job that finds it missing, so a limit of one row would
    apply to the input's rows too. Spark 3.5 has no limit on bytes, but keeps the limit that a cached plan began with.
    """
    has_byte_limit = parse_version(payloads.sparkSession.version) >= (4, 0)
    return bind_settings(payloads, {ARROW_BATCH_BYTES: PASS_BATCH_BYTES} if has_byte_limit else {ARROW_BATCH_ROWS: 1})


def upload_payloads(spark: SparkSession, rows: list[tuple[int, bytes]]) -> DataFrame:
    """Returns a DataFrame of the driver's (key, data) `rows`."""
    payloads = spark.createDataFrame([(key, bytearray(data)) for key, data in rows], tasks.PAYLOAD_SCHEMA)
    return limit_batches_to_blocks(bind_settings(payloads, _CACHE_SETTINGS))


def persist_frame(frame: DataFrame, cleanup: ExitStack) -> DataFrame | None:
    """Returns a cached copy of `frame`, or None if the service forbids caching."""
    # Equal plans share a cache entry. Without a unique literal, a fit would release a concurrent fit's blocks.
    frame = frame.where(F.lit(uuid.uuid4().hex).isNotNull())
    with suppress_refusal("cache a DataFrame"):
        frame.persist(StorageLevel.MEMORY_AND_DISK_DESER)
        cleanup.callback(frame.unpersist, blocking=True)
        return frame
    return None


def sum_summaries(packed: DataFrame) -> Any:
    """Returns the sum of the values keyed by -1 - partition id, or None if there are none. This fills the cache."""
    summaries = packed.where(F.col("key") < 0).select((-1 - F.col("key")).alias("key"), "data")
    # If the summaries are few and small, the job that measures them also collects them.
    small_data = F.when((F.col("key") < tasks.MAX_FAN_IN) & (F.length("data") < 1 << 20), F.col("data"))
    rows = sorted(summaries.select("key", F.length("data"), small_data).collect())
    if all(data is not None for _, _, data in rows):
        return reduce(add, (pickle.loads(data) for _, _, data in rows)) if rows else None
    return tasks.reduce_payloads(summaries, len(rows), max(nbytes for _, nbytes, _ in rows), add)


def distribute_blocks(
    payloads: DataFrame, step_count: int, partition_count: int, cleanup: ExitStack, count_bytes: int = 0
) -> DataFrame:
    """Shuffles `payloads` into `partition_count` partitions, and caches them. A model's counts take `count_bytes`."""
    description = f"Distributing the blocks over {partition_count} partitions"
    with describe_jobs(payloads.sparkSession, description), unwrap_executor_errors():
        payloads = balancing.distribute_payloads(payloads, step_count, partition_count)
        if count_bytes >= balancing.LARGE_COUNT_BYTES:
            payloads = tasks.map_partitions(payloads, partial(balancing.merge_small_blocks, count_bytes=count_bytes))
        if cached := persist_frame(payloads, cleanup):
            cached.count()
    return cached or payloads
