"""Formats results as CSV cells, escaping text that a spreadsheet would evaluate as a formula."""

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_bw.engines.spark.reading.table import list_public_fields, quote_column
from spark_bw.io.files.cell_formatting import AMBIGUOUS_ITEM, FORMULA, NOT_A_FORMULA, TEXT, escape_formulas


def _format_cell(field: T.StructField) -> Column:
    """Returns a scalar column. A list becomes its space-separated items, or JSON if that would be ambiguous."""
    cell, dtype = quote_column(field.name), field.dataType
    if isinstance(dtype, T.ArrayType) and isinstance(dtype.elementType, T.AtomicType):
        items = cell.cast("array<string>")
        is_ambiguous = F.exists(items, lambda item: item.isNull() | item.rlike(AMBIGUOUS_ITEM))
        return F.when(is_ambiguous, F.to_json(cell)).otherwise(F.array_join(items, " "))
    if isinstance(dtype, T.ArrayType | T.MapType | T.StructType):
        return F.to_json(cell)
    return F.hex(cell) if dtype == T.BinaryType() else cell


def build_csv_cells(frame: DataFrame) -> list[tuple[str, Column]]:
    """Returns each column's header and cells. Text that looks like a formula gets a leading apostrophe."""
    fields, cells = list_public_fields(frame), []
    for field in fields:
        cell = _format_cell(field)
        if isinstance(field.dataType, T.StringType | T.ArrayType):
            cell = F.when(cell.rlike(FORMULA) & ~cell.rlike(NOT_A_FORMULA), F.concat(F.lit("'"), cell)).otherwise(cell)
        cells.append(cell)
    headers = escape_formulas(pa.array([field.name for field in fields], TEXT)).to_pylist()
    return list(zip(headers, cells, strict=True))
