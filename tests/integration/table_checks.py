"""The tests that `test_tables.py` runs for one table format, in a session that has its package."""

import os
import uuid
from typing import NamedTuple

import pytest

import spark_bw as bw
from spark_bw.cli.job import Job
from tests.conftest import spark  # noqa: F401 (replaces this directory's fixture, which starts the servers)
from tests.engines.reading.inputs import EVENT_FLAGS, assert_reference_result
from tests.reference import build_small_model

FORMAT = os.environ["SPARK_BW_TABLE_FORMAT"]
CATALOG = "lake.db" if FORMAT == "iceberg" else "default"
needs_iceberg = pytest.mark.skipif(FORMAT != "iceberg", reason="tests a feature of Iceberg")


class Table(NamedTuple):
    name: str
    path: str
    version: int


@pytest.fixture
def session(request):
    return request.getfixturevalue("spark")


@pytest.fixture
def table(session):
    """Holds the reference events, and a deleted row that is still in a data file."""
    name = f"{CATALOG}.events_{uuid.uuid4().hex[:8]}"
    rows = "('b', 5, 1), ('a', 10, 2), ('a', 9, 0), ('deleted', 1, 1) AS events(`case`, time, event)"
    session.sql(f"CREATE TABLE {name} USING {FORMAT} AS SELECT * FROM VALUES {rows}")
    session.sql(f"DELETE FROM {name} WHERE `case` = 'deleted'")
    path = session.sql(f"DESCRIBE TABLE EXTENDED {name}").where("col_name = 'Location'").first()[1]
    if FORMAT == "delta":
        return Table(name, path, 1)
    return Table(name, path, session.table(f"{name}.snapshots").where("parent_id IS NOT NULL").first().snapshot_id)


@pytest.fixture
def train(cli, tmp_path):
    build_small_model().save(initial := tmp_path / "initial.json")

    def run_training(*arguments, code=0):
        flags = ("--init", initial, "--plain", "--max-iter", 0, "--output", tmp_path / "model.json", "--overwrite")
        result = cli("train", *EVENT_FLAGS, *flags, *arguments, code=code)
        return result.err if code else bw.load(tmp_path / "model.json").training

    return run_training


@pytest.mark.parametrize("addressing", ["name", "path"])
def test_commit_between_jobs_is_not_read(session, table, train, monkeypatch, addressing):
    read_table = Job.read_table

    def read_and_commit(*arguments):
        result = read_table(*arguments)
        session.sql(f"INSERT INTO {table.name} VALUES ('c', 1, 1)")
        return result

    monkeypatch.setattr(Job, "read_table", read_and_commit)
    training = train(*(["--table", table.name] if addressing == "name" else [table.path]))
    assert_reference_result(training)
    assert (training.snapshot.format, training.snapshot.version) == (FORMAT, table.version)
    assert session.table(table.name).count() == 4


def test_retraining_records_the_snapshot_and_data_files_are_refused(table, train, cli, tmp_path):
    cli("retrain", "--table", table.name, *EVENT_FLAGS, "--states", 1, "--store", tmp_path / "store", "--run-id", 1)
    expected = {"format": FORMAT, "table": table.name, "version": table.version}
    assert bw.load(tmp_path / "store").to_dict()["training"]["snapshot"] == expected
    data_files = f"{table.path}/{'data/' * (FORMAT == 'iceberg')}*.parquet"
    assert "Give its directory alone" in train(data_files, code=2)


def test_output_table_is_replaced_by_its_catalog(session, cli, tmp_path):
    build_small_model().save(model := tmp_path / "model.json")
    session.sql(f"CREATE TABLE {(name := f'{CATALOG}.scores')} USING {FORMAT} AS SELECT 'old' AS other")
    for content, exit_code in ((b"0 2\n1\n", 0), (b"0\n" * 70_000 + b"\xff\n", 2)):
        (tmp_path / "in.txt").write_bytes(content)
        cli("score", model, tmp_path / "in.txt", "--output-table", name, "--overwrite", code=exit_code)
        assert sorted(row.length for row in session.table(name).collect()) == [1, 2]
    history = session.sql(f"DESCRIBE HISTORY {name}") if FORMAT == "delta" else session.table(f"{name}.snapshots")
    assert history.count() == 2


@needs_iceberg
def test_column_renamed_after_the_last_snapshot(session, table, train):
    session.sql(f"ALTER TABLE {table.name} RENAME COLUMN time TO moment")
    for source in (["--table", table.name], [table.path]):
        assert_reference_result(train(*source, "--order", "moment"))


@needs_iceberg
def test_name_can_select_a_snapshot(session, table, train):
    session.sql(f"INSERT INTO {table.name} VALUES ('c', 1, 1)")
    assert_reference_result(train("--table", f"{table.name}.snapshot_id_{table.version}"))


@needs_iceberg
def test_directory_without_a_version_file_needs_its_catalog(table, train):
    for name in os.listdir(metadata := f"{table.path.removeprefix('file:')}/metadata"):
        if name.startswith("v"):  # other catalogs name these files 00001-<uuid>.metadata.json
            os.rename(f"{metadata}/{name}", f"{metadata}/0000{name[1:]}")
    assert "--table NAME" in train(table.path, code=2)
