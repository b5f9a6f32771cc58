"""--where, which only Spark evaluates."""

import csv
import io

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from tests.engines.reading.inputs import EVENT_FLAGS, EVENTS_CSV, assert_reference_result, write_file
from tests.reference import build_small_model

pytestmark = pytest.mark.usefixtures("spark")


def test_csv_cells_are_compared_as_numbers(score, tmp_path):
    path = write_file(tmp_path / "a.csv", EVENTS_CSV + "a,0.5,1\nb,100,1\n")
    assert_reference_result(score(path, *EVENT_FLAGS, "--where", "time > 0.7 and time < 20"))


def test_unknown_column_is_named(read_error, tmp_path):
    assert "nope" in read_error(write_file(tmp_path / "a.csv", EVENTS_CSV), *EVENT_FLAGS, "--where", "nope = 1")


@pytest.mark.parametrize(("extension", "write"), [("parquet", pq.write_table), ("orc", pa.orc.write_table)])
def test_rows_keep_their_numbers_under_a_predicate(cli, tmp_path, extension, write):
    build_small_model().save(tmp_path / "m.json")
    write(pa.table({"s": [[0], [0, 1], [0, 1, 2]], "day": [1, 2, 3]}), path := tmp_path / f"a.{extension}")
    rows = csv.DictReader(io.StringIO(cli("score", tmp_path / "m.json", path, "--where", "day > 1").out))
    assert [(row["id"], row["length"]) for row in rows] == [("2", "2"), ("3", "3")]
