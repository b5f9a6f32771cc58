"""The `spark-bw` commands, run in this process."""

import csv
import io
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import spark_bw as bw
from spark_bw.engines import storage
from tests.corpora import ROOT
from tests.engines.reading.inputs import write_file
from tests.reference import CHAIN, EMISSIONS, build_categorical_dict, build_model, build_small_model


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


class InputPaths(NamedTuple):
    model: Path
    short_lines: Path
    equal_lines: Path


@pytest.fixture
def paths(tmp_path):
    build_small_model().save(tmp_path / "small.json")
    (tmp_path / "a.txt").write_text("0 2\n\n1\n")
    (tmp_path / "b.txt").write_text("0 2 2\n" * 3)
    return InputPaths(tmp_path / "small.json", tmp_path / "a.txt", tmp_path / "b.txt")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train a.txt --states 2", "Give --output"),
        ("train a.txt --output m.json", "--states"),
        ("train --states 2 --output m.json", "Give the input"),
        ("train a.txt --states 9999 --output m.json", "limit of 2048"),
        ("train a.txt --states 2 --output small.json", "--overwrite"),
        ("train a.txt --states 2 --output a.txt/m.json", "Cannot write"),
        ("train a.txt --states 2 --output .", "Give the name of a file"),
        ("train a.txt --init a.txt --output m.json", "not a model file"),
        ("train a.txt --init absent.json --output m.json", "No such file"),
        ("train a.txt --states 2 --output m.json --tokens letters", "--tokens cannot be"),
        ("train a.txt --states 2 --output m.json --gap 5m", "need --order"),
        ("train a.txt --config b.txt", "not valid TOML"),
        ("train a.txt --state 2", "--states"),
        ("score small.json a.txt --output out.xlsx", "must end in"),
        ("score small.json a.txt --flag-below 0.01", "as in 1%"),
        ("classify small.json a.txt", "--by"),
        ("retrain a.txt --store s --run-id a'b", "--run-id takes"),
        ("package env.tgz", "must end in .zip"),
        ("score small.json a.txt --group x", "has no groups"),
        ("versions .", "not a model store"),
        ("status .", "Give --run-id"),
    ],
)
def test_invalid_usage_exits_with_2_and_writes_nothing(cli, paths, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in cli(*arguments.split(), code=2).err
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.txt", "b.txt", "small.json"]


def test_flags_override_the_config_file(cli, paths, tmp_path):
    config = tmp_path / "job.toml"
    config.write_text(
        f'input = "{paths.short_lines}"\noutput = "{tmp_path}/m.json"\n'
        "states = 3\nend = true\nmax-iter = 1\nplain = true\n"
    )
    result = cli("train", "--config", config, "--states", 2, "--no-end")
    hmm = bw.load(tmp_path / "m.json")
    assert (len(hmm.states), hmm.end, hmm.training.updates) == (2, None, 1)
    assert result.out == repr(hmm) + "\n" == cli("show", tmp_path / "m.json").out
    assert "pass 2: log-likelihood" in result.err and "engine: driver" in result.err and "max_iter" in result.err
    config.write_text("max_itr = 1")
    assert "Did you mean 'max_iter'" in cli("train", "--config", config, code=2).err


@pytest.mark.parametrize("command", ["train", "retrain"])
def test_example_configs_train_a_model(cli, tmp_path, command):
    target = (
        ["--output", tmp_path / "m"] if command == "train" else ["--store", tmp_path / "m", "--run-id", "2027-01-02"]
    )
    cli(command, ROOT / "examples" / "synthetic_sessions.txt", "--config", ROOT / "conf" / f"{command}.toml", *target)
    assert bw.load(tmp_path / "m").end is not None


def test_results_are_in_input_order_with_line_numbers_as_ids(cli, engine, paths):
    rows = parse_csv(cli("score", paths.model, paths.equal_lines, paths.short_lines).out)
    assert [(row["file"][-5:], row["id"], row["length"]) for row in rows] == [
        ("a.txt", "1", "2"),
        ("a.txt", "2", "0"),
        ("a.txt", "3", "1"),
        ("b.txt", "1", "3"),
        ("b.txt", "2", "3"),
        ("b.txt", "3", "3"),
    ]
    assert float(rows[0]["log_likelihood"]) == pytest.approx(-2.233992, abs=1e-6)
    assert parse_csv(cli("decode", paths.model, paths.equal_lines).out)[0]["path"] == "0 1 1"
    assert parse_csv(cli("forecast", paths.model, paths.short_lines, "--top", 1).out)[0]["next_1"] == "2"
    assert [
        row["step"]
        for row in parse_csv(cli("decode", paths.model, paths.short_lines, "--probabilities", "filtered").out)
    ] == ["0", "1", "0"]


def test_line_numbers_are_continuous_across_file_splits(cli, spark, paths, tmp_path):
    (tmp_path / "long.txt").write_text("".join("0 " * (k % 7) + "\n" for k in range(1, 400)))
    spark.conf.set("spark.sql.files.maxPartitionBytes", 1000)
    try:
        rows = parse_csv(cli("score", paths.model, tmp_path / "long.txt").out)
    finally:
        spark.conf.unset("spark.sql.files.maxPartitionBytes")
    assert [(int(row["id"]), int(row["length"])) for row in rows] == [(k, k % 7) for k in range(1, 400)]


def test_score_and_evaluate_apply_the_saved_layout(cli, engine, tmp_path):
    events = [(f"u{k}", t, "abc"[t % 3]) for k in range(50) for t in range(6)]
    for name, extra_events in (("train", []), ("new", [("odd", 0, "a"), ("odd", 1, "b"), ("odd", 2, "z")])):
        pd.DataFrame(events + extra_events, columns=["user", "t", "page"]).to_csv(tmp_path / f"{name}.csv", index=False)
    cli(
        "train",
        tmp_path / "train.csv",
        "--id",
        "user",
        "--order",
        "t",
        "--value",
        "page",
        "--states",
        3,
        "--output",
        tmp_path / "m.json",
    )
    (alert,) = parse_csv(cli("score", tmp_path / "m.json", tmp_path / "new.csv", "--flag-below", "1%").out)
    assert (alert["id"], alert["unknown"], alert["surprising_step"], alert["surprising_value"]) == (
        "odd",
        "1",
        "2",
        "z",
    )
    (tmp_path / "lines.txt").write_text("a b c\n")
    assert float(parse_csv(cli("score", tmp_path / "m.json", tmp_path / "lines.txt").out)[0]["log_likelihood"]) > -0.1
    rows = parse_csv(
        cli("evaluate", tmp_path / "m.json", tmp_path / "train.csv", "--train", tmp_path / "train.csv").out
    )
    assert [(row["predictor"], round(float(row["perplexity"]))) for row in rows] == [
        ("hmm", 1),
        ("unigram", 3),
        ("bigram", 1),
    ]


IDS = ["=1+1", "007", "@x", ' a, "b"', "-5", "plain"]


def test_string_ids_are_preserved_in_every_output_format(cli, engine, paths, tmp_path):
    pd.DataFrame({"id": IDS, "s": [[0]] * 6, "k": range(6)}).to_parquet(tmp_path / "in.parquet")
    for name in ("out.csv", "out.jsonl", "out.parquet"):
        cli("score", paths.model, tmp_path / "in.parquet", "--keep", "k", "--output", tmp_path / name)
    assert [row["id"] for row in parse_csv((tmp_path / "out.csv").read_text())] == ["'=1+1", "007", "'@x", *IDS[3:]]
    assert [json.loads(line)["id"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == IDS
    assert pd.read_parquet(tmp_path / "out.parquet").sort_values("k")["id"].tolist() == IDS


@pytest.mark.parametrize(
    ("engine", "flag"),
    [
        ("local", "--output"),
        *(pytest.param("spark", flag, marks=pytest.mark.spark) for flag in ("--output", "--output-table")),
    ],
    indirect=["engine"],
)
def test_failed_run_preserves_previous_output(cli, engine, paths, tmp_path, request, flag):
    target = tmp_path / "out.parquet" if flag == "--output" else "scores"

    def count_rows():
        return (
            len(pd.read_parquet(target))
            if flag == "--output"
            else request.getfixturevalue("spark").table(target).count()
        )

    (tmp_path / "bad.jsonl").write_text('{"s": [0]}\n{"s": [\n')
    cli("score", paths.model, paths.short_lines, flag, target)
    assert "--overwrite" in cli("score", *paths, flag, target, code=2).err
    assert "line 2" in cli("score", paths.model, tmp_path / "bad.jsonl", flag, target, "--overwrite", code=2).err
    assert count_rows() == 3 and not [file for file in tmp_path.iterdir() if file.name.startswith(".")]
    cli("score", *paths, flag, target, "--overwrite")
    assert count_rows() == 6


def test_sampled_text_matches_in_memory_samples(cli, engine, tmp_path):
    build_model(*CHAIN, build_categorical_dict(EMISSIONS, ["a", "b", "c"])).save(tmp_path / "m.json")
    cli("sample", tmp_path / "m.json", "--count", 5, "--length", 4, "--seed", 2, "--output", tmp_path / "s.txt")
    samples = [line.split() for line in (tmp_path / "s.txt").read_text().splitlines()]
    assert np.array_equal(samples, bw.load(tmp_path / "m.json").sample(5, 4, seed=2))


def test_train_reads_and_writes_hadoop_file_systems(cli, classic):
    storage.write_file("viewfs:///store/cli/in.txt", b"0 1\n")
    for states in (1, 2):
        cli(
            "train",
            "viewfs:///store/cli/in.txt",
            "--states",
            states,
            "--output",
            "viewfs:///store/cli/m.json",
            "--overwrite",
        )
        assert len(bw.load("viewfs:///store/cli/m.json").states) == states
    assert (
        "nope" in cli("train", "viewfs:///store/cli/in.txt", "--states", 1, "--output", "nope://x/m.json", code=2).err
    )


def test_tilde_in_config_file_expands_to_home_directory(cli, paths, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "job.toml").write_text('input = "~/a.txt"\noutput = "~/scores.csv"\n')
    cli("score", paths.model, "--config", tmp_path / "job.toml")
    assert len(parse_csv((tmp_path / "scores.csv").read_text())) == 3
    assert "--overwrite" in cli("score", paths.model, "--config", tmp_path / "job.toml", code=2).err


def test_group_selects_model_and_table_columns_are_kept(cli, spark, tmp_path):
    bw.HMMSet(
        {"x": build_model(*CHAIN, build_categorical_dict(np.full((2, 3), 1 / 3))), "y": build_small_model()}
    ).save(tmp_path / "set.json")
    spark.createDataFrame([("first", [0, 2])], "name string, s array<int>").createOrReplaceTempView("visits")
    command = ("score", tmp_path / "set.json", "--table", "visits")
    (row,) = parse_csv(cli(*command, "--group", "y").out)
    assert row["name"] == "first" and float(row["log_likelihood"]) == pytest.approx(-2.233992, abs=1e-6)
    assert "--group" in cli(*command, code=2).err
    assert "There are: x, y" in cli(*command, "--group", "z", code=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("score small.json in/e.csv --output in/e.csv", "would replace data"),
        ("score small.json in --output in/../in/e.csv", "would replace data"),
        ("score small.json in/*.csv --output in/e.csv", "would replace data"),
        ("score small.json out.csv/part-0 --output out.csv/", "would replace data"),
        ("score small.json a.txt --output small.json", "would replace data"),
        ("train a.txt --states 1 --output a.txt", "would replace data"),
        ("report small.json --output small.json", "would replace data"),
        ("sample small.json --count 1 --length 1 --with-states --output s.txt", "holds only the symbols"),
        ("decode small.json in --id u --order t --value v --gap 5 --segments --output s.bed", "--gap off"),
        ("score small.json a.txt --output a.txt/x.csv", "a.txt is a file, not a directory"),
        ("score small.json e.csv.xz", "unsupported format xz"),
        ("posteriors small.json a.txt", "decode --probabilities smoothed"),
    ],
)
def test_refused_command_changes_no_file(cli, paths, tmp_path, monkeypatch, arguments, message):
    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    monkeypatch.chdir(tmp_path)
    write_file(tmp_path / "in" / "e.csv", "u,t,v\na,1,0\na,9,2\n")
    write_file(tmp_path / "out.csv" / "part-0", "0 2\n")
    write_file(tmp_path / "e.csv.xz", b"\xfd7zXZ\0\0")
    files = read_files()
    assert message in cli(*arguments.split(), "--overwrite", code=2).err
    assert read_files() == files


def test_trained_model_may_replace_its_initial_model(cli, paths):
    cli("train", paths.short_lines, "--init", paths.model, "--max-iter", 1, "--output", paths.model, "--overwrite")
    assert bw.load(paths.model).training.observations == 3
