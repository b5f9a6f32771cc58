"""Parquet and ORC files."""

import pandas as pd
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from tests.engines.reading.inputs import EVENT_FLAGS, EXPECTED_LOG_LIKELIHOOD, ONE_STATE_FLAGS, write_file

pytestmark = pytest.mark.usefixtures("engine")


def test_file_that_is_not_parquet_is_named(read_error, tmp_path):
    assert "a.parquet" in read_error(write_file(tmp_path / "a.parquet", "0 2\n" * 9))


def test_column_name_is_not_expanded_as_a_sql_variable(score, tmp_path):
    times = pd.to_datetime([5, 10, 9], unit="s").as_unit("ns")
    pd.DataFrame({"case": list("baa"), "${at}": times, "event": [1, 2, 0]}).to_parquet(path := tmp_path / "a.parquet")
    training = score(path, "--id", "case", "--order", "${at}", "--value", "event", "--gap", "1h")
    assert training.log_likelihood == pytest.approx(EXPECTED_LOG_LIKELIHOOD, abs=1e-5)


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_nanosecond_timestamps_are_sorted_filtered_and_written(engine, score, cli, tmp_path, zone):
    timestamps = [
        "1969-12-31 23:59:59.000000002",
        "1969-12-31 23:59:59.000000001",
        "2027-01-01 02:00:00.25",
        "2030-01-01",
    ]
    times = pd.to_datetime(timestamps, format="ISO8601").as_unit("ns").tz_localize(zone)
    pd.DataFrame({"case": "a", "time": times, "event": [2, 0, 1, 1]}).to_parquet(path := tmp_path / "a.parquet")
    pd.read_parquet(path)[:3].to_parquet(filtered := tmp_path / "filtered.parquet")
    source = (path, "--where", "time < '2029-01-01'") if engine == "spark" else (filtered,)
    assert score(*source, *EVENT_FLAGS, "--gap", "30m").log_likelihood == pytest.approx(
        EXPECTED_LOG_LIKELIHOOD, abs=1e-5
    )
    cli("decode", tmp_path / "model.json", path, "--gap", "off", "--output", tmp_path / "out.parquet")
    decoded = pd.read_parquet(tmp_path / "out.parquet").sort_values("step")
    expected = pd.to_datetime(times, utc=True).floor("us")
    assert pd.to_datetime(decoded["time"], utc=True).tolist() == expected.tolist() and decoded["step"].tolist() == [
        0,
        1,
        2,
        3,
    ]


@pytest.mark.parametrize(("extension", "write"), [("parquet", pq.write_table), ("orc", pa.orc.write_table)])
def test_file_with_a_missing_column_is_named(train, tmp_path, extension, write):
    for day, name in enumerate(["page", "url", "page"]):
        write(pa.table({"n": [1, 2], name: ["a", "b"]}), tmp_path / f"{day}.{extension}")
    assert f"1.{extension} has no column 'page'" in train(
        tmp_path / f"*.{extension}", "--value", "page", *ONE_STATE_FLAGS, code=2
    )


def test_schema_of_every_file_is_checked(read_error, tmp_path):
    job = "0b1f0f6e-7c1d-4a53-9d0e-3f2a5c7b9e11"
    for k in range(450):
        table = pa.table({"n": [k], "url" if k == 333 else "page": ["a"]})
        pq.write_table(table, tmp_path / f"part-{k:05}-{job}.parquet")
    assert f"part-00333-{job}.parquet has no column 'page'" in read_error(tmp_path, "--value", "page", "--order", "n")


def test_timestamp_units_must_agree_in_a_column_that_is_used(train, read_error, tmp_path):
    for unit in ("ns", "us"):
        times = pa.array([1, 2], pa.timestamp("s")).cast(pa.timestamp(unit))
        pq.write_table(pa.table({"case": ["a", "b"], "time": times, "event": [0, 1]}), tmp_path / f"{unit}.parquet")
    assert "'time' is timestamp[ns] in" in read_error(tmp_path / "*.parquet", *EVENT_FLAGS)
    flags = ("--id", "case", "--value", "event", *ONE_STATE_FLAGS)
    assert train(tmp_path / "*.parquet", *flags).training.observations == 4
