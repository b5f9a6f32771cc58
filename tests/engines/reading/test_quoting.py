"""Quoted fields, line breaks inside them, and the splitting of large CSV files."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_bw.engines.spark import settings
from spark_bw.engines.spark.reading import files, listing
from spark_bw.io.files.quoting import has_quoted_line_break
from spark_bw.options import LayoutOptions, SourceOptions
from tests.engines.reading.inputs import write_file

ROW_COUNT = 12_000
PADDING = "x" * 100


@given(st.lists(st.lists(st.text('a,"\\ \r\n', max_size=5), min_size=2, max_size=3), max_size=4), st.booleans())
def test_every_quoted_line_break_is_found(rows, uses_backslash):
    options = {"doublequote": False, "escapechar": "\\", "quoting": csv.QUOTE_ALL} if uses_backslash else {}
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    if any(set(cell) & set("\r\n") for row in rows for cell in row):
        assert has_quoted_line_break(text.getvalue(), None)


@pytest.mark.parametrize("text", ['"a","b, c",""\n"","""x""",1\n', 'a,5" disk\nb,7",c\n', 'a,"stray\nb,c\n'])
def test_other_quotes_are_no_line_breaks(text):
    assert not has_quoted_line_break(text, None)


@pytest.fixture
def read_notes(spark, monkeypatch):
    """Returns the notes without padding, the row count, and the number of splits that have rows."""
    monkeypatch.setattr(listing.FileListing, "is_small", lambda *_, **__: False)

    def read_table(path):
        with settings.override_settings(
            spark, files.REQUIRED_SETTINGS | {"spark.sql.files.maxPartitionBytes": 700_000}
        ):
            layout = LayoutOptions.from_mapping({"id": "id", "value": "note"})
            frame = files.read_table(spark, [str(path)], SourceOptions(), layout).frame
            rows = frame.select("note", "_bw_split", "_bw_problem").collect()
        assert not any(row[2] for row in rows)
        return {row[0] for row in rows} - {PADDING}, len(rows), len({row[1] for row in rows})

    return read_table


def test_only_a_file_with_a_quoted_line_break_is_unsplittable(read_notes, tmp_path):
    body = f"1,{PADDING}\n" * ROW_COUNT
    quoted = write_file(tmp_path / "in" / "quoted.csv", f'"id","note"\n1,"a, ""b"""\n{body}')
    assert read_notes(quoted) == ({'a, "b"'}, ROW_COUNT + 1, 2)
    write_file(tmp_path / "in" / "multiline.csv", f'"id","note"\n{body}1,"two\n2,lines"\n')
    assert read_notes(tmp_path / "in") == ({'a, "b"', "two\n2,lines"}, 2 * ROW_COUNT + 2, 3)


@pytest.mark.parametrize("row_count", [2000, ROW_COUNT])
def test_line_break_after_a_head_without_quotes(read_notes, tmp_path, row_count):
    path = write_file(tmp_path / "a.csv", "id,note\n" + f"1,{PADDING}\n" * row_count + '1,"two\n2,lines"\n')
    assert read_notes(path) == ({"two\n2,lines"}, row_count + 1, 1)
