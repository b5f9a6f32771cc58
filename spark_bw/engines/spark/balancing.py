"""Distributes blocks evenly over partitions, where the faster passes outweigh the cost of a shuffle."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_bw.data.block import Block, Group
from spark_bw.data.hashing import Checksum
from spark_bw.data.statistics import DataStatistics
from spark_bw.data.summaries import SymbolSummary
from spark_bw.engines.spark import tasks
from spark_bw.engines.spark.settings import is_elastic, parse_version
from spark_bw.io.table import Batches
from spark_bw.options import TrainOptions
from spark_bw.training.corpus import merge_statistics
from spark_bw.training.threads import estimate_block_cost

BLOCK_BYTES, MAX_MERGED_BYTES = 2 << 20, 16 << 20
PARTITION_BYTES = 512 << 20
ELASTIC_SPLIT_BYTES = 32 << 20  # about a second of parsing
LARGE_STEP_COUNT = 16_000_000  # above it, the search on subsamples leaves few passes over all the data
SECONDS_PER_TASK, SHUFFLE_SECONDS_PER_BYTE = 0.03, 2e-8  # of one core
COUNT_SECONDS_PER_BYTE = 1e-8  # to send a task's counts and add them to the others
LARGE_COUNT_BYTES = 4 << 20  # of one task's counts, above which sending them costs more than starting the task
MIN_SPLIT_SECONDS = 0.5  # of a sequence's E-step, for its pieces to save more than the job that connects them costs


@dataclass
class PackingSummary:
    """Additive totals over the blocks of one or more partitions."""

    group_statistics: dict[Group, DataStatistics] = field(default_factory=dict)
    partition_steps: dict[int, int] = field(default_factory=dict)  # stored steps, by partition id
    nbytes: int = 0
    pass_seconds: float = 0.0  # estimated, on one core
    checksum: Checksum = field(default_factory=Checksum)
    max_length: int = 0  # of a sequence

    @property
    def step_count(self) -> int:
        return sum(self.partition_steps.values())

    def add_block(self, block: Block, partition_id: int, state_count: int) -> None:
        """Adds a stored block to every total except `group_statistics`, which describe the input as read."""
        self.partition_steps[partition_id] = self.partition_steps.get(partition_id, 0) + block.steps
        self.checksum += block.checksum
        self.nbytes += block.nbytes
        self.pass_seconds += block.steps * estimate_block_cost(block, state_count) / 1e9
        self.max_length = max(self.max_length, int(block.lengths.max()))

    def estimate_count_bytes(self, state_count: int) -> int:
        """Returns the size of the symbol counts of the group that has the most symbols."""
        symbol_counts = (
            sum(len(channel.counts) for channel in statistics.channels if isinstance(channel, SymbolSummary))
            for statistics in self.group_statistics.values()
        )
        return 8 * state_count * max(symbol_counts, default=0)

    def __add__(self, other: "PackingSummary") -> "PackingSummary":
        merge_statistics(group_statistics := dict(self.group_statistics), other.group_statistics)
        return PackingSummary(
            group_statistics,
            self.partition_steps | other.partition_steps,
            self.nbytes + other.nbytes,
            self.pass_seconds + other.pass_seconds,
            self.checksum + other.checksum,
            max(self.max_length, other.max_length),
        )


def choose_split_bytes(spark: SparkSession) -> int:
    """Returns the maximum size of a file split. An elastic cluster requests executors only for tasks that queue."""
    return ELASTIC_SPLIT_BYTES if is_elastic(spark) else PARTITION_BYTES


def _estimate_makespan(fractions: Sequence[float], pass_seconds: float, task_seconds: float, core_count: int) -> float:
    """Returns a pass's elapsed seconds if tasks with these `fractions` of the work each take the next idle core."""
    loads = [0.0] * core_count
    for fraction in fractions:
        heapq.heapreplace(loads, loads[0] + fraction * pass_seconds + task_seconds)
    return max(loads)


def count_target_partitions(summary: PackingSummary, core_count: int, options: TrainOptions, count_bytes: int) -> int:
    """Returns the number of equal partitions for the blocks. A task's counts take up to `count_bytes`.

    A task that computes for less time than it takes to send its counts only adds to the reduction, on any cluster. Such
    tasks are combined, by a rule that ignores the cluster's size, so that `options.partitions` still fixes the sums.
    """
    count = options.partitions or core_count * -(-summary.nbytes // (core_count * PARTITION_BYTES))
    if count_bytes < LARGE_COUNT_BYTES:
        return count
    useful_count = int(summary.pass_seconds / (count_bytes * COUNT_SECONDS_PER_BYTE))
    return min(count, max(useful_count, -(-summary.nbytes // PARTITION_BYTES), 2))


def choose_partition_count(
    summary: PackingSummary, core_count: int, options: TrainOptions, count_bytes: int = 0
) -> int | None:
    """Returns the number of equal partitions to shuffle the blocks into, or None to keep the current ones."""
    step_count, count = summary.step_count, count_target_partitions(summary, core_count, options, count_bytes)
    if options.partitions and count != len(summary.partition_steps):
        return count
    fractions = [steps / step_count for steps in summary.partition_steps.values()]
    task_seconds = SECONDS_PER_TASK + count_bytes * COUNT_SECONDS_PER_BYTE
    current_seconds = _estimate_makespan(fractions, summary.pass_seconds, task_seconds, core_count)
    balanced_fractions = [max(1 / count, summary.max_length / step_count), *[1 / count] * (count - 1)]
    balanced_seconds = _estimate_makespan(balanced_fractions, summary.pass_seconds, task_seconds, core_count)
    pass_count = min(options.max_iter + 2, 50 if options.plain or step_count <= LARGE_STEP_COUNT else 10)
    shuffle_seconds = 0.5 + SHUFFLE_SECONDS_PER_BYTE * summary.nbytes / core_count
    return count if (current_seconds - balanced_seconds) * pass_count > shuffle_seconds else None


def needs_pieces(summary: PackingSummary, partition_count: int) -> bool:
    """Returns whether the longest sequence is so much longer than a partition's share that it should be split."""
    fraction = summary.max_length / summary.step_count
    return fraction * partition_count > 1.25 and fraction * summary.pass_seconds >= MIN_SPLIT_SECONDS


def list_boundaries(step_count: int, partition_count: int) -> list[int]:
    """Returns the first step of each of the equal partitions, except for that of the first partition."""
    return [-(-k * step_count // partition_count) for k in range(1, partition_count)]


def merge_small_blocks(batches: Batches, count_bytes: int) -> Batches:
    """Joins adjacent blocks of one group, because each block's E-step makes several copies of its `count_bytes`."""
    parts: list[Block] = []
    first_key = nbytes = 0
    for key, data in tasks.read_payloads(batches):
        block = Block.from_bytes(data)
        if parts and (block.group != parts[0].group or nbytes >= min(count_bytes, MAX_MERGED_BYTES)):
            yield tasks.build_payload(first_key, Block.from_parts(parts).to_bytes())
            parts = []
        first_key, nbytes = (first_key, nbytes + block.nbytes) if parts else (key, block.nbytes)
        parts.append(block)
    if parts:
        yield tasks.build_payload(first_key, Block.from_parts(parts).to_bytes())


def split_at_boundaries(batches: Batches, partition_offsets: Mapping[int, int], boundaries: Sequence[int]) -> Batches:
    """Splits blocks at the first sequence after each of the `boundaries`, and keys them by their first step.

    Keys, `boundaries` and `partition_offsets` are step indices in the entire corpus.
    """
    for key, data in tasks.read_payloads(batches):
        block = Block.from_bytes(data)
        first_step = partition_offsets.get(tasks.get_partition_id(), 0) + key  # a replanned input can have new ids
        split_indices = np.searchsorted(block.offsets, np.array(boundaries) - first_step).clip(0, len(block))
        for start, end in pairwise(np.unique([0, *split_indices, len(block)])):
            yield tasks.build_payload(int(first_step + block.offsets[start]), block.slice_range(start, end).to_bytes())


def distribute_payloads(payloads: DataFrame, step_count: int, partition_count: int) -> DataFrame:
    """Sends to partition k, sorted by key, the payloads whose keys are in the k-th equal range of `step_count`.

    `repartitionByRange` does not serve: it samples its boundaries, so they vary, and it balances rows instead of steps.
    """
    spark = payloads.sparkSession
    partition_id = F.floor(F.col("key").cast("decimal(24,0)") * partition_count / step_count).cast("int")
    # On Spark Connect, the client and the server have versions of their own.
    if hasattr(type(payloads), "repartitionById") and parse_version(spark.version) >= (4, 1):
        return payloads.repartitionById(partition_count, partition_id).sortWithinPartitions("key")
    # Earlier versions partition only by hash, so each partition id is replaced with an integer that hashes to it.
    candidates = spark.range(0, 40 * partition_count + 100, 1, 1).groupBy(F.pmod(F.hash("id"), F.lit(partition_count)))
    preimages: dict[int, int] = dict(candidates.agg(F.min("id")).collect())
    lookup = F.split(F.lit(",".join(str(preimages.get(k, k)) for k in range(partition_count))), ",").cast("array<long>")
    return payloads.repartition(partition_count, F.element_at(lookup, partition_id + 1)).sortWithinPartitions("key")
