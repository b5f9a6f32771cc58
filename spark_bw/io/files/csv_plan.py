"""Decides how CSV files are read, and declares the rules by which both engines classify their rows."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa

from spark_bw.errors import InputError
from spark_bw.io import csv_sniffing
from spark_bw.io.csv_sniffing import Dialect
from spark_bw.io.files.csv_heads import SniffedFiles, sniff_files
from spark_bw.io.files.file_set import FileSet, ReadHints
from spark_bw.io.row_parser import PADDING_CHARACTERS, SKIP_ADVICE
from spark_bw.io.sniffing import format_path
from spark_bw.io.table import HEAD_ROWS
from spark_bw.options import OFF, LayoutOptions

DATA, EMPTY, BLANK, HEADER = range(4)  # row kinds: an empty row has delimiters but no values; a blank line has neither
EXTRA_FIELD_COUNT = 4  # a row is too long if one of this many fields beyond the header's has a value
QUOTED_CHARACTERS = 100  # of a malformed row, in its error message
CONLLU_FIELD_COUNT = 10

# These patterns are valid in Java and in RE2.
HAS_VALUE = f"[^{PADDING_CHARACTERS}]"
SUMMARY_LABEL = r"^\s*(?:(?i:(?:grand |sub-?)?totals?)|.+ Total|Sum|Summe|Gesamt|Average)\s*:?\s*$"
SUMMARY_VALUES = r"^[^\p{L}]*\d[^\p{L}]*$"  # the other cells of a summary row, joined
CONLLU_NON_WORD = r"^\d+[-.]\d+\t"  # a multiword token or an empty node
QUOTED_CELL, ESCAPED_QUOTE = '^ *"(.*)" *$', r'["\\]"'  # of a line that is split by itself
SUMMARY_PROBLEM = f"it is a summary row (%s), not an observation. {SKIP_ADVICE}"


class FileGroup(NamedTuple):
    """The files that share a dialect."""

    dialect: Dialect
    files: list[str]
    names: list[str]  # the dialect's, in the letter case of the first file
    splits_by_line: bool  # each line is split by itself, as `csv_sniffing` does, and blank lines are kept

    @property
    def skips_first_record(self) -> bool:
        """True if the header is dropped by its position, because a value of the only column may equal it."""
        return not self.splits_by_line and len(self.names) == len(self.dialect.header_rows) == 1

    @property
    def last_named_index(self) -> int:
        return max(k for k, name in enumerate(self.names) if name)

    @property
    def field_count_problem(self) -> str:
        """The template of an error message, which takes "many" or "few", and the row's text."""
        return f"it has too %s fields for the header's {len(self.names)}: %s {SKIP_ADVICE}"

    def list_header_cells(self) -> list[list[str]]:
        """Returns the non-empty cells of the header and titles, which are matched by content anywhere in a file."""
        width = len(self.names)
        if self.skips_first_record or (self.splits_by_line and width == 1):
            return []
        return [[cell for cell in row[:width] if cell] for row in self.dialect.header_rows]


@dataclass(frozen=True)
class CsvPlan:
    groups: list[FileGroup]
    heads: SniffedFiles
    layout: LayoutOptions  # with the detected `blank_lines`
    by_position: bool  # the kind of a row depends on its position in the file
    skips_blank_lines: bool  # applies if `by_position`

    @property
    def dialect(self) -> Dialect:
        """The first file's dialect."""
        return self.groups[0].dialect

    @property
    def last_kept_kind(self) -> int:
        """Unless `by_position`, rows up to this kind are kept. In a series, an empty row is a missing step."""
        return EMPTY if csv_sniffing.is_series(self.layout) or len(self.dialect.names) == 1 else DATA

    @property
    def detected(self) -> dict[str, str | int]:
        field_count = None if self.dialect.header_rows else len(self.dialect.names)
        options = {"blank_lines": self.layout.blank_lines, "field_count": field_count}
        return {name: value for name, value in options.items() if value}

    def checks_summary_rows(self, group: FileGroup) -> bool:
        """Parsing an order column rejects a summary row anyway. With blank lines as separators, a label is a token."""
        return len(group.names) > 1 and self.layout.order in (None, OFF) and self.layout.blank_lines != "separator"

    def list_data_labels(self) -> list[str]:
        """Returns the labels such as Total that begin a full row above other data, and so are values (a company)."""
        row_pairs = pairwise(row for row in self.heads.head_rows if any(row))
        labels = [row[0] for row, next_row in row_pairs if all(row) and not re.match(SUMMARY_LABEL, next_row[0])]
        return [label for label in labels if re.fullmatch("(?i)total|sum|average", label)]

    def find_missing_columns(self) -> dict[str, str]:
        """Maps each column that not every file has to a file without it."""
        names = dict.fromkeys(name for group in self.groups for name in group.names if name)
        return {name: format_path(group.files[0]) for group in self.groups for name in names if name not in group.names}

    def build_head(self) -> pa.Table:
        dialect = self.dialect
        rows = [row for row in self.heads.head_rows if any(row) and tuple(row) not in dialect.header_rows][:HEAD_ROWS]
        padded = [[*row, *[""] * len(dialect.names)] for row in rows]
        columns = {name: [row[k] or None for row in padded] for k, name in enumerate(dialect.names) if name}
        return pa.table({name: pa.array(cells, pa.string()) for name, cells in columns.items()})


def _check_distinct_names(names: Sequence[str], file: str) -> None:
    if (duplicate := Counter(name.casefold() for name in names if name).most_common(1)[0])[1] > 1:
        raise InputError(
            f"The header of {format_path(file)} has {duplicate[0]!r} twice. Rename one, or give --header-line "
            "(0 for none)."
        )


def plan_csv(file_set: FileSet, hints: ReadHints, scanned_files: Collection[str]) -> CsvPlan:
    """Sniffs the files, which may differ in dialect, column order and letter case. See `sniff_files`."""
    layout, blank_lines = hints.layout, None
    heads = sniff_files(file_set, layout, scanned_files)
    first_dialect = next(iter(heads.files_by_dialect))
    if is_series := csv_sniffing.is_series(layout):
        blank_lines = layout.blank_lines or csv_sniffing.infer_blank_lines(
            first_dialect, heads.head_rows, hints.has_labels
        )
    has_empty_title = first_dialect.header_line > len(first_dialect.header_rows) and not heads.has_quotes
    has_one_column = len(first_dialect.names) == 1
    by_position = is_series and (blank_lines in ("separator", "missing") or has_one_column or has_empty_title)
    # Spark's CSV parser drops a row of tabs as a blank line, but in a series it is a missing step.
    keeps_tab_rows = is_series and not by_position and first_dialect.delimiter == "\t" and not heads.has_quotes
    by_position, skips_blank_lines = by_position or keeps_tab_rows, blank_lines == "ignore" or keeps_tab_rows
    canonical_names: dict[str, str] = {}
    groups = []
    for dialect, files in heads.files_by_dialect.items():
        _check_distinct_names(dialect.names, files[0])
        names = [canonical_names.setdefault(name.casefold(), name) for name in dialect.names]
        groups.append(FileGroup(dialect, files, names, splits_by_line=by_position or dialect.has_bare_quotes))
    return CsvPlan(
        groups, heads, layout.model_copy(update={"blank_lines": blank_lines}), by_position, skips_blank_lines
    )
