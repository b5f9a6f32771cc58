"""Splits blocks of a CSV file into cells, with the results of Spark's CSV parser.

Arrow parses a block of well-formed rows. It rejects a row with another field count, and reads stray quotes differently,
so a block with either is parsed by regular expressions.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from spark_bw.inference.threads import map_in_threads
from spark_bw.io import csv_sniffing
from spark_bw.io.files import csv_plan, quoting, text_blocks
from spark_bw.io.files.csv_plan import EXTRA_FIELD_COUNT, HAS_VALUE, CsvPlan, FileGroup
from spark_bw.io.files.local_files import LocalFileSet
from spark_bw.io.files.text_blocks import REPLACEMENT_CHARACTER, match_bytes, match_text
from spark_bw.io.row_parser import PADDING_CHARACTERS
from spark_bw.kernels.memory_layout import Array

_MAX_ARROW_BYTES = 1 << 30
_MANY_COLUMNS = 128
_BYTES_PER_COLUMN = 1 << 14  # of a block with many columns, because each column of each block has a fixed cost
_QUOTED_TEXT = {'"': '(?:[^"{0}]|"")*', "\\": r'(?:[^"\\{0}]|""|\\[^{0}\x00])*'}  # by the escape character


class CsvBlock(NamedTuple):
    data: memoryview
    is_regular: bool = True  # each quote is one that Arrow and Spark read alike
    is_multiline: bool = False  # a quoted field may contain line breaks


class Cells(NamedTuple):
    columns: list[pa.Array]  # for each field of the header
    problems: dict[int, str]  # an error message by the index of each malformed row
    is_blank: Array | None = None  # if blank lines are kept
    is_comment: Array | None = None


def get_first_bytes(cells: pa.Array) -> Array:
    """Returns each string's first byte; 0 for a null or an empty string."""
    _, offset_buffer, data = cells.buffers()
    if not (data and data.size):
        return np.zeros(len(cells), np.uint8)
    offsets: Array = np.frombuffer(offset_buffer, np.int32 if cells.type == pa.string() else np.int64)
    offsets = offsets[cells.offset :][: len(cells) + 1]
    first_bytes: Array = np.frombuffer(data, np.uint8).take(offsets[:-1], mode="clip") * (offsets[:-1] != offsets[1:])
    return first_bytes


@dataclass(frozen=True)
class CsvParser:
    file_set: LocalFileSet
    plan: CsvPlan
    group: FileGroup

    @property
    def _delimiter(self) -> str:
        return self.group.dialect.delimiter

    @cached_property
    def _spaces(self) -> str:
        """The characters that are dropped before a field."""
        return " \t".replace(self._delimiter, "")

    def _build_block_pattern(self, quoted_field: str, leading_spaces: str) -> str:
        """Returns an RE2 pattern for a whole block, each of whose fields is unquoted or matches `quoted_field`."""
        separators = rf"\x{{{ord(self._delimiter):x}}}\r\n" if self._delimiter.isascii() else r"\r\n"
        field = rf"{leading_spaces}(?:{quoted_field.replace('SEPARATORS', separators)}"
        field += rf'|[^"{self._spaces}{separators}][^{separators}]*|)'
        return rf"^{field}(?:[{separators}]{field})*$"

    def _classify_block(self, data: memoryview, is_multiline: bool = False) -> CsvBlock:
        line_breaks = "" if is_multiline else r"\r\n"
        text = _QUOTED_TEXT['"'].format(line_breaks) if self.group.dialect.escape == '"' else rf'[^"\\{line_breaks}]*'
        is_regular = b'"' not in bytes(data) or match_bytes(data, self._build_block_pattern(f'"{text}"', ""))
        return CsvBlock(data, is_regular, is_multiline)

    def split_file(self, data: bytes) -> list[CsvBlock]:
        """Divides a file's content into blocks of whole rows."""
        threads, column_bytes = self.file_set.threads, min(len(self.group.names) * _BYTES_PER_COLUMN, 64 << 20)
        views = text_blocks.split_blocks(data, column_bytes if len(self.group.names) > _MANY_COLUMNS else None)
        if self.group.splits_by_line or b'"' not in data:
            return list(map(CsvBlock, views))
        blocks = list(map_in_threads(self._classify_block, views, threads))
        delimiter = self.file_set.options.delimiter
        irregular_texts = (str(block.data, "utf-8", "replace") for block in blocks if not block.is_regular)
        if not (
            any(quoting.has_open_quote(text, delimiter) for text in irregular_texts)
            and quoting.has_quoted_line_break(data.decode(errors="replace"), delimiter)
        ):
            return blocks
        closed_field = f'"{_QUOTED_TEXT[self.group.dialect.escape].format("")}"(?:[^"SEPARATORS][^SEPARATORS]*)?'
        pattern = self._build_block_pattern(closed_field, f"[{self._spaces}]*")
        views = text_blocks.split_blocks(
            data.replace(b"\r\n", b"\n"),
            None if self._delimiter.isascii() else len(data),
            lambda view: match_bytes(view, pattern),
        )
        return list(map_in_threads(lambda view: self._classify_block(view, is_multiline=True), views, threads))

    def parse_block(self, block: CsvBlock) -> Cells:
        if self.group.splits_by_line:
            return self._parse_lines(block.data)
        if block.is_regular and self._delimiter.isascii() and len(block.data) < _MAX_ARROW_BYTES:
            with suppress(pa.ArrowInvalid):
                if (cells := self._parse_with_arrow(bytes(block.data), block.is_multiline)) is not None:
                    return cells
        return self._parse_with_patterns(block)

    def _parse_with_arrow(self, data: bytes, is_multiline: bool) -> Cells | None:
        """Returns None if `data` has U+FFFD or a line of white space. Raises ArrowInvalid for a malformed row."""
        is_ascii, names = data.isascii(), list(map(str, range(len(self.group.names))))
        if not (is_ascii or self.plan.heads.has_fffd) and REPLACEMENT_CHARACTER.encode() in data:
            return None
        table = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            csv.ParseOptions(delimiter=self._delimiter, newlines_in_values=is_multiline),
            csv.ConvertOptions(
                check_utf8=not is_ascii,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
        may_be_blank = (self._delimiter == "\t" or len(names) == 1) and (get_first_bytes(columns[0]) <= ord(" ")).any()
        if may_be_blank and match_bytes(data, r"(?:^|[\r\n])[ \t]+(?:[\r\n]|$)"):
            return None
        if b'"' not in data and any(space.encode() in data for space in self._spaces):
            columns = list(map(self._trim_leading_spaces, columns))
        return Cells(columns, {})

    def _trim_leading_spaces(self, cells: pa.Array) -> pa.Array:
        first_bytes = get_first_bytes(cells)
        if not ((first_bytes == ord(" ")) | (first_bytes == ord("\t"))).any():
            return cells
        trimmed = pc.ascii_ltrim(cells, self._spaces)
        return pc.if_else(pc.equal(trimmed, ""), None, trimmed)

    @cached_property
    def _field_pattern(self) -> re.Pattern[str]:
        """Matches a field and its delimiter. A quoted field with text after its closing quote keeps its quotes."""
        text, delimiter = _QUOTED_TEXT[self.group.dialect.escape].format("") + "+", re.escape(self._delimiter)
        spaces, rest = f"[{self._spaces}]*+", rf"[^{delimiter}\n]*"
        return re.compile(rf'{spaces}(?:"({text})(?:"{spaces}|\\?\Z)|("{text}"{rest}|{rest}))({delimiter}|\n|\Z)')

    def _split_record(self, text: str, begin: int) -> tuple[list[str], int]:
        """Returns the fields of the record at `begin`, and the position of the next record."""
        escaped = '"(")' if self.group.dialect.escape == '"' else r'\\(["\\])'
        fields: list[str] = []
        while match := self._field_pattern.match(text, begin):
            quoted, literal, separator = match.groups()
            if quoted is not None or literal.startswith('"'):
                literal = re.sub(escaped, r"\1", literal or quoted)
            fields.append(literal)
            begin = match.end()
            if separator != self._delimiter:
                break
        return fields, begin

    def _parse_with_patterns(self, block: CsvBlock) -> Cells:
        text = text_blocks.normalize_line_breaks(bytes(block.data)).decode(errors="replace")
        width, last_index, position = len(self.group.names), self.group.last_named_index, 0
        rows: list[list[str]] = []
        problems = {}
        while position < len(text):
            end = text.find("\n", position) + 1 or len(text) + 1
            line = text[position : end - 1]
            if '"' not in line:
                fields = [field.lstrip(self._spaces) for field in line.split(self._delimiter)]
            elif block.is_multiline:
                fields, end = self._split_record(text, position)
                line = text[position:end].removesuffix("\n")
            else:
                fields, _ = self._split_record(line, 0)
            position = end
            if not line.strip(" \t"):
                continue
            is_short = len(fields) <= last_index and line.count(self._delimiter) < last_index
            if len(fields) != width and (problem := self._describe_field_count(fields, is_short, line)):
                problems[len(rows)] = problem
            elif REPLACEMENT_CHARACTER in line and not self.plan.heads.has_fffd:
                problems[len(rows)] = self.file_set.describe_encoding_error()
            rows.append(fields[:width])
        columns = [pa.array([cell or None for cell in cells], pa.string()) for cells in zip_longest(*rows)]
        return Cells(columns + [pa.nulls(len(rows), pa.string())] * (width - len(columns)), problems)

    def _describe_field_count(self, fields: list[str], is_short: bool, line: str) -> str | None:
        is_long = bool("".join(fields[len(self.group.names) :][:EXTRA_FIELD_COUNT]).strip(PADDING_CHARACTERS))
        if not (is_long or (is_short and not self.plan.layout.wide)):
            return None
        return self.group.field_count_problem % ("many" if is_long else "few", line[: csv_plan.QUOTED_CHARACTERS])

    def _parse_lines(self, data: memoryview) -> Cells:
        """Splits each line by itself, as `csv_sniffing` does, and keeps blank lines."""
        lines, problems = text_blocks.split_lines(data, self.file_set)
        delimiter, width = self._delimiter, len(self.group.names)
        split = pc.split_pattern(lines, delimiter)
        offsets, cells = split.offsets.to_numpy().astype(np.int64), split.values
        starts, counts = offsets[:-1], np.diff(offsets)
        is_blank = ~match_text(lines, HAS_VALUE) & ((counts != width) | (width == 1))
        if (irregular := np.flatnonzero(counts != width)).size:
            pattern = re.compile(csv_sniffing.build_field_pattern(delimiter), re.ASCII)
            rows = [pattern.findall(delimiter + line) for line in lines.take(irregular).to_pylist()]
            resplit = pa.array(rows, pa.list_(cells.type))
            starts[irregular], counts[irregular] = len(cells) + resplit.offsets.to_numpy()[:-1], list(map(len, rows))
            cells = pa.concat_arrays([cells, resplit.values])
        if (is_quoted := get_first_bytes(cells) == ord('"')).any():
            is_quoted &= match_text(cells, csv_plan.QUOTED_CELL)
            inner = pc.replace_substring_regex(cells.filter(is_quoted), csv_plan.QUOTED_CELL, r"\1")
            unquoted = pc.replace_substring_regex(inner, csv_plan.ESCAPED_QUOTE, '"')
            cells = pc.replace_with_mask(cells, pa.array(is_quoted), unquoted)
        for row in np.flatnonzero((counts != width) & ~is_blank).tolist():
            fields = cells[starts[row] : starts[row] + counts[row]].to_pylist()
            if problem := self._describe_field_count(fields, len(fields) < width, lines[row].as_py()):
                problems.setdefault(row, problem)
        is_comment = np.zeros(len(lines), bool)
        if self.plan.layout.blank_lines == "separator":
            is_comment[list(problems)] = True
            is_comment &= get_first_bytes(lines) == ord("#")
            if width == csv_plan.CONLLU_FIELD_COUNT:
                is_comment |= match_text(lines, csv_plan.CONLLU_NON_WORD)
        columns = [cells.take(pa.array(starts + k, mask=counts <= k)) for k in range(width)]
        return Cells(columns, problems, is_blank, is_comment)
