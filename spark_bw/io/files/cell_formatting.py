"""Formats Arrow arrays as the CSV cells and JSON values that Spark writes, with no Python loop per cell."""

import base64
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_bw.io.files.text_blocks import match_text
from spark_bw.io.sequences import is_list
from spark_bw.io.tokens import is_text
from spark_bw.kernels.memory_layout import Array

# These patterns are valid in Java and in RE2.
WHITE_SPACE = r"[ \t\n\x0b\f\r]"  # \s has the vertical tab in Java, but not in RE2
FORMULA = rf"^{WHITE_SPACE}*[=+\-@\t\r]"  # a spreadsheet evaluates such text
NOT_A_FORMULA = r"^[+-]?[\d.]*([eE][+-]?\d+)?\z"  # unless it is a signed number or a bare sign
AMBIGUOUS_ITEM = f"^$|{WHITE_SPACE}"  # in a list whose items are separated by spaces
TEXT = pa.large_string()
_EXPONENTS = np.arange(-324, 309)


def join_text(*parts: pa.Array | str, separator: str = "", skips_nulls: bool = False) -> pa.Array:
    """Concatenates the parts of each row. A null part makes the result null, unless it is skipped."""
    arrays = [pa.scalar(part, TEXT) if isinstance(part, str) else part for part in (*parts, separator)]
    return pc.binary_join_element_wise(*arrays, null_handling="skip" if skips_nulls else "emit_null")


def _transform_where(text: pa.Array, mask: Array, function: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Applies `function` only to the cells that `mask` selects."""
    return pc.replace_with_mask(text, pa.array(mask), function(text.filter(mask))) if mask.any() else text


def _map_cells(cells: pa.Array, function: Callable[[Any], str]) -> pa.Array:
    """Formats the cells of a rare type in Python."""
    return pa.array([None if cell is None else function(cell) for cell in cells.to_pylist()], TEXT)


def _format_scientific(text: pa.Array, values: Array) -> pa.Array:
    """Converts Arrow's text of nonzero finite `values` to Java's, such as 1.5E-7."""
    mantissas = pc.list_element(pc.split_pattern(text, "e"), 0)
    digits = pc.ascii_trim(pc.replace_substring(mantissas, ".", ""), "-0")
    fraction = pc.utf8_slice_codeunits(digits, 1, 20)
    with np.errstate(over="ignore"):
        powers = np.char.add("1e", _EXPONENTS.astype(str)).astype(np.float64).astype(values.dtype)
    exponents = pa.array(_EXPONENTS[np.searchsorted(powers, abs(values), "right") - 1]).cast(TEXT)
    sign = pa.array(["", "-"], TEXT).take((values < 0).astype(np.int8))
    return join_text(sign, pc.utf8_slice_codeunits(digits, 0, 1), ".", pc.ascii_rpad(fraction, 1, "0"), "E", exponents)


def _format_floats(cells: pa.Array) -> pa.Array:
    """Returns the text of Java's Double.toString: the shortest that identifies the number, and never an integer."""
    text, values = cells.cast(TEXT), np.asarray(cells.fill_null(0.5))
    is_finite, magnitudes = np.isfinite(values), abs(values)
    is_plain = ((magnitudes >= 1e-3) & (magnitudes < 1e7)) | (values == 0)
    is_scientific = is_finite & ~is_plain
    text = _transform_where(text, is_plain & (values == np.floor(values)), lambda part: join_text(part, ".0"))
    text = _transform_where(text, is_scientific, lambda part: _format_scientific(part, values[is_scientific]))
    text = _transform_where(text, np.isinf(values), lambda part: pc.replace_substring(part, "inf", "Infinity"))
    return _transform_where(text, np.isnan(values), lambda part: pa.repeat(pa.scalar("NaN", TEXT), len(part)))


def truncate_timestamps(cells: pa.Array, unit: str = "us") -> pa.Array:
    """Rounds timestamps down to `unit`, which is ms or us."""
    timestamps = cells.cast(pa.timestamp(cells.type.unit))
    floored = pc.floor_temporal(timestamps, unit={"ms": "millisecond", "us": "microsecond"}[unit])
    return floored.cast(pa.timestamp(unit, cells.type.tz))


def format_scalars(cells: pa.Array, zoned_unit: str = "us") -> pa.Array:
    """Formats an array that is not nested. A timestamp with a time zone gets the precision `zoned_unit`, in UTC."""
    dtype = cells.type
    if pa.types.is_floating(dtype):
        return _format_floats(cells)
    if pa.types.is_timestamp(dtype):
        unit = zoned_unit if dtype.tz else "ms"
        text = pc.replace_substring(truncate_timestamps(cells, unit).cast(pa.timestamp(unit)).cast(TEXT), " ", "T")
        return join_text(text, "Z") if dtype.tz else text
    if _is_binary(dtype):
        return _map_cells(cells, lambda data: data.hex().upper())
    return cells.cast(TEXT)


def _is_binary(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_binary(dtype) or pa.types.is_large_binary(dtype) or pa.types.is_fixed_size_binary(dtype))


def join_items(lists: pa.Array, format_items: Callable[[pa.Array], pa.Array], separator: str) -> pa.Array:
    """Joins the formatted items of each list. A list with a null among those gives null."""
    offsets = lists.offsets.to_numpy().astype(np.int64)
    items = format_items(lists.values[int(offsets[0]) : int(offsets[-1])])
    text_lists = pa.LargeListArray.from_arrays(offsets - offsets[0], items, mask=lists.is_null())
    return pc.binary_join(text_lists, pa.scalar(separator, TEXT))


def _quote_json(text: pa.Array) -> pa.Array:
    def escape_text(part: pa.Array) -> pa.Array:
        return _map_cells(part, lambda cell: json.dumps(cell, ensure_ascii=False)[1:-1])

    return join_text('"', _transform_where(text, match_text(text, r'["\\\x00-\x1f]'), escape_text), '"')


def format_json(cells: pa.Array, keeps_null_fields: bool = True) -> pa.Array:
    """Returns each cell as JSON text, or null."""

    def format_values(values: pa.Array) -> pa.Array:
        return format_json(values, keeps_null_fields).fill_null("null")

    def format_entries(entries: pa.Array) -> pa.Array:
        return join_text(_quote_json(format_scalars(entries.field(0))), ":", format_values(entries.field(1)))

    dtype = cells.type
    if pa.types.is_map(dtype):
        return join_text("{", join_items(cells, format_entries, ","), "}")
    if is_list(dtype):
        return join_text("[", join_items(cells, format_values, ","), "]")
    if pa.types.is_struct(dtype):
        members = [
            join_text(
                f",{json.dumps(field.name, ensure_ascii=False)}:", text.fill_null("null") if keeps_null_fields else text
            )
            for field, text in zip(
                dtype, (format_json(child, keeps_null_fields) for child in cells.flatten()), strict=True
            )
        ]
        joined = join_text(pa.repeat(pa.scalar("", TEXT), len(cells)), *members, "}", skips_nulls=True)
        return pc.if_else(cells.is_valid(), join_text("{", pc.ascii_ltrim(joined, ",")), None)
    text = (
        _map_cells(cells, lambda data: base64.b64encode(data).decode())
        if _is_binary(dtype)
        else format_scalars(cells, "ms")
    )
    if pa.types.is_floating(dtype):
        return _transform_where(text, ~np.isfinite(np.asarray(cells.fill_null(0))), _quote_json)
    is_literal = pa.types.is_integer(dtype) or pa.types.is_boolean(dtype) or pa.types.is_decimal(dtype)
    return text if is_literal else _quote_json(text)


def escape_formulas(text: pa.Array) -> pa.Array:
    """Adds a leading apostrophe to text that a spreadsheet would evaluate."""
    if (is_formula := match_text(text, FORMULA)).any():
        is_formula &= ~match_text(text, NOT_A_FORMULA)
    return _transform_where(text, is_formula, lambda part: join_text("'", part))


def _format_list_cells(lists: pa.Array) -> pa.Array:
    """Returns a list's space-separated items, or JSON if that would be ambiguous."""

    def format_items(items: pa.Array) -> pa.Array:
        text = format_scalars(items)
        if is_text(items.type) or pa.types.is_timestamp(items.type):
            return pc.if_else(match_text(text, AMBIGUOUS_ITEM) | pa.types.is_timestamp(items.type), None, text)
        return text

    text = join_items(lists, format_items, " ")
    is_ambiguous = np.asarray(text.is_null()) & np.asarray(lists.is_valid())
    return _transform_where(text, is_ambiguous, lambda _: format_json(lists.filter(is_ambiguous)))


def format_csv_cells(cells: pa.Array, delimiter: str) -> pa.Array:
    """Returns quoted and escaped cells. A null is an empty cell, and an empty string is a pair of quotes."""
    dtype = cells.type
    if is_list(dtype) and not (pa.types.is_map(dtype) or pa.types.is_nested(dtype.value_type)):
        text = _format_list_cells(cells)
    else:
        text = format_json(cells, keeps_null_fields=False) if pa.types.is_nested(dtype) else format_scalars(cells)
    if is_text(dtype) or pa.types.is_nested(dtype):
        needs_quotes = match_text(text := escape_formulas(text), rf'^$|["\r\n{delimiter}]')
        text = _transform_where(
            text, needs_quotes, lambda part: join_text('"', pc.replace_substring(part, '"', '""'), '"')
        )
    return text.fill_null("")
