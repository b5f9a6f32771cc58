"""Paths, directories and partitions."""

import csv
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spark_bw.io.local_file_system import LocalFileSystem
from tests.engines.reading.inputs import EVENT_FLAGS, EXPECTED_LOG_LIKELIHOOD, write_file
from tests.reference import build_small_model


def test_missing_path_is_reported(engine, read_error, tmp_path):
    assert "no such path" in read_error(tmp_path / "absent")


def test_predicate_filters_partitioned_directories_and_catalog_tables(score, spark, tmp_path):
    rows = spark.createDataFrame(
        [("b", 5, 1, 1), ("a", 10, 2, 2), ("a", 9, 0, 1), ("a", 0, 1, 3)], "case string, time int, event int, day int"
    )
    for extension in ("parquet", "csv"):
        rows.write.partitionBy("day").option("header", True).format(extension).save(str(tmp_path / extension))
    rows.createOrReplaceTempView("events")
    for source in ([tmp_path / "parquet"], [tmp_path / "csv"], ["--table", "events"]):
        assert score(*source, *EVENT_FLAGS, "--where", "day < 3").log_likelihood == pytest.approx(
            EXPECTED_LOG_LIKELIHOOD, abs=1e-5
        )


def test_without_an_id_each_file_is_a_sequence_except_spark_part_files(engine, score, tmp_path):
    for names, sequence_count in ((("a", "b"), 2), (("part-0", "part-1"), 1)):
        for name, time in zip(names, (2, 1), strict=True):
            write_file(tmp_path / names[0] / f"{name}.csv", f"time,event\n{time},0\n")
        assert score(tmp_path / names[0], *EVENT_FLAGS[2:]).sequences == sequence_count


@pytest.mark.parametrize(("extension", "header"), [("txt", ""), ("csv", "sequence,n\n")])
def test_many_small_files_keep_their_names_and_line_numbers(engine, cli, tmp_path, extension, header):
    build_small_model().save(model := tmp_path / "model.json")
    expected = set()
    for k in range(70):
        lines = "".join("0 " * length + ",1" * bool(header) + "\n" for length in (1, k + 2))
        path = write_file(tmp_path / "in" / f"é {k}%20+.{extension}", header + lines)
        expected |= {(str(path), 1 + bool(header), 1), (str(path), 2 + bool(header), k + 2)}
    rows = csv.DictReader(io.StringIO(cli("score", model, tmp_path / "in").out))
    assert sorted((row["file"], int(row["id"]), int(row["length"])) for row in rows) == sorted(expected)


def test_outage_while_detecting_a_table_format_is_a_failure(engine, train, tmp_path, monkeypatch):
    def fail_to_connect(self, path):
        if path.endswith("_delta_log"):
            raise OSError("Connection refused")
        return has_path(self, path)

    has_path = LocalFileSystem.has_path
    monkeypatch.setattr(LocalFileSystem, "has_path", fail_to_connect)
    pq.write_table(pa.table({"s": [[0, 1]]}), path := tmp_path / "a.parquet")
    assert "Connection refused" in train(path, "--states", 1, code=1)
