"""Rows keep their identity, and sequences count once, when the partitioning changes between jobs."""

import csv
import io
import itertools

import pytest
from pyspark.sql import functions as F

import spark_bw as bw
from spark_bw.training.callbacks import Callback
from tests.conftest import CONNECT
from tests.reference import assert_close, build_small_model, build_sticky_model, flatten_parameters


@pytest.mark.parametrize(
    ("setting", "values"),
    [("spark.sql.leafNodeDefaultParallelism", (2, 4, 3)), ("spark.sql.files.maxPartitionBytes", (9000, 20_000, 5000))],
)
@pytest.mark.parametrize("suffix", ["txt", "csv"])
def test_no_row_is_lost_when_the_splits_change_between_jobs(cli, spark, tmp_path, monkeypatch, setting, values, suffix):
    if CONNECT and "maxPartitionBytes" in setting:
        pytest.skip("a command shares a Connect session with no other code")
    build_small_model().save(tmp_path / "model.json")
    lengths = [1 + k % 7 for k in range(5000)]
    header = "sequence,n\n" * (suffix == "csv")
    (tmp_path / f"in.{suffix}").write_text(header + "".join("0 " * n + ",1" * bool(header) + "\n" for n in lengths))
    frame_type, setting_values = type(spark.range(1)), itertools.cycle(values)
    collect = frame_type.collect

    def collect_and_change_setting(frame):
        rows = collect(frame)
        spark.conf.set(setting, next(setting_values))
        return rows

    spark.conf.set("spark.sql.files.openCostInBytes", 1)
    spark.conf.set(setting, next(setting_values))
    monkeypatch.setattr(frame_type, "collect", collect_and_change_setting)
    try:
        output = cli("score", tmp_path / "model.json", tmp_path / f"in.{suffix}").out
    finally:
        spark.conf.unset(setting)
        spark.conf.unset("spark.sql.files.openCostInBytes")
    actual = [(row["id"], int(row["length"])) for row in csv.DictReader(io.StringIO(output))]
    assert actual == [(str(k), n) for k, n in enumerate(lengths, 1 + bool(header))]


class PartitionLoss(Callback):
    """Evicts the first cached partition after the first pass, and creates `marker`."""

    def __init__(self, spark, marker):
        self.context, self.marker = spark.sparkContext, marker

    def on_iteration(self, stage, em_states):
        if not self.marker.exists():
            self.marker.touch()
            jvm, environment = self.context._jvm, self.context._jsc.sc().env()
            # Py4J cannot list SparkEnv's methods: one of them names a protobuf class that is not on the class path.
            load_class, invoke = jvm.java.lang.Class.forName, jvm.java.lang.invoke
            getter = invoke.MethodHandles.publicLookup().findVirtual(
                load_class("org.apache.spark.SparkEnv"),
                "blockManager",
                invoke.MethodType.methodType(load_class("org.apache.spark.storage.BlockManager")),
            )
            master = getter.invokeWithArguments([environment]).master()
            for rdd_id in self.context._jsc.getPersistentRDDs():
                master.removeBlock(jvm.org.apache.spark.storage.RDDBlockId(rdd_id, 0))


def build_unstable_frame(spark, marker, shift, is_cyclic):
    """Once `marker` exists, each partition computes other rows, as after a repeated shuffle."""

    def compute_sequence(index):
        index += shift * marker.exists()
        index = index % 40 if is_cyclic else index
        return [index % 6, index // 6 % 6, index // 36]

    return spark.range(0, 40, 1, 2).select(F.udf(compute_sequence, "array<int>", useArrow=False)("id").alias("steps"))


OPTIONS = {"init": build_sticky_model(), "plain": True, "max_iter": 3, "tol": 0, "engine": "spark", "partitions": 2}


def test_recomputed_partition_with_different_rows_is_rebuilt(classic, tmp_path, caplog):
    frame = build_unstable_frame(classic, marker := tmp_path / "lost", 5, is_cyclic=True)
    expected = bw.fit([row.steps for row in frame.collect()], **OPTIONS | {"engine": "driver"})
    assert_close(
        flatten_parameters(bw.fit(frame, callback=PartitionLoss(classic, marker), **OPTIONS)),
        flatten_parameters(expected),
    )
    assert "Packing the input again" in caplog.text


def test_input_that_changes_during_training_fails(classic, tmp_path):
    frame = build_unstable_frame(classic, marker := tmp_path / "lost", 5, is_cyclic=False)
    with pytest.raises(RuntimeError, match="other sequences than before"):
        bw.fit(frame, callback=PartitionLoss(classic, marker), **OPTIONS)


def test_events_of_a_dataframe_need_an_unambiguous_order(spark):
    frame = spark.createDataFrame(
        [("a", 1, k, page) for k, page in enumerate([0, 2])], "user string, t int, n int, x int"
    )
    with pytest.raises(bw.InputError, match="--order"):
        build_small_model().score(frame, id="user", value="x")
    with pytest.raises(Exception, match="order='t,COLUMN'"):
        build_small_model().score(frame.repartition(3), id="user", order="t", value="x").collect()
    for data, order in ((frame, "t"), (frame.repartition(3).orderBy("n"), "t"), (frame.repartition(3), "t,n")):
        assert build_small_model().score(
            data, id="user", order=order, value="x"
        ).first().log_likelihood == pytest.approx(-2.233992)


def test_stream_needs_an_id_column(spark, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.txt").write_text("0 2\n1\n")
    stream = spark.readStream.text(str(tmp_path / "in"))
    with pytest.raises(bw.InputError, match="id column"):
        build_small_model().score(stream)
    writer = build_small_model().score(stream.withColumn("id", F.expr("uuid()"))).writeStream.trigger(availableNow=True)
    writer.option("checkpointLocation", str(tmp_path / "progress")).start(str(tmp_path / "out")).awaitTermination()
    assert spark.read.parquet(str(tmp_path / "out")).select("id").distinct().count() == 2
