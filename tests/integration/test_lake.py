"""Input files on S3. With SPARK_BW_TEST_CONNECT, only the server can read them."""

import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

import spark_bw as bw
from tests.engines.reading.inputs import EVENT_FLAGS, EVENTS_CSV, assert_reference_result
from tests.reference import build_small_model

pytestmark = pytest.mark.usefixtures("spark")
FILE_COUNT = 70  # more than the driver reads itself
NOISE = np.random.default_rng(0).bytes(1_500_000).hex()  # makes a file large, even if it is compressed


@pytest.fixture
def upload(cluster, s3_directory):
    def write_object(name, content):
        key = f"{s3_directory.removeprefix('s3a://')}/{name}"
        with cluster.s3_client.open_output_stream(key, compression=None) as stream:
            stream.write(content.encode() if isinstance(content, str) else content)
        return f"s3a://{key}"

    return write_object


@pytest.fixture
def score(cli, tmp_path):
    """Returns the training record under `build_small_model()`, or standard error if `code` is not 0."""
    build_small_model().save(initial := f"file:{tmp_path}/initial.json")

    def run_training(*arguments, code=0):
        output = f"file:{tmp_path}/model.json"
        flags = ("--init", initial, "--plain", "--max-iter", 0, "--output", output, "--overwrite")
        result = cli("train", *arguments, *flags, code=code)
        return result.err if code else bw.load(output).training

    return run_training


def serialize_table(columns, extension):
    (pq if extension == "parquet" else pa.orc).write_table(pa.table(columns), sink := io.BytesIO())
    return sink.getvalue()


def test_many_text_files(upload, score, s3_directory):
    for k in range(FILE_COUNT):
        upload(f"é {k}+.txt", {3: "0 2\n", 50: "1\n", 60: ""}.get(k, "\n"))
    assert_reference_result(score(s3_directory))
    upload("é 7b+.txt", b"0\n\xff\n")
    assert "é 7b+.txt, line 2" in score(s3_directory, code=2)


def test_many_csv_files_with_two_headers(upload, score, s3_directory):
    contents = {3: "case,time,event\nb,5,1\na,10,2\n", 50: 'event;note;case;time\n0;"two\nlines";a;9\n', 60: ""}
    for k in range(FILE_COUNT):
        upload(f"{k}.csv", contents.get(k, "case,time,event\n"))
    assert_reference_result(score(s3_directory, *EVENT_FLAGS))


@pytest.mark.parametrize("extension", ["csv", "csv.gz", "csv.zst", "csv.lz4"])
def test_large_csv_file(upload, score, extension):
    notes = [NOISE[k : k + 1000] for k in range(0, len(NOISE), 1000)]
    rows = EVENTS_CSV.replace("event", "event,note").replace("1\n", "1,\n").replace("2\n", "2,\n")
    data = "".join([rows.removesuffix("a,9,0\n"), *(f"z,1,1,{note}\n" for note in notes), 'a,9,0,"x\ny"\n']).encode()
    if codec := {"csv.zst": "zstd", "csv.lz4": "lz4"}.get(extension):
        data = pa.compress(data, codec, asbytes=True)
    path = upload(f"a.{extension}", gzip.compress(data) if extension == "csv.gz" else data)
    assert_reference_result(score(path, *EVENT_FLAGS, "--where", "`case` != 'z'"))


@pytest.mark.parametrize("extension", ["parquet", "orc"])
def test_every_schema_is_checked(upload, score, s3_directory, extension):
    columns = {"case": ["a"], "time": [1], "event": [0], "note": ["x"]}
    for k in range(FILE_COUNT):
        upload(f"{k}.{extension}", serialize_table(columns, extension))
    for name, note in ((f"50b.{extension}", "x"), (f"33b.{extension}", NOISE)):  # the first such file is reported
        upload(name, serialize_table({"case": ["a"], "time": [1], "note": [note]}, extension))
        assert f"{name} has no column 'event'" in score(s3_directory, *EVENT_FLAGS, code=2)


def test_nanosecond_timestamps_in_a_large_file(upload, score):
    times = pa.array([7200, 2, 1], pa.timestamp("s")).cast(pa.timestamp("ns"))
    columns = {"case": ["a"] * 3, "time": times, "event": [1, 2, 0], "note": [NOISE, "", ""]}
    assert_reference_result(
        score(upload("a.parquet", serialize_table(columns, "parquet")), *EVENT_FLAGS, "--gap", "1h")
    )


def test_delta_directory_is_never_read_as_parquet(upload, score, s3_directory):
    upload("day=1/a.parquet", serialize_table({"s": [[0, 1]]}, "parquet"))
    upload(f"_delta_log/{0:020}.json", "{}")
    assert "is a Delta table" in score(s3_directory, code=2)
