"""The local engine writes the bytes that Spark writes."""

import datetime
import decimal
import gzip
import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_bw.engines.local import output as local_output
from spark_bw.engines.spark import output as spark_output
from spark_bw.engines.spark import settings
from spark_bw.io.files.cell_formatting import format_json, format_scalars

TIME = datetime.datetime(1969, 1, 2, 3, 4, 5, 678901)
COLUMNS = {
    "id": pa.array(range(8)),
    "=name": pa.array(["\x0b=1", "", None, "=1+1", "-5", ' a, "b"', "two\nlines\t\\", "é #"]),
    "double": pa.array([1.0, -0.0, 1e-3, 9.9e-4, -1.25e-300, 1e7, -math.inf, math.nan]),
    "float": pa.array([0.1, 1e-5, 12345678, None, 100, 3e38, 0, -2.5], pa.float32()),
    "flag": pa.array([True, False, None, True] * 2),
    "path": pa.array([[0, 1], [], None, [-1, 2], [None], [3], [4], [5]]),
    "words": pa.array([["a", "b"], ["a b"], [""], ["=x"], ["a,b"], None, [], [None, 'q"']]),
    "matrix": pa.array([[[0.5, 1]], [[], None], None, []] * 2),
    "record": pa.array([{"x": 1, "y": "a"}, {"x": None, "y": "b"}, None, {"x": None, "y": None}] * 2),
    "mapping": pa.array([[("k", 1), ("l", None)], [], None, [("m", 2)]] * 2, pa.map_(pa.string(), pa.int64())),
    "zoned": pa.array([TIME, None] * 4, pa.timestamp("us", "UTC")),
    "local": pa.array([TIME, TIME.replace(microsecond=0)] * 4, pa.timestamp("us")),
    "day": pa.array([TIME.date(), None] * 4),
    "price": pa.array([decimal.Decimal("-1.50"), None] * 4),
    "bytes": pa.array([b"\x00\xab", None] * 4),
}


@pytest.mark.parametrize("format_name", ["csv", "tsv", "json"])
def test_text_formats_equal_those_of_spark(spark, tmp_path, format_name):
    pq.write_table(table := pa.table(COLUMNS), source := tmp_path / "in.parquet")
    with settings.override_settings(spark, {"spark.sql.session.timeZone": "UTC"}):
        frame = spark.read.parquet(str(source))
        spark_output.write_files(frame, ["id"], str(tmp_path / "expected"), format_name, False, "")
    local_output.write_files(table.to_reader(3), str(tmp_path / "actual.gz"), format_name, False, "", None)
    actual = gzip.decompress((tmp_path / "actual.gz").read_bytes()).decode()
    expected = (tmp_path / "expected").read_text().replace("\\u000B", "\\u000b")  # JSON allows either case
    assert actual.split("\n") == expected.split("\n")


def test_parquet_is_a_directory_with_microsecond_timestamps(tmp_path):
    table = pa.table(COLUMNS).drop_columns(["double"]).append_column("nanos", pa.array([-1] * 8, pa.timestamp("ns")))
    local_output.write_files(table.to_reader(3), str(path := tmp_path / "a.parquet"), "parquet", True, "", None)
    assert sorted(file.name[:10] for file in path.iterdir()) == ["_SUCCESS", "part-00000"]
    written = pq.read_table(path)
    assert written["nanos"].combine_chunks() == pa.array([-1] * 8, pa.timestamp("us"))
    assert written.drop_columns(["nanos"]).to_pylist() == table.drop_columns(["nanos"]).to_pylist()


@given(st.lists(st.floats(allow_nan=False) | st.integers(-320, 308).map(lambda exponent: float(f"1e{exponent}"))))
def test_formatted_doubles_parse_to_the_same_values(values):
    texts = format_scalars(pa.array(values, pa.float64())).to_pylist()
    assert np.array_equal(list(map(float, texts)), values)


@given(st.lists(st.none() | st.lists(st.fixed_dictionaries({'a"': st.none() | st.text(), "b": st.booleans()}))))
def test_formatted_json_parses_to_the_same_values(values):
    cells = pa.array([[], *values], pa.list_(pa.struct({'a"': pa.string(), "b": pa.bool_()})))[1:]
    assert [text and json.loads(text) for text in format_json(cells).to_pylist()] == values
