"""Sniffing a CSV file's dialect, its header and the meaning of its blank lines, from its first lines."""

__lazy_modules__ = ["clevercsv"]

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import clevercsv
import pyarrow as pa

from spark_bw.errors import InputError
from spark_bw.io.number_parsing import is_mostly_numeric
from spark_bw.io.sniffing import HEAD_BYTES
from spark_bw.options import OFF, LayoutOptions, SavedLayout, SourceOptions

NO_DELIMITER = "\x1f"  # of a file with one column
SPACES, WIDE_SPACES = " ", "  "  # runs of white space; or only runs of two or more, where fields contain spaces
MIN_SEPARATORS = 3  # fewer blank lines than this may be accidental
MAX_HEADER_ROWS = 50  # the header is among this many non-empty rows
NumberedRows = list[tuple[int, list[str]]]  # each row's line number and cells; a blank line has no cells


class Dialect(NamedTuple):
    delimiter: str
    escape: str
    names: tuple[str, ...]  # "" where a column has none
    header_rows: tuple[tuple[str, ...], ...]  # the header and any title rows before it
    header_line: int = 0  # the number of lines before the data
    has_bare_quotes: bool = False  # a quote is a token, as in CoNLL, so a row is always one line


class _Candidate(NamedTuple):
    """The first lines of a file, as one delimiter splits them."""

    delimiter: str
    escape: str
    rows: NumberedRows
    has_bare_quotes: bool

    @property
    def nonempty_rows(self) -> list[list[str]]:
        return [row for _, row in self.rows if any(row)]


def build_field_pattern(delimiter: str) -> str:
    """Returns a regular expression, valid in Python and Java, for the fields of a line with `delimiter` prepended."""
    quoted = r'"(?:[^"\\]|""|\\.)*"'
    if delimiter in (SPACES, WIDE_SPACES):
        word = r"\S+(?: \S+)*" if delimiter == WIDE_SPACES else r"\S+"
        return rf"({quoted}(?=\s|$)|{word})"
    separator = re.escape(delimiter)
    return rf"{separator}({quoted}(?={separator}|$)|[^{separator}]*)"


def _count_fields(rows: Iterable[Sequence[str]]) -> list[int]:
    """Returns the field count of each row that is not a comment."""
    return [len(row) for row in rows if row and not row[0].startswith("#")]


def _split_lines(lines: Sequence[str], delimiter: str, escape: str) -> _Candidate:
    """Splits each line at every delimiter if that gives the most frequent field count, or else outside quotes."""
    pattern = re.compile(build_field_pattern(delimiter))
    quote_aware_rows = [pattern.findall(delimiter + line) if line.strip() else [] for line in lines]
    field_count = Counter(_count_fields(quote_aware_rows) or [1]).most_common(1)[0][0]
    rows = []
    for line_number, (line, quote_aware_row) in enumerate(zip(lines, quote_aware_rows, strict=True), 1):
        plain_row = line.split(delimiter) if line.strip() else []
        row = plain_row if len(plain_row) == field_count else quote_aware_row
        rows.append((line_number, [re.sub(r'^"(.*)"$', r"\1", cell.strip()) for cell in row]))
    return _Candidate(delimiter, escape, rows, has_bare_quotes=True)


def _split_csv(head: str, delimiter: str, escape: str) -> _Candidate:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * HEAD_BYTES))
    escapechar = None if escape == '"' else escape
    reader = csv.reader(io.StringIO(head, ""), delimiter=delimiter, escapechar=escapechar, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    return _Candidate(delimiter, escape, rows, has_bare_quotes=False)


@lru_cache(maxsize=64)
def _sniff_delimiter_and_escape(sample: str, requested_delimiter: str | None) -> tuple[str, str]:
    dialect = None
    with suppress(clevercsv.exceptions.Error):
        dialect = clevercsv.Detector().detect(sample, delimiters=list(requested_delimiter or ",;\t|"))
    escape = "\\" if dialect and dialect.escapechar == "\\" and '\\"' in sample else '"'
    return requested_delimiter or (dialect and dialect.delimiter) or NO_DELIMITER, escape


def _count_requested_names(rows: Sequence[Sequence[str]], layout: LayoutOptions) -> list[int]:
    """Returns, for each row that could be the header, how many of its cells are column names in the options."""
    expressions = [*layout.id, *layout.value, layout.order or "", layout.sequence or "", layout.wide or ""]
    expressions += [expression.rpartition(":")[0] for expression in expressions]  # without the family
    expressions += [name for expression in expressions for name in re.split(r",|\.\.", expression)]
    names = {name.strip().casefold() for name in expressions} - {""}
    return [len({cell.casefold() for cell in row} & names) for row in rows[:MAX_HEADER_ROWS]]


def _measure_regularity(candidate: _Candidate) -> float:
    """Returns the fraction of the rows after the first that have the most frequent field count, if that is above 1."""
    field_counts = _count_fields(candidate.nonempty_rows)
    field_count, row_count = Counter(field_counts[1:] or field_counts or [0]).most_common(1)[0]
    return row_count / max(len(field_counts) - 1, 1) * (field_count > 1)


def _sniff_rows(head: str, options: SourceOptions, layout: LayoutOptions) -> _Candidate:
    """Splits `head` with the delimiter that CleverCSV detects, or with white space if that matches `layout` better."""
    requested = {"\\t": "\t", "tab": "\t", "space": SPACES}.get(options.delimiter or "", options.delimiter)
    if requested and len(requested) != 1:
        raise InputError(f"--delimiter takes one character, or the word tab or space, not {requested!r}.")
    lines = re.split(r"\r\n|\r|\n", re.sub(r"(\r\n|\r|\n)\Z", "", head))
    sample = "\n".join(line for line in lines[: 30 + (options.header_line or 0)] if line.strip())
    delimiter, escape = _sniff_delimiter_and_escape(sample, requested)

    def score_candidate(candidate: _Candidate) -> tuple[int, float, bool]:
        """Returns the number of requested names in the header, the regularity, and whether it is as long as a row."""
        rows = candidate.nonempty_rows
        name_counts = [0] if options.header_line == 0 or not rows else _count_requested_names(rows, layout)
        rows = rows[name_counts.index(max(name_counts)) :]
        field_counts = _count_fields(rows) if options.header_line == 0 else list(map(len, rows))
        row_fraction = len(candidate.rows) / len(lines) if candidate.delimiter == "\t" else 1  # bare quotes join lines
        return max(name_counts), _measure_regularity(candidate) * row_fraction, len(set(field_counts[:2])) == 1

    candidates = []
    if requested != SPACES:
        candidates.append(detected := _split_csv(head, delimiter, escape))
        if not (layout.value or layout.wide) or (delimiter in ",;|" and all(score_candidate(detected)[:2])):
            return detected
    for whitespace in ("\t", SPACES, WIDE_SPACES):
        is_possible = requested in (None, whitespace[0]) and whitespace in sample
        if is_possible and _measure_regularity(candidate := _split_lines(lines, whitespace, escape)) > 0.8:
            candidates.append(candidate)
    return max(candidates or [_split_lines(lines, SPACES, escape)], key=score_candidate)


def _has_row_names(header: Sequence[str], rows: Sequence[Sequence[str]], delimiter: str) -> bool:
    """Returns whether each row begins with a name that the header has no field for, as R writes it."""
    if not rows or any(len(row) != len(header) + 1 for row in rows) or not any(row[-1] for row in rows):
        return False
    is_split_value = delimiter == "," and len(header) == 1  # by a decimal comma
    is_split_value |= delimiter == SPACES and all(re.match(r"\d\d?:\d\d", row[1]) for row in rows)  # a date and a time
    return len({row[0] for row in rows}) == len(rows) and not is_split_value


def _sniff_header_index(rows: Sequence[Sequence[str]], layout: LayoutOptions) -> int:
    """Returns the index of the row that names the most requested columns, or else of the first nearly full row."""
    if max(name_counts := _count_requested_names(rows, layout)):
        return name_counts.index(max(name_counts))
    cell_counts = [sum(map(bool, row)) for row in rows[:MAX_HEADER_ROWS]]
    min_cell_count = max(sorted(cell_counts)[len(cell_counts) // 2] - 1, min(max(cell_counts), 2))
    return next(index for index, count in enumerate(cell_counts) if count >= min_cell_count)


def sniff_dialect(head: str, options: SourceOptions, layout: LayoutOptions) -> tuple[Dialect, list[list[str]]]:
    """Returns the dialect of a file that begins with `head`, and the rows after its header."""
    candidate = _sniff_rows(head, options, layout)
    if not (rows := candidate.nonempty_rows):
        raise InputError(f"A CSV file has only empty cells, so it has no header and no data. It begins {head[:40]!r}.")
    line_numbers = [line_number for line_number, row in candidate.rows if any(row)]
    if options.header_line == 0:
        index, header_line = -1, 0
        names = tuple(f"c{k + 1}" for k in range(max(_count_fields(rows) or map(len, rows))))
    else:
        if options.header_line:
            index = min(sum(line_number < options.header_line for line_number in line_numbers), len(rows) - 1)
        else:
            index = _sniff_header_index(rows, layout)
        header_line = line_numbers[index]
        names = ("",) * _has_row_names(rows[index], rows[index + 1 :], candidate.delimiter) + tuple(rows[index])
    header_rows = tuple(map(tuple, rows[: index + 1]))
    dialect = Dialect(candidate.delimiter, candidate.escape, names, header_rows, header_line, candidate.has_bare_quotes)
    return dialect, [row for line_number, row in candidate.rows if line_number > header_line]


def lacks_header(head: str, options: SourceOptions, saved: SavedLayout) -> bool:
    """Returns whether a file has the field count of a model's headerless training data, and no header either."""
    if not saved.field_count or options.header_line is not None or not head.strip():
        return False
    rows = _sniff_rows(head, options.model_copy(update={"header_line": 0}), saved).nonempty_rows
    field_counts = set(_count_fields(rows))
    return (
        max(field_counts, default=0) == saved.field_count
        and (len(field_counts) == 1 or bool(saved.wide))
        and not any(_count_requested_names(rows, saved))
    )


def is_series(layout: LayoutOptions) -> bool:
    """Returns whether the rows are events that only their position in the file orders and groups."""
    return bool(layout.value) and layout.id in ((), (OFF,)) and layout.order in (None, OFF)


def infer_blank_lines(dialect: Dialect, rows: Sequence[Sequence[str]], has_labels: bool) -> str | None:
    """Returns the value of --blank-lines that the first `rows` of a series imply; None if they have no blank line."""
    run_lengths = [len(list(run)) for has_cells, run in groupby(rows, key=bool) if has_cells]
    if len(run_lengths) < 2:
        return None
    has_text = not is_mostly_numeric(pa.array([row[0] for row in rows if any(row)], pa.string()))
    is_frequent = len(run_lengths) > MIN_SEPARATORS
    if len(dialect.names) == 1 and not has_text:
        return "missing"
    if max(run_lengths) == 1 and is_frequent:  # every line is followed by a blank one
        return "ignore"
    is_conll = has_text and dialect.delimiter.isspace() and (is_frequent or not dialect.header_rows)
    if len(dialect.names) > 1 and (has_labels or is_conll):
        return "separator"
    if len(dialect.names) == 1 or is_frequent:
        raise InputError(
            "The file has blank lines among its events. Give --blank-lines separator if each ends a sequence, "
            "--blank-lines missing if each is a missing step, or --blank-lines ignore."
        )
    return "ignore"
