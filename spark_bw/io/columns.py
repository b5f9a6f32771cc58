"""Looking up a table's columns by the names that options give."""

from collections.abc import Sequence

from spark_bw.emissions.registry import get_family, is_family
from spark_bw.errors import InputError, suggest_names


def find_column(name: str, columns: Sequence[str]) -> str | None:
    """Returns the column with exactly this name, or else the only one that differs in case or surrounding spaces."""
    if name in columns:
        return name
    matches = [column for column in columns if column.strip().casefold() == name.strip().casefold()]
    return matches[0] if len(matches) == 1 else None


def require_column(name: str, columns: Sequence[str], advice: str = "") -> str:
    """Returns the result of `find_column`, or raises an InputError that ends with `advice`."""
    if (column := find_column(name, columns)) is None:
        raise InputError(f"The input has no column {name!r}. {suggest_names(name, columns)}{advice}")
    return column


def expand_columns(expression: str, columns: Sequence[str], advice: str = "") -> list[str]:
    """Returns the columns of `a`, `a,b` or `first..last`. A range runs from `first` to `last` in either direction."""
    if (column := find_column(expression, columns)) is not None:
        return [column]
    if "," in expression:
        return [name for part in expression.split(",") for name in expand_columns(part, columns, advice)]
    if ".." not in expression:
        return [require_column(expression, columns, advice)]
    first, last = (columns.index(require_column(end, columns, advice)) for end in expression.split("..", 1))
    return list(columns[first : last + 1] if first <= last else reversed(columns[last : first + 1]))


def parse_value(expression: str, columns: Sequence[str]) -> tuple[list[str], str | None]:
    """Returns the columns and the family of one --value. A column name may contain a colon."""
    prefix, _, family = expression.rpartition(":")
    if prefix and find_column(expression, columns) is None and (is_family(family) or find_column(prefix, columns)):
        get_family(family)  # raises InputError for an unknown family
        return expand_columns(prefix, columns), family
    return expand_columns(expression, columns), None
