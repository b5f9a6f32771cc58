"""Training on Spark DataFrames."""

from pathlib import Path

import numpy as np
import pytest
from pyspark.sql import functions as F

import spark_bw as bw
from spark_bw.engines.dataset import open_dataset
from spark_bw.engines.spark import balancing, tasks
from spark_bw.io.request import Request
from spark_bw.training.callbacks import Callback
from spark_bw.training.corpus import Task
from tests.reference import (
    CHAIN,
    assert_close,
    build_categorical_dict,
    build_model,
    build_sticky_model,
    flatten_parameters,
    sample_ragged_sequences,
)

pytestmark = pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")
SEQUENCES = [sequence.tolist() for sequence in sample_ragged_sequences(build_sticky_model(), 300, 40)]
PLAIN_OPTIONS = {"init": build_sticky_model(seed=1), "plain": True, "max_iter": 2, "tol": 0}


def build_frame(spark, data=SEQUENCES):
    return spark.createDataFrame(list(enumerate(data)), "id long, steps array<int>")


@pytest.mark.parametrize("options", [{"engine": "driver"}, {"engine": "spark"}, {"engine": "spark", "partitions": 7}])
def test_dataframe_training_matches_in_memory_training(spark, options):
    hmm = bw.fit(build_frame(spark), **PLAIN_OPTIONS, **options)
    assert_close(flatten_parameters(hmm), flatten_parameters(bw.fit(SEQUENCES, **PLAIN_OPTIONS)))
    assert (hmm.training.sequences, hmm.training.observations) == (300, sum(map(len, SEQUENCES)))
    assert hmm.training.engine == options["engine"]


def test_training_is_bitwise_reproducible(spark):
    first, second = (
        bw.fit(build_frame(spark), states=3, engine="spark", partitions=3, restarts=2, max_iter=3) for _ in range(2)
    )
    assert np.array_equal(flatten_parameters(first), flatten_parameters(second))


def test_many_partitions_are_reduced_by_a_tree(spark, monkeypatch):
    monkeypatch.setattr(tasks, "MAX_FAN_IN", 2)

    def yield_partition_id(batches):
        yield tasks.build_payload(tasks.get_partition_id(), tasks.serialize_value(str(tasks.get_partition_id())))

    payloads = tasks.map_partitions(spark.range(0, 5, 1, 5), yield_partition_id)
    assert tasks.reduce_payloads(payloads, 5, 1, "({}+{})".format) == "(((0+1)+(2+3))+4)"


def test_combined_partitions_with_large_counts_match_in_memory_training(spark, monkeypatch):
    monkeypatch.setattr(balancing, "LARGE_COUNT_BYTES", 1)
    monkeypatch.setattr(balancing.PackingSummary, "estimate_count_bytes", lambda summary, state_count: 10**6)
    request = Request.from_training_keywords({"engine": "spark", "partitions": 200}, table=True)
    with open_dataset(build_frame(spark).repartition(3), request).open_corpus(3) as corpus:
        assert corpus.sum_over_blocks([Task(None, lambda block: [tasks.get_partition_id()])]) == [[0, 1]]
        (counts,) = corpus.compute_counts([(None, build_sticky_model().parameters)])
    assert_close(counts.log_likelihood, build_sticky_model().score(SEQUENCES).sum())


def test_partitions_are_balanced_by_observations(spark):
    rng = np.random.default_rng(0)
    data = [rng.integers(6, size=length).tolist() for length in sorted(rng.zipf(1.5, 400).clip(1, 200) + 9)]

    def count_steps(block):
        return [(tasks.get_partition_id(), block.steps)]

    request = Request.from_training_keywords({"engine": "spark", "partitions": 4}, table=True)
    with open_dataset(build_frame(spark, data), request).open_corpus(2) as corpus:
        partition_ids, steps = np.array(corpus.sum_over_blocks([Task(None, count_steps)])[0]).T
    assert_close(np.bincount(partition_ids, steps), sum(map(len, data)) / 4, atol=210)


@pytest.mark.parametrize("use_hash_fallback", [False, True])
def test_payloads_are_partitioned_by_key_range_and_sorted(spark, monkeypatch, use_hash_fallback):
    if use_hash_fallback:
        monkeypatch.setattr(balancing, "parse_version", lambda version: (3, 5))
    payloads = balancing.distribute_payloads(spark.range(69, -1, -1, 3).toDF("key"), step_count=70, partition_count=7)
    assert payloads.select("key", F.spark_partition_id()).collect() == [(key, key // 10) for key in range(70)]


class FailingCallback(Callback):
    def on_iteration(self, stage, em_states):
        raise ZeroDivisionError


def test_training_restores_the_session_and_releases_its_resources(classic):
    large_model = build_model(*CHAIN, build_categorical_dict(np.full((2, 40_000), 1 / 40_000)))  # it is broadcast
    frame, settings_before = build_frame(classic), classic.sql("SET").collect()
    bw.fit(frame, init=large_model, plain=True, max_iter=0, engine="spark", partitions=3)
    with pytest.raises(ZeroDivisionError):
        bw.fit(frame, **PLAIN_OPTIONS, engine="spark", callback=FailingCallback())
    assert classic.sql("SET").collect() == settings_before
    assert not classic.sparkContext._jsc.getPersistentRDDs()
    assert not list(Path(classic.sparkContext._temp_dir).iterdir())  # a broadcast keeps a file there


def test_zero_probability_sequence_is_named_by_its_id(spark):
    initial_model = build_model(*CHAIN, build_categorical_dict([[0.6, 0.4, 0], [0.3, 0.7, 0]]))
    with pytest.raises(bw.InputError, match=r"row 2 \(id '1'\): the model gives it probability zero"):
        bw.fit(build_frame(spark, [[0, 1, 1, 0], [0, 2]]), init=initial_model, engine="spark")


def test_executor_version_mismatch_is_reported(spark, monkeypatch):
    monkeypatch.setattr(tasks, "__version__", "0.0.0")
    with pytest.raises(bw.InputError, match=f"driver has spark_bw 0.0.0, but on an executor it is {bw.__version__}"):
        bw.fit(build_frame(spark), states=2)


def test_columns_supply_weights_labels_and_groups_and_state_count_is_selected(spark):
    rows = [
        (steps, 1 + k % 3, ["x"] * len(steps) if k == 0 else None, "ab"[k % 2]) for k, steps in enumerate(SEQUENCES)
    ]
    frame, (_, weights, labels, groups) = (
        spark.createDataFrame(rows, "s array<int>, w int, l array<string>, g string"),
        zip(*rows, strict=True),
    )
    options = {"states": 3, "plain": True, "max_iter": 1}
    on_spark, in_memory = (
        bw.fit(frame, weight="W", labels="l", by="g", engine="spark", **options),
        bw.fit(SEQUENCES, weight=weights, labels=labels, by=groups, **options),
    )
    assert_close(flatten_parameters(on_spark["a"]), flatten_parameters(in_memory["a"]))
    assert [row.best for row in on_spark.classify(frame).collect()] == in_memory.classify(SEQUENCES).best
    assert len(bw.fit(frame.select("s"), states="1,3", engine="spark", restarts=2, tol=1e-2).states) == 3


def test_real_values_are_read_from_nested_arrays_and_structs(spark):
    data = np.random.default_rng(0).normal(size=(20, 10, 2)).astype(np.float32)
    frame, options = (
        spark.createDataFrame([(sequence,) for sequence in data.tolist()], "x array<array<float>>"),
        {"states": 2, "plain": True, "max_iter": 1},
    )
    hmm = bw.fit(frame, engine="spark", **options)
    assert_close(flatten_parameters(hmm), flatten_parameters(bw.fit(data, **options)))
    records = frame.select(
        F.transform("x", lambda step: F.struct(step[0].alias("a"), (step[1] > 0).alias("b"))).alias("r")
    )
    mixed = bw.fit(records, **options)
    assert [(emission.family, emission.columns) for emission in mixed.emissions] == [
        ("gaussian", ("a",)),
        ("categorical", ("b",)),
    ]
    assert mixed.score(records).agg(F.sum("log_likelihood")).first()[0] == pytest.approx(mixed.training.log_likelihood)


def test_events_with_incomplete_sequences_weights_and_labels_match_in_memory_training(spark):
    rng = np.random.default_rng(0)
    data = SEQUENCES[:40]
    weights, is_complete = rng.uniform(0, 3, 40).tolist(), (rng.random(40) < 0.5).tolist()
    labels = [[int(x) % 3 if rng.random() < 0.2 else None for x in sequence] for sequence in data]
    rows = [
        (k, t, x, weights[k], is_complete[k], labels[k][t])
        for k, sequence in enumerate(data)
        for t, x in enumerate(sequence)
    ]
    frame = spark.createDataFrame(rows[::-1], "id int, t int, x int, w double, done boolean, label int")
    events = {"id": "id", "order": "t", "value": "x", "engine": "spark", "end": True, **PLAIN_OPTIONS}
    actual = bw.fit(frame, **events, weight="w", complete="done", labels="label")
    assert_close(
        flatten_parameters(actual),
        flatten_parameters(
            bw.fit(data, end=True, weight=weights, complete=is_complete, labels=labels, **PLAIN_OPTIONS)
        ),
    )
    finished = [
        len(sequence) < max(map(len, data)) - 10 for sequence in data
    ]  # the others end within the gap of the last event
    actual = bw.fit(frame, **events, gap=10)
    assert_close(
        flatten_parameters(actual), flatten_parameters(bw.fit(data, end=True, complete=finished, **PLAIN_OPTIONS))
    )
