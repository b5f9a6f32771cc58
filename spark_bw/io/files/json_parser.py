"""Parses blocks of JSON Lines into the types that Spark infers: sorted fields, and text where types conflict.

Arrow parses a block of well-formed objects with consistent types. Python's `json` parses any other block.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from spark_bw.data.block import compute_offsets
from spark_bw.io.files.csv_plan import QUOTED_CHARACTERS
from spark_bw.io.files.line_formats import JSON_PROBLEM
from spark_bw.io.files.text_blocks import match_bytes

_LARGE_INTEGER = pa.decimal128(38, 0)
_NUMBER_TYPES = [pa.int64(), _LARGE_INTEGER, pa.float64()]  # each holds the values of those before it
_MAX_ARROW_BYTES = 1 << 30


class JsonBlock(NamedTuple):
    data: memoryview
    lines: pa.Array  # the non-blank lines of `data`
    dtype: pa.DataType  # of a record
    rows: pa.Table | None  # if Arrow can parse `data`


def merge_types(left: pa.DataType, right: pa.DataType) -> pa.DataType:
    """Returns the type that holds the values of both."""
    if pa.types.is_null(left) or pa.types.is_null(right):
        return right if pa.types.is_null(left) else left
    if pa.types.is_list(left) and pa.types.is_list(right):
        return pa.list_(merge_types(left.value_type, right.value_type))
    if pa.types.is_struct(left) and pa.types.is_struct(right):
        types = {field.name: field.type for field in left}
        return pa.struct(types | {f.name: merge_types(types.get(f.name, pa.null()), f.type) for f in right})
    if left in _NUMBER_TYPES and right in _NUMBER_TYPES:
        return max(left, right, key=_NUMBER_TYPES.index)
    return left if left == right else pa.string()


def finalize_type(dtype: pa.DataType) -> pa.DataType:
    """Sorts fields by name, and makes nulls and the timestamps that Arrow inferred text."""
    if pa.types.is_list(dtype):
        return pa.list_(finalize_type(dtype.value_type))
    if pa.types.is_struct(dtype):
        fields = sorted((field for field in dtype if field.type != pa.struct([])), key=lambda field: field.name)
        return pa.struct([(field.name, finalize_type(field.type)) for field in fields])
    return pa.string() if pa.types.is_null(dtype) or pa.types.is_timestamp(dtype) else dtype


def _infer_type(values: Sequence[object]) -> pa.DataType:
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {list}:
        return pa.list_(_infer_type([item for value in values if isinstance(value, list) for item in value]))
    if kinds == {dict}:
        records = [value for value in values if isinstance(value, dict)]
        names = {name for record in records for name in record}
        return pa.struct([(name, _infer_type([record.get(name) for record in records])) for name in names])
    if kinds == {int}:
        largest = max(abs(value) for value in values if isinstance(value, int))
        return _NUMBER_TYPES[(largest >= 2**63) + (largest >= 10**38)]
    if not kinds or kinds == {bool}:
        return pa.bool_() if kinds else pa.null()
    return pa.float64() if kinds <= {int, float} else pa.string()


def _build_array(values: Sequence[object], dtype: pa.DataType) -> pa.Array:
    if pa.types.is_list(dtype) or pa.types.is_struct(dtype):
        is_null = pa.array([value is None for value in values], pa.bool_())
        if pa.types.is_list(dtype):
            lists = [value if isinstance(value, list) else [] for value in values]
            items = _build_array([item for value in lists for item in value], dtype.value_type)
            offsets = compute_offsets(np.array(list(map(len, lists)), np.int64)).astype(np.int32)
            return pa.ListArray.from_arrays(offsets, items, mask=is_null)
        records = [value if isinstance(value, dict) else {} for value in values]
        children = [_build_array([record.get(field.name) for record in records], field.type) for field in dtype]
        return (
            pa.StructArray.from_arrays(children, fields=list(dtype), mask=is_null)
            if children
            else pa.nulls(len(values), dtype)
        )
    if dtype == pa.string() and not set(map(type, values)) <= {str, type(None)}:
        encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
        values = [value if value is None or isinstance(value, str) else encode(value) for value in values]
    elif dtype == pa.float64():
        values = [float(str(value)) if isinstance(value, int) else value for value in values]
    try:
        return pa.array(values, dtype)
    except UnicodeEncodeError:  # an escaped surrogate with no partner
        return pa.array([value.encode(errors="replace") if isinstance(value, str) else None for value in values], dtype)


def _load_lines(lines: pa.Array, expected: type, decoder: json.JSONDecoder) -> list[object]:
    """Returns each line's value, or None if that is not valid JSON of the `expected` type."""
    values: list[object] = []
    for line in lines.to_pylist():
        try:
            value, _ = decoder.raw_decode(line.lstrip())
        except (ValueError, RecursionError):
            value = None
        values.append(value if isinstance(value, expected) else None)
    return values


def _describe_malformed_lines(lines: pa.Array, values: Sequence[object]) -> dict[int, str]:
    return {k: JSON_PROBLEM + lines[k].as_py()[:QUOTED_CHARACTERS] for k, value in enumerate(values) if value is None}


def _parse_with_arrow(data: memoryview, row_count: int, schema: pa.Schema | None = None) -> pa.Table | None:
    with suppress(pa.ArrowException):
        rows = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore" if schema else "infer"),
        )
        rows.validate(full=True)
        return rows if len(rows) == row_count else None
    return None


def inspect_objects(data: memoryview, lines: pa.Array) -> JsonBlock:
    """Infers the type of a block's objects."""
    trimmed, rows = pc.ascii_trim_whitespace(lines), None
    has_objects = pc.all(pc.and_(pc.starts_with(trimmed, "{"), pc.ends_with(trimmed, "}"))).as_py()
    if has_objects and len(data) < _MAX_ARROW_BYTES:
        rows = _parse_with_arrow(data, len(lines))
    # Arrow rounds an integer beyond 64 bits, such as a hashed id, to a double.
    if rows is None or ("double" in str(rows.schema.types) and match_bytes(data, r"[\s:,\[]-?\d{19}")):
        return JsonBlock(data, lines, _infer_type(_load_lines(lines, dict, json.JSONDecoder())), None)
    return JsonBlock(data, lines, pa.struct(rows.schema), rows)


def parse_objects(block: JsonBlock, dtype: pa.StructType) -> tuple[list[pa.Array | pa.ChunkedArray], dict[int, str]]:
    """Returns a column for each field of `dtype`, and an error message by the index of each malformed line."""
    rows = block.rows
    if rows is not None and any(field not in rows.schema for field in dtype):
        rows = _parse_with_arrow(block.data, len(block.lines), pa.schema(list(dtype)))
    if rows is not None:
        return [rows[field.name] for field in dtype], {}
    values = _load_lines(block.lines, dict, json.JSONDecoder())
    return _build_array(values, dtype).flatten(), _describe_malformed_lines(block.lines, values)


def parse_lists(lines: pa.Array, dtype: pa.ListType) -> tuple[pa.Array, dict[int, str]]:
    """Returns lists of text, or lists of such lists, and an error message by the index of each malformed line."""
    values = _load_lines(lines, list, json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str))
    if pa.types.is_list(dtype.value_type):
        values = [
            value if isinstance(value, list) and set(map(type, value)) <= {list, type(None)} else None
            for value in values
        ]
    return _build_array(values, dtype), _describe_malformed_lines(lines, values)
