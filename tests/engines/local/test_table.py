"""Parsed files as the input of the local engine."""

import numpy as np
import pyarrow as pa
import pytest

import spark_bw as bw
from spark_bw.engines.local.table import ArrowTable
from tests.reference import assert_close, build_small_model

MODEL = build_small_model()
FILES = {"files": ["file:///a.csv", "file:///b.csv"], "file_offsets": np.array([0, 2, 4])}


def build_csv_table(columns, **fields):
    return ArrowTable(rows=pa.table(columns), source_type="csv", delimiter=",", **FILES, **fields)


def test_rows_without_id_are_identified_by_line_and_file():
    result = MODEL.score(build_csv_table({"text": ["0 1", "2", "1 1", None]})).read_all()
    assert result.select(["id", "file"]).to_pydict() == {"id": [1, 2, 1, 2], "file": ["/a.csv"] * 2 + ["/b.csv"] * 2}
    assert_close(result["log_likelihood"].to_numpy(), MODEL.score([[0, 1], [2], [1, 1], []]))


@pytest.mark.parametrize(
    ("fields", "ids", "sequences"),
    [
        ({}, ["/a.csv", "/b.csv"], [[0, 1], [2, 1]]),
        ({"sections": np.array([1, 1, 1, 2]), "detected": {"blank_lines": "separator"}}, [1, 1, 2], [[0, 1], [2], [1]]),
    ],
)
def test_files_and_sections_divide_events_without_id(fields, ids, sequences):
    result = MODEL.score(build_csv_table({"x": ["0", " 1", "2", "1"]}, **fields), value="x").read_all()
    assert result["id"].to_pylist() == ids
    assert_close(result["log_likelihood"].to_numpy(), MODEL.score(sequences))


def test_errors_name_the_file_line_and_id():
    columns, layout = {"case": ["a", "b ", "a", "b"], "at": ["1", "2", "3", "4"], "x": list("0121")}, {"id": "case"}
    layout |= {"order": "at", "value": "x"}
    problems = pa.array([None, None, None, "it has 4 fields."])
    with pytest.raises(bw.InputError, match=r"^In /b.csv, row 2 \(case 'b'\): it has 4 fields"):
        MODEL.score(build_csv_table(columns, problems=problems), **layout).read_all()
    fitted = bw.fit(build_csv_table(columns, problems=problems, skip_bad_rows=True), states=1, **layout)
    assert (fitted.training.skipped_rows, fitted.training.sequences) == (1, 2)
    with pytest.raises(bw.InputError, match=r"^In /a.csv, row 1 \(case 'a'\): "):
        bw.fit(build_csv_table(columns | {"x": list("0191")}), init=MODEL, plain=True, **layout)
