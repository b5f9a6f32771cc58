"""Estimates the cores that a job can use and the size of its input, from which partition counts follow."""

import math
import re
from itertools import pairwise

from pyspark.sql import DataFrame, SparkSession

from spark_bw.engines.spark.jobs import explain_plan
from spark_bw.engines.spark.settings import get_parallelism, get_setting, is_elastic

MAX_PARTITIONS = 8192  # bounds a count that follows from an estimate
ELASTIC_TASK_SECONDS = 1.0  # the work that justifies requesting one more core
SHUFFLE_PARTITION_BYTES = 64 << 20  # of input, which is usually compressed
READ_SECONDS_PER_BYTE = 3e-8  # to parse, sort and encode input, on one core
_SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")  # Spark prints an unknown size as 8.0 EiB


def count_usable_cores(spark: SparkSession, work_seconds: float) -> int:
    """Returns the cores to divide `work_seconds` of one core among. An elastic cluster grows with its pending tasks."""
    core_count = get_parallelism(spark)
    if not is_elastic(spark):
        return core_count
    max_executors = int(get_setting(spark, "spark.dynamicAllocation.maxExecutors") or MAX_PARTITIONS)
    max_cores = min(max_executors * int(get_setting(spark, "spark.executor.cores") or 1), MAX_PARTITIONS)
    return max(core_count, min(math.ceil(work_seconds / ELASTIC_TASK_SECONDS), max_cores))


def estimate_input_bytes(frame: DataFrame) -> int | None:
    """Returns the total size of the relations that `frame` reads, or None if Spark does not know one of them.

    Only the plan's leaves count, because Spark estimates a join as the product of its sides.
    """
    pattern = r"^([ :+-]*)\w.*Statistics\(sizeInBytes=([\d.E+]+) (\w+)"
    nodes = re.findall(pattern, explain_plan(frame, "cost").partition("== Physical Plan ==")[0], re.MULTILINE)
    leaves = [node for node, following in pairwise([*nodes, ("", "", "")]) if len(following[0]) <= len(node[0])]
    if not leaves or any(unit not in _SIZE_UNITS for _, _, unit in leaves):
        return None
    return round(sum(float(size) * 1024 ** _SIZE_UNITS.index(unit) for _, size, unit in leaves))


def choose_shuffle_partition_count(rows: DataFrame) -> int:
    """Returns the number of partitions for the shuffle that brings each sequence's events together."""
    spark = rows.sparkSession
    setting = get_setting(spark, "spark.sql.shuffle.partitions") or ""
    configured_count = int(setting) if setting.isdigit() else 200
    nbytes = estimate_input_bytes(rows)
    core_count = count_usable_cores(spark, (nbytes or 0) * READ_SECONDS_PER_BYTE)
    if nbytes is None and is_elastic(spark):
        return max(core_count, configured_count)
    count_by_size = min(-(-(nbytes or 0) // SHUFFLE_PARTITION_BYTES), MAX_PARTITIONS)
    # Several partitions for each core even out keys of different sizes.
    return max(core_count, min(configured_count, 4 * get_parallelism(spark)), count_by_size)
