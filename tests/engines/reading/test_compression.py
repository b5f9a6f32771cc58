"""Text compressed as Spark writes it, and as the command-line tools do."""

import io
import random

import pyarrow as pa
import pytest

from spark_bw.errors import InputError
from spark_bw.io import sniffing
from tests.engines.reading.inputs import EVENT_FLAGS, assert_reference_result, write_file

MULTILINE_CSV = '\ufeffcase,note,time,event\r\n"b ""x"", y",,5,1\r\n\r\na,"two\nlines",10,2\r\na,5" disk,9,0\r\n'


def compress_with_frames(text, extension):
    """Returns the standard frame format. The Snappy chunks have no checksums, which the reader does not verify."""
    data = text.encode()
    if extension not in ("sz", "snappy"):
        return pa.compress(data, {"zst": "zstd"}.get(extension, extension), asbytes=True)
    chunks = [
        (0xFF, b"sNaPpY"),
        (1, bytes(4) + data[:2]),
        (0, bytes(4) + pa.compress(data[2:], "snappy", asbytes=True)),
    ]
    return b"".join(bytes([kind]) + len(chunk).to_bytes(3, "little") + chunk for kind, chunk in chunks)


def write_with_hadoop(spark, directory, lines, codec):
    spark.createDataFrame([(line,) for line in lines]).coalesce(1).write.text(str(directory), compression=codec)
    return next(directory.glob("part-*"))


@pytest.mark.parametrize("codec", ["snappy", "lz4"])
def test_hadoop_framing(spark, score, tmp_path, codec):
    assert_reference_result(score(write_with_hadoop(spark, tmp_path / "in", ["0 2", "1"], codec)))
    lines = ["a", "".join(random.Random(0).choices("ab", k=600_000)), "b"]  # a block of several chunks
    path = write_with_hadoop(spark, tmp_path / "long", lines, codec)
    assert sniffing.read_start(io.BytesIO(path.read_bytes()), path.name, 1 << 20).decode().splitlines() == lines


@pytest.mark.parametrize(
    ("name", "text", "flags"),
    [
        ("a.txt.zst", "0 2\n1\n", ()),
        ("a.txt.lz4", "\ufeff0 2\r\n1", ()),
        ("a.txt.snappy", "0 2\n1\n", ()),
        ("a.csv.zst", MULTILINE_CSV, EVENT_FLAGS),
        ("a.csv.lz4", MULTILINE_CSV, EVENT_FLAGS),
        ("a.jsonl.sz", '{"s": [0, 2]}\n{"s": [1]}\n', ()),
        ("a.fa.lz4", ">a\n0\n2\n>b\n1\n", ()),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_standard_frame_format(engine, score, tmp_path, name, text, flags):
    content = compress_with_frames(text, name.rpartition(".")[2])
    assert_reference_result(score(write_file(tmp_path / name, content), *flags))


def test_framings_can_be_mixed_in_partitions(spark, score, tmp_path):
    write_with_hadoop(spark, tmp_path / "in" / "day=1", ["0 2"], "lz4")
    for day in (2, 3):
        write_file(tmp_path / "in" / f"day={day}" / "a.txt.lz4", compress_with_frames("1\n", "lz4"))
    assert_reference_result(score(tmp_path / "in", "--where", "day < 3"))


def test_bad_row_is_located_after_decompression(engine, read_error, tmp_path):
    path = write_file(tmp_path / "a.csv.lz4", compress_with_frames(MULTILINE_CSV + "a,,1,2,3\r\n", "lz4"))
    assert "a.csv.lz4, row 5 (case 'a'): it has too many fields" in read_error(path, *EVENT_FLAGS)


@pytest.mark.parametrize("extension", ["zst", "lz4", "sz", "bz2", "gz"])
def test_damaged_file_is_named(extension):
    text = "0 1 2\n" * 1000
    if extension in ("bz2", "gz"):
        content = pytest.importorskip({"gz": "gzip"}.get(extension, extension)).compress(text.encode())
    else:
        content = compress_with_frames(text, extension)
    for damaged in (content[:-9], text.encode()):
        with pytest.raises(InputError, match=rf"a\.{extension} is not a valid \w+ file"):
            sniffing.read_start(io.BytesIO(damaged), f"a.{extension}")
