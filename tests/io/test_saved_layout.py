"""Inference applies the layout that training saved in the model, and repeats no detection."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import spark_bw as bw
from tests.reference import assert_close, build_small_model


@pytest.fixture
def write_file(tmp_path):
    def write_text(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write_text


@pytest.fixture
def train(cli, tmp_path):
    def run_train_command(*arguments):
        cli("train", *arguments, "--plain", "--output", tmp_path / "model.json", "--overwrite")
        return bw.load(tmp_path / "model.json")

    return run_train_command


@pytest.fixture
def score(cli, tmp_path):
    def score_file(*arguments, column="log_likelihood", command="score", code=0):
        result = cli(command, tmp_path / "model.json", *arguments, code=code)
        if code:
            return result.err
        cells = [row[column] for row in csv.DictReader(io.StringIO(result.out))]
        return list(map(float, cells)) if column == "log_likelihood" else cells

    return score_file


def test_column_with_different_name_requires_explicit_option(train, score, write_file):
    train(write_file("a.jsonl", '{"url": ["a", "b"]}\n'), "--states", 1)
    other_path = write_file("b.jsonl", '{"tags": ["a"]}\n')
    assert "model's columns are url, and the input's are tags" in score(other_path, code=2)
    assert_close(score(other_path, "--sequence", "tags"), np.log([0.5]))


def test_symbol_na_does_not_depend_on_other_rows(train, score, write_file):
    train(write_file("a.csv", "id,region\na,NA\na,EU\na,EU\na,EU\n"), "--id", "id", "--value", "region", "--states", 1)
    assert_close(score(write_file("alone.csv", "id,region\nx,NA\n")), np.log([0.25]))


def test_decimal_mark_is_saved(train, score, write_file):
    train(write_file("a.csv", "id;x\na;0,5\na;2,5\n"), "--id", "id", "--value", "x", "--states", 1)
    expected = stats.norm.logpdf([1.234, 1234], 1.5)
    assert_close(score(write_file("b.csv", 'id,x\nb,"1,234"\n')), expected[:1])
    mixed_marks = write_file("c.csv", 'id,x\nb,"1,234"\nc,0.5\n')
    assert "--decimal" in score(mixed_marks, "--skip-bad-rows", code=2)
    assert "'6.457'" in score(write_file("d.csv", "id,x\nd,6.457\n"), code=2)
    assert_close(score(mixed_marks, "--decimal", ".")[:1], expected[1:])


def test_order_of_day_and_month_is_saved(train, score, write_file):
    layout = ("--id", "id", "--order", "day", "--value", "v", "--states", 1)
    train(write_file("a.csv", "id,day,v\na,31/01/2026,x\na,01/02/2026,y\n"), *layout)
    ambiguous = write_file("b.csv", "id,day,v\na,03/04/2026,x\na,04/03/2026,y\n")
    days, steps = (score(ambiguous, command="decode", column=name) for name in ("day", "step"))
    assert dict(zip(days, steps, strict=True)) == {"04/03/2026": "0", "03/04/2026": "1"}


@pytest.mark.parametrize(("zone", "sequence_count"), [(None, 2), ("America/New_York", 1)])
def test_saved_time_zone_applies_to_every_interface(spark, train, score, write_file, zone, sequence_count):
    table = pd.DataFrame({"id": "a", "time": ["2026-03-08 01:50:00", "2026-03-08 03:10:00"], "v": ["x", "y"]})
    path = write_file("a.csv", table.to_csv(index=False))
    layout = ("--id", "id", "--order", "time", "--value", "v", "--gap", "30m", *(("--time-zone", zone) if zone else ()))
    hmm = train(path, *layout, "--states", 1)
    spark.conf.set("spark.sql.session.timeZone", "America/New_York" if zone is None else "Asia/Tokyo")
    try:
        frame = spark.createDataFrame(table)
        frames = (frame, frame.withColumn("time", frame.time.cast("timestamp_ntz")))
        sequence_counts = [
            len(score(path)),
            len(hmm.score([table])),
            *(len(hmm.score(data).collect()) for data in frames),
        ]
    finally:
        spark.conf.unset("spark.sql.session.timeZone")
    assert sequence_counts == [sequence_count] * 4 and hmm.input["time_zone"] == (zone or "UTC")


@pytest.mark.parametrize(
    "text", ["v,n\n0,1\n,\n2,1\n", "v\n0\n\n2\n\n", 'v\n0\n""\n2\n', "Title,\n,\nv,n\n0,1\n,\n2,1\n"]
)
def test_row_with_no_values_is_a_missing_step(engine, score, write_file, tmp_path, text):
    build_small_model().save(tmp_path / "model.json")
    assert score(write_file("a.csv", text), "--value", "v") == pytest.approx([-2.064001])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.jsonl", "[1.5, 2.5]\n[5]\n", [3]),
        ("a.txt", "1.5 2.5\n5\n", [3]),
        ("a.jsonl", "[[1.5, 1], [2.5, 2]]\n", [2, 1.5]),
    ],
)
def test_fractions_are_gaussian_in_every_layout(train, write_file, name, text, expected):
    assert_close(train(write_file(name, text), "--states", 1).emissions[0].means, [expected])


@pytest.mark.parametrize("delimiter", ["\t", " "])
def test_conll_has_a_sequence_for_each_sentence(engine, train, score, write_file, delimiter):
    text = '# first of two sentences here\n" PUNCT\nTotal ADJ\n, PUNCT\nrain NOUN\n" PUNCT\n\nNA NOUN\n, PUNCT\n\n'
    path = write_file("a.conll", text.replace(" ", delimiter))
    hmm = train(path, "--header-line", 0, "--value", "c1", "--labels", "c2")
    assert (hmm.training.sequences, hmm.emissions[0].symbols) == (2, ['"', ",", "NA", "Total", "rain"])
    assert (score(path, column="id"), score(path, column="length")) == (["1", "2"], ["5", "2"])
    assert score(write_file("b.txt", "rain , rain\nNA\n"), column="length") == ["3", "1"]


@pytest.mark.parametrize("sequence_count", [1, 5])
def test_conllu_comments_and_multiword_rows_are_not_tokens(engine, train, write_file, sequence_count):
    rows = [("1", "Go", "VERB"), ("2-3", "don't", "_"), ("2", "do", "AUX"), ("3", "n't", "PART")]
    sentence = "# text = a b c d e f g\n" + "".join(
        "\t".join([token_id, word, "_", tag, *"_" * 6]) + "\n" for token_id, word, tag in rows
    )
    hmm = train(write_file("a.conllu", (sentence + "\n") * sequence_count), "--value", "c2", "--labels", "c4")
    assert (hmm.training.sequences, hmm.training.observations) == (sequence_count, 3 * sequence_count)
    assert hmm.states == ["AUX", "PART", "VERB"]


def test_wide_columns_bind_by_name(train, score, write_file):
    train(write_file("a.csv", "t1,t2,t3\nx,y,y\n"), "--wide", "t1..t3", "--states", 1)
    for text in ("t1,t3,t2\nx,y,y\n", "t1,sex,t2,t3\nx,f,y,y\n"):
        assert_close(score(write_file("b.csv", text)), np.log([4 / 27]))
    assert "no column 't2'" in score(write_file("c.csv", "t1,t3\nx,y\n"), code=2)


def test_id_named_total_is_not_a_summary_row(train, write_file):
    path = write_file("a.csv", "company,y1,y2\nShell,1,2\nTotal,1,1\nBP,2,2\n")
    assert train(path, "--wide", "y1..y2", "--states", 1).training.sequences == 3


def test_saved_columns_identify_text_file_as_csv(train, score, write_file):
    path = write_file("a.txt", "id v\na x\na y\nb x\n")
    train(path, "--id", "id", "--value", "v", "--states", 1)
    assert score(path, column="id") == ["a", "b"]


def test_ids_and_kept_columns_are_output_unchanged(engine, score, write_file, tmp_path):
    build_small_model().save(tmp_path / "model.json")
    cells = ["007", "1e5", "12345678901234567890", "1/2", "+49", "-", " padded ", 'a, "b"', "1.50"]
    path = write_file(
        "a.csv", pd.DataFrame({"id": cells, "note": cells, "sequence": "0 2"}).to_csv(index=False, quoting=1)
    )
    assert score(path, column="id") == score(path, "--keep", "note", column="note") == cells


def test_bed_output_requires_chromosome_column(score, write_file, tmp_path):
    build_small_model().save(tmp_path / "model.json")
    arguments = (write_file("a.csv", "v,n\n0,1\n"), "--value", "v", "--segments", "--output", tmp_path / "out.bed")
    assert "chromosome" in score(*arguments, command="decode", code=2) and not (tmp_path / "out.bed").exists()


@pytest.mark.parametrize(
    ("marker", "package"),
    [
        ("_delta_log/0.json", "delta-spark"),
        (".hoodie/hoodie.properties", "hudi-spark"),
        ("metadata/v1.metadata.json", "iceberg-spark"),
    ],
)
def test_table_format_is_not_read_as_plain_parquet(spark, score, write_file, tmp_path, marker, package):
    build_small_model().save(tmp_path / "model.json")
    write_file(f"table/{marker}", json.dumps({}))
    (partition := tmp_path / "table" / "day=1").mkdir()
    pd.DataFrame({"sequence": [[0, 2]]}).to_parquet(partition / "part-0.parquet")
    assert package in score(tmp_path / "table", code=2)
    assert "deleted rows" in score(partition, code=2)
