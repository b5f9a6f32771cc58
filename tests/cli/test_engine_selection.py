"""The choice between the local engine and Spark."""

import csv
import io
import os
import subprocess
import sys

import pytest

import spark_bw as bw
from spark_bw.cli import job
from tests.corpora import ROOT
from tests.engines.reading.inputs import EVENT_FLAGS, EVENTS_CSV, ONE_STATE_FLAGS, write_file
from tests.reference import build_small_model

NO_JAVA_PROGRAM = """
import sys
from spark_bw.cli.main import main

def run_command(command):
    sys.argv[1:] = command.split()
    main()

for command in (
    "train a.txt --states 1 --output m.json",
    "retrain a.txt --states 1 --store store --run-id 1",
    "score m.json a.csv --id case --order time --value event --output scores.parquet",
    "decode m.json a.txt --probabilities smoothed",
    "evaluate m.json a.txt --train a.txt",
    "sample m.json --count 2 --length 3 --output samples.txt",
):
    run_command(command)
assert "pyspark" not in sys.modules
assert "pandas" not in sys.modules or sys.version_info < (3, 15)  # earlier versions have no lazy imports
run_command("score m.json a.txt --where true")
"""


def test_local_work_needs_no_java_and_other_work_names_its_reason(tmp_path):
    write_file(tmp_path / "a.txt", "0 2\n1\n")
    write_file(tmp_path / "a.csv", EVENTS_CSV)
    environment = {name: value for name, value in os.environ.items() if "SPARK" not in name}
    environment |= {"JAVA_HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", NO_JAVA_PROGRAM]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 2, result.stderr
    assert (message := result.stderr.splitlines()[-1]).startswith("Error: Spark needs Java")
    assert message.endswith("This command uses Spark because of --where.")


@pytest.mark.parametrize(
    ("name", "flags", "uses_spark"),
    [("a.txt", (), True), ("a.txt.gz", (), True), ("a.txt", ("--engine", "driver"), False), ("small.txt", (), False)],
)
def test_input_beyond_the_memory_limit_is_read_by_spark(cli, classic, tmp_path, monkeypatch, name, flags, uses_spark):
    monkeypatch.setattr(job, "get_memory_bytes", lambda: 1000 * job.MEMORY_PER_INPUT_BYTE)
    line_count = 10 if name == "small.txt" else 1000
    path, output = write_file(tmp_path / name, "0 2\n" * line_count), tmp_path / "m.json"
    result = cli("train", path, *ONE_STATE_FLAGS, *flags, "--output", output, selects_engine=True)
    assert ("may not fit in memory" in result.err) == uses_spark
    assert bw.load(output).training.sequences == line_count


@pytest.mark.parametrize(
    ("setting", "expected"), [("spark.driver.memory 4g", False), ("spark.hadoop.fs.defaultFS hdfs://lake", True)]
)
def test_only_some_spark_defaults_can_make_a_path_remote(tmp_path, monkeypatch, setting, expected):
    write_file(tmp_path / "spark-defaults.conf", f"# spark.hadoop.fs.defaultFS hdfs://old\n{setting}\n")
    monkeypatch.setattr(os, "environ", {"SPARK_CONF_DIR": str(tmp_path)})
    monkeypatch.setattr(job.storage, "get_active_session", lambda: None)
    assert job._has_cluster_settings() == expected


@pytest.mark.parametrize(
    "command",
    [
        ("score", "--worst", 1),
        ("decode", "--segments"),
        ("decode", "--probabilities", "smoothed"),
        ("forecast", "--steps", 2),
        ("classify",),
    ],
    ids=lambda command: " ".join(map(str, command)),
)
def test_both_engines_print_the_same_result(cli, spark, tmp_path, command):
    model = build_small_model()
    (bw.HMMSet({"x": model, "y": model}) if command == ("classify",) else model).save(tmp_path / "m.json")
    arguments = (
        command[0],
        tmp_path / "m.json",
        write_file(tmp_path / "a.csv", EVENTS_CSV),
        *EVENT_FLAGS,
        *command[1:],
    )
    local, on_spark = (cli(*arguments, "--engine", name, selects_engine=True).out for name in ("driver", "spark"))
    assert local == on_spark and len(list(csv.DictReader(io.StringIO(local)))) > 0


def test_bad_row_prints_no_partial_result(cli, tmp_path):
    build_small_model().save(tmp_path / "m.json")
    path = write_file(tmp_path / "a.jsonl", '{"s": [0, 1, 2]}\n' * 50_000 + "{\n")
    result = cli("score", tmp_path / "m.json", path, "--threads", 1, code=2)
    assert "line 50001" in result.err and not result.out


def test_result_beyond_the_memory_limit_is_computed_by_spark(cli, classic, tmp_path, monkeypatch):
    build_small_model().save(tmp_path / "m.json")
    path = write_file(tmp_path / "a.csv", "v\n" + "0\n" * 100)
    monkeypatch.setattr(job, "get_memory_bytes", lambda: 15_000)
    for flags, uses_spark in (((), False), (("--probabilities", "smoothed"), True)):
        result = cli("decode", tmp_path / "m.json", path, "--value", "v", *flags, selects_engine=True)
        assert ("a result that may not fit" in result.err, result.out.count("\n")) == (uses_spark, 101)
