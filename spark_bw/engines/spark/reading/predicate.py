"""Applies --where to a table that was parsed from text files."""

from dataclasses import replace

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql.types import StringType

from spark_bw.engines.spark.reading.table import PROBLEM, SparkTable, quote_column
from spark_bw.errors import InputError
from spark_bw.io import number_parsing
from spark_bw.io.number_parsing import NumberFormat
from spark_bw.io.row_parser import PADDING_CHARACTERS, SKIP_ADVICE


def _find_decimal_mark(table: SparkTable, name: str, decimal_mark: str | None) -> str | None:
    """Returns the decimal mark of a numeric column. Text, zero-padded codes and long ids get None."""
    head = table.read_head([name]).column(0).combine_chunks()
    if not number_parsing.is_mostly_numeric(head) or number_parsing.match_pattern(head, r"^(0\d+|\d{16,})$").any():
        return None
    if decimal_mark := decimal_mark or number_parsing.infer_decimal_mark(head):
        return decimal_mark
    if (ambiguous := NumberFormat(None, table.delimiter == ";").normalize_text(head).ambiguous).any():
        raise InputError(
            f"Column {name!r} has {head.filter(ambiguous)[0].as_py()!r}, {number_parsing.AMBIGUOUS_NUMBER_MESSAGE}"
        )
    return "."


def _parse_number(name: str, cell: Column, decimal_mark: str) -> tuple[Column, Column]:
    """Returns a CSV cell as a double, and an error message if the cell is neither a number nor missing."""
    is_number = cell.rlike(number_parsing.build_number_pattern(decimal_mark))
    separators = ("," if decimal_mark == "." else ".") + number_parsing.GROUP_SEPARATORS
    digits = F.translate(cell, f"{decimal_mark}−{separators}", ".-")
    message = F.concat(F.lit(f"column {name!r} has '"), cell, F.lit(f"', which is not a finite number. {SKIP_ADVICE}"))
    is_invalid = ~is_number & ~F.lower(cell).isin(*number_parsing.MISSING_MARKERS)
    return F.when(is_number, digits.cast("double")), F.when(is_invalid, message)


def filter_table(table: SparkTable, where: str, decimal_mark: str | None) -> SparkTable:
    """Keeps the rows that satisfy `where`, and the malformed ones, which the row parser reports.

    The predicate sees CSV cells trimmed, and as numbers in a numeric column. The result has the original cells.
    """
    referenced = [name for name in table.columns if name.casefold() in where.casefold().replace("``", "`")]
    names = [name for name in referenced if table.delimiter and table.spark_types[name] == StringType()]
    cells = {name: F.nullif(F.btrim(quote_column(name), F.lit(PADDING_CHARACTERS)), F.lit("")) for name in names}
    has_problems = PROBLEM in table.frame.columns
    problems = [F.col(PROBLEM) if has_problems else F.lit(None).cast("string")]
    for name in names:
        if column_mark := _find_decimal_mark(table, name, decimal_mark):
            cells[name], problem = _parse_number(name, cells[name], column_mark)
            problems.append(problem)
    originals = {f"_bw_text{k}": quote_column(name) for k, name in enumerate(names)}
    frame = table.frame.withColumns(originals | cells | {PROBLEM: F.coalesce(*problems)})
    frame = frame.where(F.col(PROBLEM).isNotNull() | F.expr(where))
    if names:
        frame = frame.withColumns({name: F.col(alias) for name, alias in zip(names, originals, strict=True)})
    frame = frame if has_problems else frame.drop(PROBLEM)
    return replace(table, frame=frame, unfiltered=table.unfiltered or table.frame)
