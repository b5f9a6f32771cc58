"""Parsed files as a table of the local engine."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_bw.data.block import compute_offsets
from spark_bw.engines.local.table import ArrowTable
from spark_bw.io.sequences import is_list
from spark_bw.io.sniffing import HEAD_STEPS
from spark_bw.io.table import HEAD_ROWS
from spark_bw.io.tokens import is_text
from spark_bw.kernels.memory_layout import Array


class ParsedBlock(NamedTuple):
    """Consecutive rows of one file."""

    columns: dict[str, pa.Array | pa.ChunkedArray]
    row_count: int
    problems: Mapping[int, str]  # an error message by the index of each malformed row
    line_numbers: Array | None = None  # in the file, unless every line is a row


@dataclass(kw_only=True)
class FileTable(ArrowTable):
    """`rows` has the columns that were parsed in advance. The others are loaded when they are first used."""

    head: pa.Table | None = None  # the first rows as sniffing read them, from which both engines resolve the layout
    lazy_types: Mapping[str, pa.DataType] = field(default_factory=dict)
    load_columns: Callable[[list[str]], Mapping[str, pa.ChunkedArray]] = lambda _: {}
    partition_values: Mapping[str, pa.Array] = field(default_factory=dict)  # for each file
    _loaded: dict[str, pa.ChunkedArray] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @staticmethod
    def from_blocks(
        source_type: str, blocks_by_file: Sequence[Sequence[ParsedBlock]], types: Mapping[str, pa.DataType]
    ) -> "FileTable":
        """Concatenates blocks. One that lacks a column of `types` gets nulls."""
        blocks = [block for file_blocks in blocks_by_file for block in file_blocks]
        tables = [
            pa.table(
                {name: block.columns[name] if name in block.columns else pa.nulls(block.row_count) for name in types}
            )
            for block in blocks
        ]
        rows = pa.concat_tables([pa.schema(types).empty_table(), *tables], promote_options="permissive")
        row_counts = [sum(block.row_count for block in file_blocks) for file_blocks in blocks_by_file]
        table = FileTable(rows=rows, source_type=source_type, file_offsets=compute_offsets(np.array(row_counts)))
        if any(block.problems for block in blocks):
            table.problems = pa.chunked_array(map(_build_problem_column, blocks), pa.string())
        if line_numbers := [block.line_numbers for block in blocks if block.line_numbers is not None]:
            table.line_numbers = np.concatenate(line_numbers)
        return table

    @property
    def row_count(self) -> int:
        return 0 if self.file_offsets is None else int(self.file_offsets[-1])

    @cached_property
    def types(self) -> dict[str, pa.DataType]:
        types = {field.name: field.type for field in self.rows.schema} | dict(self.lazy_types)
        return types | {name: values.type for name, values in self.partition_values.items()}

    def _load_missing_columns(self, names: Sequence[str]) -> None:
        """Loads several columns in one pass over the files."""
        with self._lock:
            missing = [name for name in dict.fromkeys(names) if name not in self._loaded]
            for name in self.partition_values.keys() & missing:
                file_indices = np.repeat(np.arange(len(self.files)), np.diff(np.asarray(self.file_offsets)))
                self._loaded[name] = pa.chunked_array([self.partition_values[name].take(file_indices)])
            if missing := [name for name in missing if name in self.lazy_types and name not in self._loaded]:
                self._loaded |= self.load_columns(missing)

    def read_column(self, name: str) -> pa.ChunkedArray:
        self._load_missing_columns([name])
        return self._loaded[name] if name in self._loaded else self.rows[name]

    def read_batch(self, projection: Mapping[str, str], rows: range) -> pa.RecordBatch:
        self._load_missing_columns(list(projection.values()))
        return super().read_batch(projection, rows)

    def read_head(self, names: Sequence[str]) -> pa.Table:
        if self.head is not None and set(names) <= set(self.head.column_names):
            return self.head.select(names)
        self._load_missing_columns(names)
        head = pa.table({name: _truncate_cells(self.read_column(name)[:HEAD_ROWS]) for name in names})
        try:
            head.validate(full=True)
        except pa.ArrowInvalid:  # the row parser names the row that is not UTF-8
            return head.schema.empty_table()
        return head


def _truncate_cells(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if is_list(cells.type):
        return pc.list_slice(cells, 0, HEAD_STEPS)
    try:
        return pc.utf8_slice_codeunits(cells, 0, 10 * HEAD_STEPS) if is_text(cells.type) else cells
    except pa.ArrowInvalid:  # not UTF-8, which the caller detects
        return cells


def _build_problem_column(block: ParsedBlock) -> pa.Array:
    if not block.problems:
        return pa.nulls(block.row_count, pa.string())
    return pa.array(map(block.problems.get, range(block.row_count)), pa.string())
