"""Applies the rules of `csv_plan` to parsed cells: finds headers, empty rows and summary rows, and selects the data."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_bw.io.files import csv_plan
from spark_bw.io.files.csv_parser import Cells, get_first_bytes
from spark_bw.io.files.csv_plan import BLANK, DATA, EMPTY, HEADER, CsvPlan, FileGroup
from spark_bw.io.files.text_blocks import match_text
from spark_bw.io.row_parser import PADDING_CHARACTERS
from spark_bw.kernels.memory_layout import Array

_FILTER_COLUMN_COUNT = 4


def _join_cells(columns: list[pa.Array], rows: Array) -> pa.Array:
    cells = [column.take(rows).fill_null("") for column in columns]
    return pc.binary_join_element_wise(*cells, pa.scalar("\x1f", columns[0].type))


def _find_header_candidates(columns: list[pa.Array], headers: list[list[str]]) -> Array:
    """Returns the rows whose first cells begin as a header's cell or an empty cell can, which excludes most data."""
    is_possible = np.zeros(256, bool)
    is_possible[[text.encode()[0] for row in (*headers, "\0" + PADDING_CHARACTERS) for text in row]] = True
    rows = np.flatnonzero(is_possible.take(get_first_bytes(columns[0])))
    for column in columns[1:_FILTER_COLUMN_COUNT]:
        rows = rows[is_possible.take(get_first_bytes(column)[rows])] if rows.size else rows
    return rows


def classify_rows(cells: Cells, group: FileGroup) -> Array:
    """Returns each row's kind. Headers are matched by content, so also in concatenated files."""
    headers, kinds = group.list_header_cells(), np.full(len(cells.columns[0]), DATA, np.int8)
    if (rows := _find_header_candidates(cells.columns, headers)).size:
        trimmed = [pc.utf8_trim(column.take(rows), PADDING_CHARACTERS) for column in cells.columns]
        joined = _join_cells(trimmed, np.arange(len(rows)))
        joined = pc.ascii_trim(pc.replace_substring_regex(joined, "\x1f\x1f+", "\x1f"), "\x1f")
        is_header = pc.is_in(joined, pa.array(["\x1f".join(row) for row in headers], joined.type))
        kinds[rows[np.asarray(is_header)]] = HEADER
        kinds[rows[np.asarray(pc.equal(joined, ""))]] = EMPTY
    if cells.is_blank is not None and cells.is_comment is not None:
        kinds[cells.is_comment] = HEADER
        kinds[cells.is_blank] = BLANK
    return kinds


def find_summary_rows(columns: list[pa.Array], data_labels: list[str]) -> dict[int, str]:
    """Returns an error message by the index of each row that has a label such as Total, and otherwise only numbers."""
    labels = pc.utf8_trim(columns[0], PADDING_CHARACTERS)
    if not (rows := np.flatnonzero(match_text(labels, csv_plan.SUMMARY_LABEL))).size:
        return {}
    rows = rows[match_text(_join_cells(columns[1:], rows), csv_plan.SUMMARY_VALUES)]
    labelled_rows = zip(rows.tolist(), labels.take(rows).to_pylist(), strict=True)
    return {row: csv_plan.SUMMARY_PROBLEM % label for row, label in labelled_rows if label not in data_labels}


def select_rows(kinds: Array, plan: CsvPlan, group: FileGroup) -> tuple[Array, Array | None]:
    """Takes the kinds of all of a file's rows. Returns a mask of those to keep, and any kept rows' section numbers."""
    if not plan.by_position:
        return kinds <= plan.last_kept_kind, None
    kinds = np.where(np.arange(len(kinds)) < group.dialect.header_line, HEADER, kinds)
    if plan.layout.blank_lines == "separator":
        is_data = kinds[kinds != HEADER] == DATA
        return kinds == DATA, np.cumsum(is_data & np.diff(is_data, prepend=False))[is_data]
    if plan.skips_blank_lines:
        return kinds <= EMPTY, None
    precedes_data = np.minimum.accumulate(kinds[::-1])[::-1] <= EMPTY  # blank lines that end a file are not steps
    return (kinds <= BLANK) & precedes_data, None
