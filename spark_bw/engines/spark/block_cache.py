"""Runs a pass over cached blocks: from the executors' block files where they exist, verified against a checksum."""

import logging
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import chain
from operator import add
from typing import TYPE_CHECKING, Any, NamedTuple

from pyspark.sql import Column, DataFrame, Row, SparkSession
from pyspark.sql import functions as F

from spark_bw.data.block import Block
from spark_bw.data.hashing import Checksum
from spark_bw.engines.spark import tasks
from spark_bw.engines.spark.block_files import BlockWriter, Location, open_block_file, release_block_file
from spark_bw.engines.spark.failures import unwrap_executor_errors
from spark_bw.engines.spark.jobs import describe_jobs
from spark_bw.engines.spark.settings import get_setting, suppress_refusal
from spark_bw.engines.storage import is_classic_session
from spark_bw.errors import InputChangedError
from spark_bw.io.table import Batches
from spark_bw.training.corpus import add_optional, get_pass_description

if TYPE_CHECKING:
    from pyspark import RDD

log = logging.getLogger("spark_bw")
BLOCK_FILES_SETTING = "spark.bw.blockFiles.enabled"
MIN_FILE_BYTES = 4 << 20  # of a corpus; a smaller one is transferred in less time than its files take to release
MAX_REBUILDS = 2  # in one pass
Totals = dict[int, Any]  # by task index, the sum of that task's results, whose type the task chooses
BlockFunction = Callable[[Iterable[Block]], Totals]
Locations = Mapping[int, Location | None]  # by partition id; None for a partition that has no file


class CachedBlocks(NamedTuple):
    payloads: DataFrame
    partition_count: int
    checksum: Checksum  # of the blocks as they were packed
    nbytes: int | None  # None if Spark refused to cache them
    key_offsets: Mapping[int, int] = {}  # by partition id, what to add to a block's key to get its first step's index


@dataclass(frozen=True)
class _PassResult:
    """The additive result of one or more partitions."""

    checksum: Checksum
    totals: Totals
    locations: Locations
    is_complete: bool = True  # False if a task had neither a block file nor the blocks

    def __add__(self, other: "_PassResult") -> "_PassResult":
        return _PassResult(
            self.checksum + other.checksum,
            self.totals | {index: add_optional(self.totals.get(index), total) for index, total in other.totals.items()},
            {**self.locations, **other.locations},
            self.is_complete and other.is_complete,
        )


def log_rebuild() -> None:
    log.warning("A recomputed partition holds other sequences than before. Packing the input again.")


def _build_file_key(token: bytes) -> bytes:
    return token + tasks.get_partition_id().to_bytes(4)


def _apply_function(function: BlockFunction, blocks: Iterable[Block]) -> tuple[Checksum, Totals]:
    checksums: list[Checksum] = []

    def record_checksum(block: Block) -> Block:
        checksums.append(block.checksum)
        return block

    totals = function(map(record_checksum, blocks))
    return sum(checksums, Checksum()), totals


def _run_partition(batches: Batches, function: BlockFunction, token: bytes | None, locations: Locations) -> Batches:
    """Yields a payload of `_PassResult`, unless the partition is empty. Empty payloads stand for blocks in a file."""
    partition_id, payloads = tasks.get_partition_id(), (data for _, data in tasks.read_payloads(batches))
    if (first_payload := next(payloads, None)) is None:
        return
    blocks = map(Block.from_bytes, chain([first_payload], payloads))
    if token and (file := open_block_file(_build_file_key(token), locations.get(partition_id))):
        result = _PassResult(*_apply_function(function, file), {partition_id: file.location})
    elif not len(first_payload):
        result = _PassResult(Checksum(), {}, {partition_id: None}, is_complete=False)
    elif not token or locations.get(partition_id, ()) is None:  # an earlier attempt to write the file has failed
        result = _PassResult(*_apply_function(function, blocks), {partition_id: None})
    else:
        with closing(BlockWriter(_build_file_key(token), partition_id)) as writer:
            sums = _apply_function(function, map(writer.write_block, blocks))
            result = _PassResult(*sums, {partition_id: writer.publish_file()})
    for _ in batches:  # Spark reuses a worker only if it has read all its input
        pass
    yield tasks.build_payload(partition_id, tasks.serialize_value(result))


def _release_partition(batches: Batches, token: bytes, locations: Locations) -> Batches:
    release_block_file(_build_file_key(token), locations.get(tasks.get_partition_id()))
    for batch in batches:
        yield batch[:0]


def _allows_block_files(spark: SparkSession) -> bool:
    """Returns False if the user disables block files, or if Spark encrypts local data, or hides whether it does."""
    is_disabled = (get_setting(spark, BLOCK_FILES_SETTING) or "").strip().lower() == "false"
    is_encrypted = (get_setting(spark, "spark.io.encryption.enabled") or "").strip().lower() == "true"
    return not is_disabled and not is_encrypted and get_setting(spark, "spark.master") is not None


def _is_in_partitions(partition_ids: Collection[int]) -> Column:
    return F.expr(f"spark_partition_id() IN ({', '.join(map(str, partition_ids))})")


class _PassRunner:
    """Runs the jobs of passes over one cached DataFrame, and tracks the block files of its partitions."""

    def __init__(self, blocks: CachedBlocks) -> None:
        self.blocks, self._spark = blocks, blocks.payloads.sparkSession
        self._is_small = blocks.nbytes is not None and blocks.nbytes < MIN_FILE_BYTES
        uses_files = blocks.nbytes is not None and not self._is_small and _allows_block_files(self._spark)
        self._token = uuid.uuid4().bytes if uses_files else None
        self._locations: Locations = {}
        self._is_idle = True  # False during a pass, and after one has failed
        self._miss_count = 0  # recent passes in which a task did not find its file
        self._transfer_count = 1  # the next passes that transfer all blocks

    @cached_property
    def _key_only_frame(self) -> DataFrame:
        """The payloads, without their data unless it is small. Reading it schedules a task where its blocks are."""
        return self.blocks.payloads if self._is_small else self.blocks.payloads.withColumn("data", F.lit(b""))

    @cached_property
    def _key_only_rdd(self) -> "RDD[Row] | None":
        with suppress_refusal("convert a DataFrame to an RDD"):
            return self._key_only_frame.rdd if is_classic_session(self._spark) else None
        return None

    def _run_job(self, frame: DataFrame, function: tasks.PartitionFunction) -> list[_PassResult]:
        """Returns the result of each non-empty partition, or only their sum if the executors must reduce them."""
        pickled, count = tasks.serialize_value(function), self.blocks.partition_count
        needs_tree = tasks.needs_tree_reduction(count, len(pickled))  # counts are as large as their models
        if not needs_tree and frame is self._key_only_frame and self._key_only_rdd:
            return list(tasks.collect_mapped_rdd(self._key_only_rdd, pickled))
        with tasks.map_with_broadcast(frame, pickled) as payloads:
            if needs_tree:
                return [tasks.reduce_payloads(payloads, count, len(pickled), add)]
            return list(tasks.collect_values(payloads))

    def _select_frame(self) -> DataFrame:
        """Returns the payloads for the next pass, with the data of the partitions that may have no file."""
        payloads = self.blocks.payloads
        if self._is_small:
            return self._key_only_frame
        if self._transfer_count or not any(self._locations.values()):
            self._transfer_count = max(self._transfer_count - 1, 0)
            return payloads
        if fileless_ids := [partition_id for partition_id, location in self._locations.items() if not location]:
            return payloads.withColumn("data", F.when(_is_in_partitions(fileless_ids), F.col("data")).otherwise(b""))
        return self._key_only_frame

    def run_pass(self, function: BlockFunction) -> _PassResult:
        self._is_idle, payloads = False, self.blocks.payloads
        run_partition = partial(_run_partition, function=function, token=self._token, locations=self._locations)
        results = self._run_job(frame := self._select_frame(), run_partition)
        if missed_ids := [k for result in results if not result.is_complete for k in result.locations]:
            log.debug("Transferring %d partitions again, because a task found no block file.", len(missed_ids))
            results = [result for result in results if result.is_complete]
            results += self._run_job(payloads.where(_is_in_partitions(missed_ids)), run_partition)
            # If tasks are often scheduled on other hosts, an exponential backoff bounds the cost of the second jobs.
            self._transfer_count = 2**self._miss_count - 1
            self._miss_count += 1
        elif frame is not payloads:
            self._miss_count = max(self._miss_count - 1, 0)
        results.sort(key=lambda result: min(result.locations))
        total = reduce(add, results, _PassResult(Checksum(), {}, {}))
        self._locations, self._is_idle = total.locations, True
        return total

    def release_files(self) -> None:
        """Frees the block files. After a failed pass another job could hang, so the workers' timeout frees them."""
        if self._token and self._is_idle and any(self._locations.values()):
            release = partial(_release_partition, token=self._token, locations=self._locations)
            self._locations = {}
            with suppress(Exception), describe_jobs(self._spark, "Releasing the block files"):
                if self._key_only_rdd:
                    tasks.collect_mapped_rdd(self._key_only_rdd, tasks.serialize_value(release))
                else:
                    tasks.map_partitions(self._key_only_frame, release).collect()


class BlockCache:
    """The cached blocks of a corpus, which its transformed views share.

    Spark recomputes a lost partition from its lineage. After a shuffle that can duplicate or omit sequences, so each
    pass is verified against the checksum, and `rebuild` packs the input again if they differ.
    """

    def __init__(self, blocks: CachedBlocks, rebuild: Callable[[], CachedBlocks] | None = None) -> None:
        self._runner, self.rebuild = _PassRunner(blocks), rebuild

    @property
    def blocks(self) -> CachedBlocks:
        return self._runner.blocks

    def run_pass(self, function: BlockFunction) -> Totals:
        """Returns the sum of `function` over the partitions, in their order."""
        for attempt in range(MAX_REBUILDS + 1):
            if attempt and self.rebuild:
                log_rebuild()
                self.release_files()
                self._runner = _PassRunner(self.rebuild())
            with describe_jobs(self.blocks.payloads.sparkSession, get_pass_description()), unwrap_executor_errors():
                result = self._runner.run_pass(function)
            if result.checksum == self.blocks.checksum:
                return result.totals
            if not self.rebuild:
                break
        raise InputChangedError

    def release_files(self) -> None:
        self._runner.release_files()
