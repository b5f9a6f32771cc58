"""Column types and row locations of a `SparkTable`."""

import pytest
from pyspark.ml.linalg import Vectors

import spark_bw as bw
from spark_bw.engines.spark import balancing
from tests.engines.reading.inputs import ONE_STATE_FLAGS, write_file
from tests.reference import assert_close

pytestmark = pytest.mark.usefixtures("spark")


def test_vector_columns_are_steps_of_a_wide_table(spark):
    rows = [(Vectors.dense(1.5, 2), Vectors.dense(2.5, 4)), (Vectors.dense(0.5, 1), Vectors.dense(3.5, 3))]
    hmm = bw.fit(spark.createDataFrame(rows, ["a", "b"]), wide="a..b", states=1, plain=True)
    assert_close(hmm.emissions[0].means, [[2, 2.5]])


def test_error_names_its_line_in_a_file_with_several_splits(train, tmp_path, monkeypatch):
    monkeypatch.setattr(balancing, "PARTITION_BYTES", 1 << 17)  # the file then has two splits
    path = write_file(tmp_path / "a.txt", b"a b\n" * 50_000 + b"caf\xe9\n")
    assert "line 50001" in train(path, *ONE_STATE_FLAGS, "--engine", "spark", code=2)
