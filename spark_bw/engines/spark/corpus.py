"""The distributed corpus: cached binary blocks, over which each pass runs tasks and sums their results."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from spark_bw.data.block import Block, Group
from spark_bw.data.statistics import DataStatistics
from spark_bw.engines.spark.block_cache import BlockCache, Totals
from spark_bw.training.corpus import Corpus, Task, add_optional

Transform = Callable[[Block], Block]


def apply_transforms(block: Block, transforms: Sequence[Transform]) -> Block:
    for transform in transforms:
        block = transform(block)
    return block


def _run_tasks(blocks: Iterable[Block], block_tasks: Sequence[Task[Any]], transforms: Sequence[Transform]) -> Totals:
    indices_by_group: dict[Group, list[int]] = {}
    for index, task in enumerate(block_tasks):
        indices_by_group.setdefault(task.group, []).append(index)
    totals: Totals = {}
    for block in blocks:
        if block.group in indices_by_group and len(block := apply_transforms(block, transforms)):
            for index in indices_by_group[block.group]:
                totals[index] = add_optional(totals.get(index), block_tasks[index].run(block))
    return totals


def sum_over_cache(
    cache: BlockCache, block_tasks: Sequence[Task[Any]], transforms: Sequence[Transform] = ()
) -> list[Any]:
    """Runs one pass, and returns each task's sum, which is None if its group has no blocks."""
    totals = cache.run_pass(partial(_run_tasks, block_tasks=block_tasks, transforms=transforms))
    return list(map(totals.get, range(len(block_tasks))))


@dataclass
class SparkCorpus(Corpus):
    engine = "spark"

    cache: BlockCache
    group_statistics: dict[Group, DataStatistics]
    steps: int
    states: int
    threads: int | None
    transforms: tuple[Transform, ...] = ()

    def sum_over_blocks(self, block_tasks: Sequence[Task[Any]]) -> list[Any]:
        return sum_over_cache(self.cache, block_tasks, self.transforms)

    def map_blocks(self, transform: Transform) -> "SparkCorpus":
        return replace(self, transforms=(*self.transforms, transform))
