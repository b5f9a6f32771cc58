"""Partition counts follow the data's size, and on an elastic cluster its work."""

from types import SimpleNamespace

import pytest

from spark_bw.engines.spark import balancing, capacity
from spark_bw.engines.spark import settings as spark_settings
from spark_bw.options import TrainOptions


def build_configured_session(master="yarn", **settings):
    """Returns a stand-in that has settings and no executors, so that reading the cores present raises."""
    return SimpleNamespace(
        conf={f"spark.{k.replace('_', '.')}": str(v) for k, v in (settings | {"master": master}).items()}
    )


@pytest.mark.parametrize(
    ("settings", "work_seconds", "expected"),
    [
        ({"executor_instances": 8, "executor_cores": 4}, 1e4, 32),
        ({"executor_instances": 8, "default_parallelism": 5}, 1e4, 5),
        ({"dynamicAllocation_enabled": True}, 0.1, 2),
        ({"dynamicAllocation_enabled": True}, 99.5, 100),
        ({"dynamicAllocation_enabled": True}, 1e9, capacity.MAX_PARTITIONS),
        ({"dynamicAllocation_enabled": True, "dynamicAllocation_minExecutors": 3, "executor_cores": 4}, 1, 12),
        ({"dynamicAllocation_enabled": True, "dynamicAllocation_maxExecutors": 5, "executor_cores": 4}, 100, 20),
    ],
)
def test_core_count_follows_the_settings_and_the_work(settings, work_seconds, expected):
    assert capacity.count_usable_cores(build_configured_session(**settings), work_seconds) == expected


def test_long_pass_is_spread_over_more_partitions_only_on_an_elastic_cluster():
    summary = balancing.PackingSummary(partition_steps={0: 10**8, 1: 10**8}, nbytes=2 * 10**8, pass_seconds=60)
    elastic, fixed = (
        build_configured_session(dynamicAllocation_enabled=True),
        build_configured_session(executor_instances=2),
    )
    for spark, expected in ((elastic, 60), (fixed, None)):
        core_count = capacity.count_usable_cores(spark, summary.pass_seconds)
        assert balancing.choose_partition_count(summary, core_count, TrainOptions()) == expected


@pytest.mark.parametrize("core_count", [2, 500])
@pytest.mark.parametrize(
    ("count_bytes", "pass_seconds", "expected"), [(10**6, 4, 200), (10**8, 4, 4), (10**8, 900, 200)]
)
def test_partitions_are_combined_if_their_counts_cost_more_than_their_work(
    core_count, count_bytes, pass_seconds, expected
):
    summary = balancing.PackingSummary(partition_steps={0: 10**7}, nbytes=4 * 10**7, pass_seconds=pass_seconds)
    options = TrainOptions.from_mapping({"partitions": 200})
    assert balancing.choose_partition_count(summary, core_count, options, count_bytes) == expected


def test_event_shuffle_follows_the_size_of_the_files(spark, tmp_path, monkeypatch):
    (tmp_path / "events.txt").write_text("123456789\n" * 100)
    frame = spark.read.text(str(tmp_path / "events.txt"))
    assert capacity.estimate_input_bytes(frame) == 1000
    assert capacity.estimate_input_bytes(frame.crossJoin(frame.toDF("other")).where("value < other")) == 2000
    assert capacity.choose_shuffle_partition_count(frame) == 3  # spark.sql.shuffle.partitions
    monkeypatch.setattr(capacity, "SHUFFLE_PARTITION_BYTES", 10)
    assert capacity.choose_shuffle_partition_count(frame) == 100 > 4 * spark_settings.get_parallelism(spark)


def test_rdd_has_no_size_estimate(classic):
    assert capacity.estimate_input_bytes(classic.sparkContext.parallelize([(1,)]).toDF("x int")) is None
