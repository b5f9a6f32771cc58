"""Grouped data on Spark reaches a function whole, one batch of groups at a time."""

from contextlib import ExitStack

import numpy as np
import pytest
from pyspark.sql import functions as F

from spark_bw.engines.dataset import open_dataset
from spark_bw.engines.spark.grouped_corpus import distribute_groups, pack_groups
from spark_bw.errors import InputChangedError
from spark_bw.io.request import Request
from spark_bw.options import TrainOptions
from spark_bw.training.corpus import Task
from tests.engines.spark.test_row_identity import PartitionLoss, build_unstable_frame
from tests.engines.spark.test_training import SEQUENCES

STEPS_BY_GROUP = {group: sum(map(len, SEQUENCES[group::7])) for group in range(7)}


def open_groups(frame, engine):
    dataset = open_dataset(frame, Request.from_training_keywords({"engine": engine, "by": "g"}, table=True))
    return pack_groups(dataset.source, dataset.options)


@pytest.mark.parametrize("engine", ["spark", "driver"])
def test_each_batch_gets_all_sequences_of_its_groups(spark, engine):
    def count_steps(grouped):
        return dict(zip(grouped.keys.to_pylist(), grouped.sizes.observations.tolist(), strict=True))

    frame = spark.createDataFrame([(steps, k % 7) for k, steps in enumerate(SEQUENCES)], "steps array<int>, g int")
    with ExitStack() as cleanup:
        corpus = cleanup.enter_context(open_groups(frame, engine))
        assert corpus.engine == engine
        if engine == "driver":
            corpus = cleanup.enter_context(distribute_groups(spark, corpus, TrainOptions()))
        assert corpus.sizes.observations.tolist() == list(STEPS_BY_GROUP.values())
        batches = [np.array([0, 5]), np.array([3]), np.array([1, 2])]
        expected = [{group: STEPS_BY_GROUP[group] for group in batch} for batch in batches]
        assert list(corpus.map_batches(count_steps, batches)) == expected
        with corpus.open_corpus(np.array([4, 6]), states=2) as large_groups:
            steps = large_groups.sum_over_blocks(
                [Task(g, lambda block: block.weights @ block.lengths) for g in (4, 5, 6)]
            )
        assert steps == [STEPS_BY_GROUP[4], None, STEPS_BY_GROUP[6]]


def test_input_that_changes_between_batches_fails(classic, tmp_path):
    frame = build_unstable_frame(classic, marker := tmp_path / "lost", 5, is_cyclic=False).withColumn("g", F.lit(1))
    with open_groups(frame, "spark") as corpus:
        PartitionLoss(classic, marker).on_iteration("", [])
        with pytest.raises(InputChangedError):
            corpus.map_batches(len, [np.array([0])])
