"""Reads the input once into cached blocks, and selects the engine that trains on them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_bw.data.block import Block, Group
from spark_bw.data.hashing import Checksum
from spark_bw.data.statistics import compute_statistics
from spark_bw.engines.spark import balancing, caching, tasks
from spark_bw.engines.spark.balancing import BLOCK_BYTES, PackingSummary
from spark_bw.engines.spark.block_cache import BlockCache, CachedBlocks
from spark_bw.engines.spark.capacity import count_usable_cores
from spark_bw.engines.spark.corpus import SparkCorpus
from spark_bw.engines.spark.failures import unwrap_executor_errors
from spark_bw.engines.spark.jobs import describe_jobs
from spark_bw.engines.spark.long_sequences import LongSequenceCorpus, PieceCaches
from spark_bw.engines.spark.reading.source import Source
from spark_bw.engines.spark.reading.table import collect_arrow
from spark_bw.engines.spark.settings import is_local
from spark_bw.errors import InputChangedError, InputError
from spark_bw.io.encoding import encode_block
from spark_bw.io.event_assembly import create_assembler
from spark_bw.io.layout import Layout
from spark_bw.io.table import Batches
from spark_bw.options import TrainOptions
from spark_bw.training.corpus import Corpus, MemoryCorpus, finalize_statistics, merge_statistics

log = logging.getLogger("spark_bw")
MAX_AUTO_DRIVER_BYTES = 128 << 20  # of packed data that engine="auto" collects
MAX_DRIVER_BYTES = 768 << 20  # of packed data that engine="driver" collects
BlockReader = Callable[[Batches], Iterator[Block]]


def _read_blocks(batches: Batches, layout: Layout) -> Iterator[Block]:
    for chunk in create_assembler(layout).read_chunks(batches):
        yield encode_block(chunk.sequences, layout.specs)


def _pack_partition(batches: Batches, read_blocks: BlockReader, state_count: int) -> Batches:
    """Yields blocks keyed by their first step in the partition, then its summary keyed by -1 - partition id."""
    partition_id = tasks.get_partition_id()
    summary = PackingSummary(partition_steps={partition_id: 0})
    for input_block in read_blocks(batches):
        merge_statistics(summary.group_statistics, {input_block.group: compute_statistics(input_block)})
        unique = input_block.merge_duplicates()
        for block in unique.split_by_steps(unique.steps * BLOCK_BYTES // unique.nbytes + 1) if len(unique) else ():
            yield tasks.build_payload(summary.step_count, block.to_bytes())
            summary.add_block(block, partition_id, state_count)
    yield tasks.build_payload(-1 - partition_id, tasks.serialize_value(summary))


def _encode_partition(batches: Batches, read_blocks: BlockReader) -> Batches:
    """Yields blocks that keep their duplicates, so that the sum of their checksums is the same in any partitioning."""
    for block in read_blocks(batches):
        yield tasks.build_payload(0, block.trim_dictionaries().to_bytes())


class PackedInput(NamedTuple):
    payloads: DataFrame  # a block's key is not negative
    summary: PackingSummary  # its checksum is that of the blocks in `payloads`
    is_cached: bool  # otherwise each job reads the input again, and the blocks are not deduplicated

    @property
    def blocks(self) -> DataFrame:
        return self.payloads.where(F.col("key") >= 0)


def pack_and_cache(rows: DataFrame, read_blocks: BlockReader, state_count: int, cleanup: ExitStack) -> PackedInput:
    """Runs `_pack_partition` on `rows`, caches its payloads if possible, and sums the summaries among them."""
    pack_partition = partial(_pack_partition, read_blocks=read_blocks, state_count=state_count)
    with describe_jobs(rows.sparkSession, "Reading and packing the input"), unwrap_executor_errors():
        cached = caching.persist_frame(packed := tasks.map_partitions(rows, pack_partition), cleanup)
        summary: PackingSummary = caching.sum_summaries(cached or packed) or PackingSummary()
    summary.group_statistics = finalize_statistics(summary.group_statistics)
    if cached:
        return PackedInput(cached, summary, is_cached=True)
    log.info("Spark refused to cache the packed input, so each pass reads the input again.")
    summary.checksum = sum(_get_group_checksums(summary).values(), Checksum())
    return PackedInput(tasks.map_partitions(rows, partial(_encode_partition, read_blocks=read_blocks)), summary, False)


def _pack_source_rows(source: Source, state_count: int, cleanup: ExitStack) -> PackedInput:
    with describe_jobs(source.table.sparkSession, "Reading and packing the input"):  # on Connect, planning runs jobs
        rows = caching.build_input_rows(source)
    return pack_and_cache(rows, partial(_read_blocks, layout=source.layout), state_count, cleanup)


def _collect_corpus(source: Source, state_count: int, thread_count: int | None) -> MemoryCorpus | None:
    """Encodes small files on the driver, in less time than Python workers take to start.

    Returns None if their rows exceed spark.driver.maxResultSize.
    """
    try:
        with describe_jobs(source.table.sparkSession, "Collecting the input"), unwrap_executor_errors():
            batches = collect_arrow(source.build_rows()).to_batches()
    except Exception as error:
        if "maxResultSize" in str(error):
            return None
        raise
    while True:
        corpus = MemoryCorpus.from_blocks(list(_read_blocks(iter(batches), source.layout)), state_count, thread_count)
        if not source.revise_channels(corpus.group_statistics):
            return corpus


def _balance_blocks(packed: PackedInput, state_count: int, options: TrainOptions, cleanup: ExitStack) -> CachedBlocks:
    """Distributes cached blocks evenly over partitions, if `choose_partition_count` calls for a shuffle."""
    spark, summary, step_count = packed.payloads.sparkSession, packed.summary, packed.summary.step_count
    if not packed.is_cached:
        return CachedBlocks(packed.blocks, len(summary.partition_steps), summary.checksum, None)
    blocks = caching.limit_batches_to_blocks(packed.blocks)
    offsets = dict(zip(summary.partition_steps, accumulate(summary.partition_steps.values(), initial=0), strict=False))
    core_count, count_bytes = count_usable_cores(spark, summary.pass_seconds), summary.estimate_count_bytes(state_count)
    if not (partition_count := balancing.choose_partition_count(summary, core_count, options, count_bytes)):
        return CachedBlocks(blocks, len(summary.partition_steps), summary.checksum, summary.nbytes, offsets)
    boundaries = balancing.list_boundaries(step_count, partition_count)
    split_blocks = partial(balancing.split_at_boundaries, partition_offsets=offsets, boundaries=boundaries)
    parts = tasks.map_partitions(blocks, split_blocks)
    blocks = caching.distribute_blocks(parts, step_count, partition_count, cleanup, count_bytes)
    packed.payloads.unpersist(blocking=True)
    return CachedBlocks(blocks, partition_count, summary.checksum, summary.nbytes)


def _get_group_checksums(summary: PackingSummary) -> dict[Group, Checksum]:
    return {group: statistics.checksum for group, statistics in summary.group_statistics.items()}


def selects_driver(spark: SparkSession, options: TrainOptions, nbytes: int, job_seconds: float) -> bool:
    """Returns whether to collect `nbytes` of packed data, on which one job would take `job_seconds` of one core."""
    if options.engine == "driver" and nbytes > MAX_DRIVER_BYTES:
        raise InputError(f"The packed data takes {nbytes >> 20:,} MB, too much to collect. Use --engine spark.")
    # A Spark job has a fixed cost, so it is faster only if the cluster's cores save more than that.
    is_small = nbytes <= MAX_AUTO_DRIVER_BYTES and (is_local(spark) or job_seconds < 0.5)
    return options.engine == "driver" or (options.engine == "auto" and is_small)


def _count_partitions(spark: SparkSession, summary: PackingSummary, state_count: int, options: TrainOptions) -> int:
    core_count, count_bytes = count_usable_cores(spark, summary.pass_seconds), summary.estimate_count_bytes(state_count)
    count = balancing.count_target_partitions(summary, core_count, options, count_bytes)
    if count < (options.partitions or 0):
        message = "A task's counts take up to %d MB, so the %d partitions are combined into %d tasks."
        log.info(message, count_bytes >> 20, options.partitions, count)
    return count


@contextmanager
def _open_cached_corpus(
    cache: BlockCache, summary: PackingSummary, partition_count: int, state_count: int, threads: int | None
) -> Iterator[Corpus]:
    """Yields the corpus over `cache`. On exit it releases the block files and the pieces, but not the cached blocks."""
    fields = cache, summary.group_statistics, summary.step_count, state_count, threads
    with ExitStack() as cleanup:
        cleanup.callback(cache.release_files)
        if cache.blocks.nbytes is None:
            yield SparkCorpus(*fields).map_blocks(Block.merge_duplicates)
        elif balancing.needs_pieces(summary, partition_count):
            piece_caches = cleanup.enter_context(closing(PieceCaches(cache, summary.step_count, partition_count)))
            yield LongSequenceCorpus(*fields, piece_caches=piece_caches)
        else:
            yield SparkCorpus(*fields)


@contextmanager
def open_packed_corpus(
    packed: PackedInput, repack: Callable[[ExitStack], PackedInput], state_count: int, options: TrainOptions,
    cleanup: ExitStack,
) -> Iterator[Corpus]:  # fmt: skip
    """Yields the corpus of `packed`, which `cleanup` releases. `repack` reads the same input again."""
    spark, summary = packed.payloads.sparkSession, packed.summary
    if selects_driver(spark, options, summary.nbytes, summary.pass_seconds):
        with describe_jobs(spark, "Collecting the packed input"):
            blocks = [Block.from_bytes(row.data) for row in packed.blocks.collect()]
        cleanup.close()
        if sum((block.checksum for block in blocks), Checksum()) != summary.checksum:
            raise InputChangedError
        corpus = MemoryCorpus.from_blocks(blocks, state_count, options.threads, summary.group_statistics)
        del blocks
        yield corpus
        return

    def rebuild_blocks() -> CachedBlocks:
        cleanup.close()
        if _get_group_checksums((repacked := repack(cleanup)).summary) != _get_group_checksums(summary):
            raise InputChangedError
        return _balance_blocks(repacked, state_count, options, cleanup)

    partition_count = _count_partitions(spark, summary, state_count, options)
    cache = BlockCache(_balance_blocks(packed, state_count, options, cleanup), rebuild_blocks)
    with _open_cached_corpus(cache, summary, partition_count, state_count, options.threads) as cached_corpus:
        yield cached_corpus


@contextmanager
def pack_source(source: Source, state_count: int, options: TrainOptions) -> Iterator[Corpus]:
    """Yields the corpus of `source`, on the driver or on executors. Its cached blocks are released on exit."""
    with source.table.translate_errors(), ExitStack() as cleanup:
        prefers_driver = options.engine == "driver" or (
            options.engine == "auto" and is_local(source.table.sparkSession)
        )
        if (
            source.table.is_small
            and prefers_driver
            and (small := _collect_corpus(source, state_count, options.threads))
        ):
            yield small
            return
        pack_rows = partial(_pack_source_rows, source, state_count)
        packed = pack_rows(cleanup)
        while source.revise_channels(packed.summary.group_statistics):
            cleanup.close()
            packed = pack_rows(cleanup)
        with open_packed_corpus(packed, pack_rows, state_count, options, cleanup) as corpus:
            yield corpus


@contextmanager
def distribute_corpus(spark: SparkSession, corpus: MemoryCorpus, options: TrainOptions) -> Iterator[Corpus]:
    """Yields a copy of an in-memory corpus that is cached on the executors until exit."""
    summary = PackingSummary(corpus.group_statistics)
    for block in corpus.blocks:
        summary.add_block(block, 0, corpus.states)
    partition_count = _count_partitions(spark, summary, corpus.states, options)
    parts = [part for block in corpus.blocks for part in block.split_by_steps(-(-corpus.steps // partition_count))]
    first_steps = accumulate((part.steps for part in parts), initial=0)
    payloads = caching.upload_payloads(spark, list(zip(first_steps, map(Block.to_bytes, parts), strict=False)))
    with ExitStack() as cleanup:
        payloads = caching.distribute_blocks(payloads, corpus.steps, partition_count, cleanup)
        blocks = CachedBlocks(payloads, partition_count, summary.checksum, summary.nbytes)
        cache = BlockCache(blocks, lambda: blocks)
        with _open_cached_corpus(cache, summary, partition_count, corpus.states, corpus.threads) as distributed:
            yield distributed
