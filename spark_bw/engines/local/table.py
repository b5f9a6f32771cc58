"""A table whose rows are all in this process's memory: parsed files, or a caller's table."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_bw.errors import InputError, SequenceError
from spark_bw.inference.threads import map_in_threads
from spark_bw.io.assembly import combine_chunks
from spark_bw.io.results import InputRow, ResultPlan
from spark_bw.io.sniffing import format_path
from spark_bw.io.source import DerivedColumn
from spark_bw.io.table import HEAD_ROWS, PROBLEM, ROW_INDEX, Batches, Result, Table
from spark_bw.kernels.memory_layout import Array

BATCH_ROWS = 1 << 17
ResultBatch = tuple[dict[InputRow, pa.Array], list[pa.Array]]  # each row's input rows, and the computed columns


def _format_ids(values: pa.Array) -> pa.Array:
    """Returns the text that Spark's cast gives."""
    text = values.cast(pa.large_string())
    if pa.types.is_timestamp(values.type):
        text = pc.replace_substring_regex(text, r"(?:\.0+|(\.\d*[1-9])0*)?(?:Z|[+-]\d{4})?$", r"\1", max_replacements=1)
    return pc.replace_substring_regex(text, r"^(-?\d+)$", r"\1.0") if pa.types.is_floating(values.type) else text


@dataclass(kw_only=True)
class LocalTable(Table):
    """ROW_INDEX is a row's position in the table."""

    problems: pa.Array | pa.ChunkedArray | None = None  # for each row: a message if it is malformed, or null
    file_offsets: Array | None = None  # each file's first row, and then the row count
    line_numbers: Array | None = None  # for each row, unless they count from 1 in each file
    sections: Array | None = None  # for each row, if blank lines separate sequences
    threads: int | None = None

    @property
    @abstractmethod
    def row_count(self) -> int: ...

    @abstractmethod
    def read_column(self, name: str) -> pa.ChunkedArray:
        """Returns all the cells of a column, with the type that `types` gives."""

    @abstractmethod
    def build_result(self, plan: ResultPlan[Result], batches: Iterator[ResultBatch]) -> object:
        """Returns the result that the caller of an inference method gets."""

    def list_portable_columns(self) -> list[str]:
        """Returns the columns that a result may keep by default."""
        return self.columns

    def read_head(self, names: Sequence[str]) -> pa.Table:
        return pa.table({name: self.read_column(name)[:HEAD_ROWS] for name in names})

    def read_batch(self, projection: Mapping[str, str], rows: range) -> pa.RecordBatch:
        """Returns consecutive rows as a row parser's batch."""
        columns = {alias: self.read_column(name) for alias, name in projection.items()}
        if self.problems is not None:
            columns[PROBLEM] = pa.chunked_array(self.problems if hasattr(self.problems, "chunks") else [self.problems])
        arrays = [combine_chunks(column[rows.start : rows.stop]) for column in columns.values()]
        return pa.record_batch([*arrays, np.arange(rows.start, rows.stop)], [*columns, ROW_INDEX])

    def split_rows(self) -> list[range]:
        """Returns ranges of up to BATCH_ROWS rows."""
        return [range(self.row_count)[begin : begin + BATCH_ROWS] for begin in range(0, self.row_count, BATCH_ROWS)]

    def scan_partitions(self, projection: Mapping[str, str], function: Callable[[Batches], Result]) -> list[Result]:
        def scan_rows(rows: range) -> Result:
            return function(iter([self.read_batch(projection, rows)]))

        with self.translate_errors():
            return list(map_in_threads(scan_rows, self.split_rows(), self.threads))

    def derive_column(self, column: DerivedColumn, row_indices: Array) -> pa.Array:
        """Returns the values of `column` in these rows."""
        offsets = np.zeros(1, np.int64) if self.file_offsets is None else np.asarray(self.file_offsets)
        match column:
            case DerivedColumn.JOINED_ID:
                ids = [_format_ids(self.take_cells(name, row_indices)) for name in self.ids]
                separator, empty = pa.scalar("/", pa.large_string()), pa.scalar("", pa.large_string())
                # Arrow drops a row whose parts are all skipped, so each row begins with an empty part.
                joined = pc.binary_join_element_wise(empty, *ids, separator, null_handling="skip")
                return pc.utf8_replace_slice(joined, 0, 1, "").cast(pa.string())
            case DerivedColumn.ZERO:
                return pa.array(np.zeros(len(row_indices), np.int32))
            case DerivedColumn.SECTION if self.sections is not None:
                return pa.array(self.sections[row_indices], pa.int64())
            case DerivedColumn.LINE if self.line_numbers is not None:
                return pa.array(self.line_numbers[row_indices], pa.int64())
        file_indices = np.searchsorted(offsets[1:-1], row_indices, "right")
        if column is DerivedColumn.FILE_PATH:
            return pa.array(list(map(format_path, self.files))).take(file_indices)
        is_line = column is DerivedColumn.LINE
        return pa.array(row_indices - offsets[file_indices] + bool(self.files) if is_line else file_indices)

    @cached_property
    def _combine_column(self) -> Callable[[str], pa.Array]:
        """Caches contiguous columns, because `take` concatenates a column's chunks on each call."""
        return cache(lambda name: combine_chunks(self.read_column(name)))

    def take_cells(self, column: str | DerivedColumn, row_indices: Array | pa.Array) -> pa.Array:
        """Returns the values of `column` in these rows. Only the user's columns take null indices."""
        if isinstance(column, DerivedColumn):
            return self.derive_column(column, np.asarray(row_indices))
        return self._combine_column(column).take(row_indices)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Replaces an error's row index with its file, line and ids."""
        try:
            yield
        except SequenceError as error:
            row = np.array([error.row_index])
            file_index = self.derive_column(DerivedColumn.FILE_INDEX, row)[0].as_py()
            line = self.derive_column(DerivedColumn.LINE, row)[0].as_py() + (not self.files)
            ids = [_format_ids(self.take_cells(name, row)).cast(pa.large_binary())[0].as_py() for name in self.ids]
            id_values = [None if data is None else data.decode(errors="replace") for data in ids]
            raise InputError(f"In {self.describe_location(file_index, line, id_values)}: {error.problem}") from None


@dataclass(kw_only=True)
class ArrowTable(LocalTable):
    """Parsed files. The result of a query is a lazy reader of batches."""

    rows: pa.Table

    @property
    def row_count(self) -> int:
        return len(self.rows)

    @cached_property
    def types(self) -> dict[str, pa.DataType]:
        return {field.name: field.type for field in self.rows.schema}

    def read_column(self, name: str) -> pa.ChunkedArray:
        return self.rows[name]

    def build_result(self, plan: ResultPlan[Result], batches: Iterator[ResultBatch]) -> pa.RecordBatchReader:
        no_rows = np.empty(0, np.int64)
        types = {name: self.take_cells(column, no_rows).type for name, (column, _) in plan.copied.items()}
        schema = pa.schema(types | plan.computed | ({"version": pa.string()} if plan.version else {}))

        def build_batch(batch: ResultBatch) -> pa.RecordBatch:
            input_rows, computed = batch
            copied = [self.take_cells(column, input_rows[row]) for column, row in plan.copied.values()]
            version = [pa.repeat(plan.version, len(computed[0]))] if plan.version else []
            return pa.record_batch([*copied, *computed, *version], schema=schema)

        return pa.RecordBatchReader.from_batches(schema, map(build_batch, batches))
