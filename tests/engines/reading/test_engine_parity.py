"""The local readers return the rows, line numbers and errors that Spark's readers return."""

import datetime
import decimal
import json
import random
import re

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from spark_bw.engines.local.reading import files as local_files
from spark_bw.engines.spark import settings
from spark_bw.engines.spark.reading import files as spark_files
from spark_bw.engines.spark.reading.table import LINE, PROBLEM, ROW, SECTION, SPLIT, collect_arrow, quote_column
from spark_bw.io.files import text_blocks
from spark_bw.io.files.file_set import ReadHints
from spark_bw.io.source import DerivedColumn
from spark_bw.options import LayoutOptions, SourceOptions
from tests.engines.reading.inputs import write_file

EVENTS = {"id": "a", "order": "b", "value": "c"}
PLAIN_CELLS = ["1", "2.5", "x", "é", "", "two words", " left", "right ", "a", "\u00a0", "#", "Total"]
QUOTED_CELLS = ['"q"', '""', '"x,y"', '"say ""hi"""', '" padded "', '5" disk']
IRREGULAR_CELLS = [' "spaced"', '"spaced" ', '"Al" Smith', '"x,y"z']


def summarize_table(table, rows, problems, lines, sections):
    """Ignores the cells of a malformed row, which are never used, and the precision of a decimal type."""
    valid_rows = iter(rows.select(table.columns).filter([problem is None for problem in problems]).to_pylist())
    types = [(name, re.sub(r"decimal128\(\d+", "decimal(", str(dtype))) for name, dtype in table.types.items()]
    return (
        table.files,
        types,
        list(zip(lines, sections, [problem or next(valid_rows) for problem in problems], strict=True)),
    )


def read_with_spark(spark, paths, options, layout):
    with settings.override_settings(spark, spark_files.REQUIRED_SETTINGS | {"spark.sql.session.timeZone": "UTC"}):
        table = spark_files.read_table(spark, paths, options, layout)
        frame = table.add_line_numbers(table.frame)
        names = [name for name in frame.columns if name in (*table.columns, LINE, PROBLEM, ROW, SECTION, SPLIT)]
        rows = collect_arrow(frame.select(*map(quote_column, names))).sort_by(
            [(SPLIT, "ascending"), (ROW, "ascending")]
        )
    internal = [rows[name].to_pylist() if name in names else [None] * len(rows) for name in (PROBLEM, LINE, SECTION)]
    return summarize_table(table, rows, *internal)


def read_locally(paths, options, layout):
    table = local_files.read_table(paths, options, ReadHints.from_layouts(layout, None, False))
    rows, nulls = pa.table({name: table.read_column(name) for name in table.columns}), [None] * table.row_count
    problems = nulls if table.problems is None else table.problems.to_pylist()
    lines = table.take_cells(DerivedColumn.LINE, pa.array(range(table.row_count), pa.int64())).to_pylist()
    sections = nulls if table.sections is None else table.sections.tolist()
    return summarize_table(table, rows, problems, lines, sections)


@pytest.fixture
def assert_same_rows(spark, monkeypatch):
    """Small blocks put some rows through Arrow's parsers, and others through the fallbacks."""

    def compare_engines(*paths, layout=None, **options):
        arguments = list(map(str, paths)), SourceOptions(**options), LayoutOptions.from_mapping(layout or {})
        expected = read_with_spark(spark, *arguments)
        assert expected[2]
        for block_bytes in (40, 1 << 20):
            monkeypatch.setattr(text_blocks, "BLOCK_BYTES", block_bytes)
            for actual_part, expected_part in zip(read_locally(*arguments), expected, strict=True):
                assert actual_part == expected_part

    return compare_engines


def build_csv(cells, delimiter=",", line_break="\n", row_count=300):
    """Returns a header and 40 clean rows, followed by random rows of which some are malformed."""
    generator, header = random.Random(0), delimiter.join("abc")
    lines = [header, *(delimiter.join([f"u{k}", str(k), "7"]) for k in range(40))]
    for _ in range(row_count):
        row = delimiter.join(generator.choices(cells, k=generator.choices([3, 1, 2, 4, 5], [30, 1, 1, 1, 1])[0]))
        lines.append(generator.choices([row, "", header, 2 * delimiter], [30, 1, 1, 1])[0])
    return line_break.join(lines)


CSV_CASES = {
    "plain": (build_csv(PLAIN_CELLS), EVENTS, {}),
    "quotes": (build_csv(PLAIN_CELLS + QUOTED_CELLS + IRREGULAR_CELLS, ";", "\r\n"), EVENTS, {}),
    "line breaks": (build_csv([*PLAIN_CELLS[:5], *QUOTED_CELLS, '"two\nlines"', '"a,b\n\n1,2,3\n"']), EVENTS, {}),
    "backslashes": ('a,b,c\n"x \\"y\\"",1,"z"\n"\\"",2,"q"\n' * 20 + '"a\\\\",3,b\\c\n', EVENTS, {}),
    "a stray quote": (build_csv(PLAIN_CELLS, row_count=9) + '\nu,"1,2\nu,1,"2\nu,3,4\n', EVENTS, {}),
    "tabs": (build_csv(PLAIN_CELLS, "\t"), {"id": "a", "value": "c"}, {"delimiter": "tab"}),
    "wide": (build_csv(PLAIN_CELLS, line_break="\r"), {"wide": "a..c"}, {}),
    "one column": ('s\n0 1\n\n  \ns\n""\n"2, 3"\n', {"sequence": "s"}, {}),
    "spaces": (build_csv(PLAIN_CELLS + QUOTED_CELLS, " ", row_count=40), EVENTS, {"delimiter": "space"}),
    "separators": (build_csv(PLAIN_CELLS + QUOTED_CELLS), {"value": "c", "blank_lines": "separator"}, {}),
    "missing steps": (build_csv(PLAIN_CELLS) + "\n\n\n", {"value": "c", "blank_lines": "missing"}, {}),
    "invalid bytes": (b"a,b,c\n" + (b"u" * 200 + b",1,2\n") * 700 + b"caf\xe9,1,2\nu,1,2\n", EVENTS, {}),
    "cp1252": (build_csv(PLAIN_CELLS).encode("cp1252"), EVENTS, {"encoding": "cp1252"}),
}


@pytest.mark.parametrize("case", CSV_CASES)
def test_csv(assert_same_rows, tmp_path, case):
    content, layout, options = CSV_CASES[case]
    assert_same_rows(write_file(tmp_path / "a.csv", content), layout=layout, **options)


def build_json_lines():
    generator = random.Random(0)
    values = {
        "time": ["2027-01-02 03:04:05", None],
        "number": [1, 2.5, None],
        "mixed": [1, "a", True, [1, "é"], {"k": 2}],
        "hash": [1, 2**64 - 1],
        "steps": [[], [None, 1], [2, 3], None],
        "nested": [[{"y": 1, "x": "a"}], [{"x": "b", "z": [0.5]}], []],
        "nothing": [None],
    }
    records = [{name: generator.choice(values[name]) for name in generator.sample(list(values), 3)} for _ in range(150)]
    return "\n".join([*map(json.dumps, records), "", '{"number": ', "7", '{"number": 3}'])


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        (
            "a.txt",
            b"\xef\xbb\xbfa b\r\n\r\n c \rd\n" + (b"x" * 200 + b"\n") * 700 + b"caf\xe9\n\n",
            {"skip_bad_rows": True},
        ),
        ("a.txt", "\ufeffa é\r\n\nb".encode("utf-16-be"), {"encoding": "utf-16-be"}),
        ("a.fa", "\n>a one\r\nAC\r\nGT\n\n> b\n>c\nNN\n>d\nA", {}),
        ("a.jsonl", build_json_lines(), {}),
        ("a.jsonl", '[0, "a", null, 2.5, true]\n\n[]\n[1\n{"a": 1}\n', {}),
        ("a.jsonl", "[[0, 1.5], [2, null]]\n[null]\n[1]\n", {}),
    ],
    ids=["text", "utf-16", "fasta", "objects", "lists", "nested lists"],
)
def test_line_formats(assert_same_rows, tmp_path, name, content, options):
    assert_same_rows(write_file(tmp_path / name, content), **options)


def test_columnar_types(assert_same_rows, spark, tmp_path):
    time = datetime.datetime(2027, 1, 2, 3, 4, 5)
    columns = {
        "small": pa.array([1, 200], pa.uint8()),
        "category": pa.array(["a", None]).dictionary_encode(),
        "pair": pa.array([[1.5, 2], [3, 4]], pa.list_(pa.float32(), 2)),
        "local": pa.array([time, None], pa.timestamp("ms")),
        "zoned": pa.array([time, None], pa.timestamp("us", "Asia/Tokyo")),
        "price": pa.array([decimal.Decimal("1.50"), None]),
        "day": pa.array([time.date(), None]),
    }
    for k in range(2):
        pq.write_table(pa.table(columns), tmp_path / f"{k}.parquet", row_group_size=1)
    assert_same_rows(tmp_path / "*.parquet")
    for source in ("parquet", "orc"):
        frame = spark.sql(
            "SELECT timestamp_seconds(86400 * id) AS time, array(id, 1) AS steps, id % 2 AS day FROM range(4)"
        )
        frame.coalesce(1).write.partitionBy("day").save(str(tmp_path / source), source)
        assert_same_rows(tmp_path / source)


@pytest.mark.parametrize("patterns", [["."], ["day=2027-01-02"], ["day=*/n=0{1,2}/*"], ["*/n=0[^1]/*", "*/*/*a%3A?"]])
def test_listing_and_partition_columns(assert_same_rows, tmp_path, patterns):
    for name in (
        "day=2027-01-02/n=01/site=a%3Ab/a b.txt",
        "day=2027-01-02/n=01/site=a%3Ab/a!.txt",
        "day=2027-01-02/n=02/site=__HIVE_DEFAULT_PARTITION__/é.txt",
        "day=2027-01-03/n=03/site=7/a.txt",
        "day=2027-01-03/n=03/site=7/_SUCCESS",
        "day=2027-01-03/n=03/site=7/.a.txt.crc",
        "_temporary/a.txt",
    ):
        write_file(tmp_path / name, "a b\nc\n")
    assert_same_rows(*(tmp_path / pattern for pattern in patterns))
