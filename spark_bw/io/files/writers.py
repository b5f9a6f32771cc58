"""Writes batches of results to a stream, in the formats that Spark writes."""

__lazy_modules__ = ["pyarrow.parquet"]

from collections.abc import Iterable
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.parquet import ParquetWriter

from spark_bw.inference.threads import map_in_threads
from spark_bw.io.files import cell_formatting
from spark_bw.io.files.cell_formatting import TEXT, WHITE_SPACE, format_csv_cells, format_scalars, join_text
from spark_bw.io.files.output_formats import BED_COLUMNS, DELIMITERS
from spark_bw.io.tokens import get_text_buffer

_SLICE_ROWS = 1 << 15


def _format_lines(batch: pa.RecordBatch, format_name: str, token_separator: str) -> pa.Buffer:
    if delimiter := DELIMITERS.get(format_name):
        lines = join_text(*(format_csv_cells(cells, delimiter) for cells in batch.columns), separator=delimiter)
    elif format_name == "bed":
        fields = (pc.replace_substring_regex(format_scalars(batch[name]), WHITE_SPACE, "_") for name in BED_COLUMNS)
        lines = join_text(*(text.fill_null(".") for text in fields), separator="\t")
    elif format_name == "text":
        lines = cell_formatting.join_items(batch["sequence"], format_scalars, token_separator)
    else:
        lines = cell_formatting.format_json(batch.to_struct_array())
    return get_text_buffer(join_text(lines, "\n"))


def write_text(
    result: pa.RecordBatchReader, stream: BinaryIO, format_name: str, token_separator: str, threads: int | None
) -> None:
    """Writes a line for each row. `token_separator` joins the symbols of a sequence in the format `text`."""
    if delimiter := DELIMITERS.get(format_name):
        header = format_csv_cells(pa.array(result.schema.names, TEXT), delimiter).to_pylist()
        stream.write(f"{delimiter.join(header)}\n".encode())
    for batch in result:
        slices = [batch[begin : begin + _SLICE_ROWS] for begin in range(0, len(batch), _SLICE_ROWS)]
        for lines in map_in_threads(lambda rows: _format_lines(rows, format_name, token_separator), slices, threads):
            stream.write(lines)


def _convert_columns(columns: Iterable[pa.Array]) -> list[pa.Array]:
    """Spark cannot read nanosecond timestamps."""
    return [cell_formatting.truncate_timestamps(c) if pa.types.is_timestamp(c.type) else c for c in columns]


def write_parquet(result: pa.RecordBatchReader, stream: BinaryIO) -> None:
    names = result.schema.names
    schema = pa.record_batch(_convert_columns(pa.nulls(0, dtype) for dtype in result.schema.types), names).schema
    encoded = [field.name for field in schema if not pa.types.is_floating(field.type)]  # probabilities seldom repeat
    with ParquetWriter(stream, schema, use_dictionary=encoded, store_schema=False) as writer:
        for batch in filter(len, result):
            writer.write_batch(pa.record_batch(_convert_columns(batch.columns), schema=schema))
