"""Derives columns from Hive partition directories, such as day=2027-01-02, as Spark's partition discovery does."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
_TYPES_BY_PATTERN = {
    r"[+-]?\d+": (pa.int32(), pa.int64(), pa.decimal128(38, 0)),
    r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?": (pa.float64(),),
    r"\d{4}-\d\d-\d\d": (pa.date32(),),
    r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d(\.\d)?)?": (pa.timestamp("us"),),
}


def _parse_directories(relative_path: str) -> dict[str, str]:
    """Returns the NAME=VALUE pairs of the innermost directories."""
    directories = takewhile(lambda name: "=" in name[1:-1], reversed(relative_path.split(os.sep)[:-1]))
    return {unquote(name): unquote(value) for name, _, value in (d.partition("=") for d in reversed(list(directories)))}


def _infer_values(texts: Sequence[str]) -> pa.Array:
    values = pa.array([None if text == _NULL_VALUE else text for text in texts], pa.string())
    for pattern, dtypes in _TYPES_BY_PATTERN.items():
        for dtype in dtypes if pc.all(pc.match_substring_regex(values, f"^({pattern})$")).as_py() else ():
            with suppress(pa.ArrowInvalid):
                converted = values.cast(dtype)
                return converted.cast(pa.timestamp("us", "UTC")) if pa.types.is_timestamp(dtype) else converted
    return values


def parse_partitions(relative_paths: Sequence[str]) -> dict[str, pa.Array]:
    """Returns each partition column's value for each file; no columns unless all the files have the same ones."""
    pairs = list(map(_parse_directories, relative_paths))
    if len({tuple(map(str.casefold, file_pairs)) for file_pairs in pairs}) > 1:
        return {}
    columns = zip(*(file_pairs.values() for file_pairs in pairs), strict=True)
    return dict(zip(pairs[0], map(_infer_values, columns), strict=True))
