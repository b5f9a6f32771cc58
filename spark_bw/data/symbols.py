"""Canonical symbols, their order and vocabularies. An integer and its decimal string are the same symbol."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from spark_bw.errors import InputError

Symbol = int | str
_INTEGER_PATTERN = r"^(0|-?[1-9][0-9]{0,17})$"
_MAX_INTEGER = 10**18 - 1  # the largest that the pattern matches


def canonicalize_symbols(values: pa.Array) -> pa.Array:
    """Returns the symbols as int64 if all are integers, and otherwise as strings. Null, NaN and "" become null."""
    if pa.types.is_float32(values.type):  # via its shortest decimal string, so that float32 0.1 becomes "0.1"
        return canonicalize_symbols(values.cast(pa.string()).cast(pa.float64()))
    if pa.types.is_floating(values.type):
        strings = [
            None if x is None or x != x else str(int(x)) if x.is_integer() else repr(x) for x in values.to_pylist()
        ]
        values = pa.array(strings, pa.string())
    elif pa.types.is_decimal(values.type):
        values = pc.replace_substring_regex(values.cast(pa.string()), r"\.0*$", "")
    elif pa.types.is_integer(values.type):
        extrema = [extremum or 0 for extremum in pc.min_max(values).as_py().values()]
        if max(map(abs, extrema)) <= _MAX_INTEGER:
            return values.cast(pa.int64())
    try:
        values = values.cast(pa.string())
    except pa.ArrowException:
        raise InputError(f"Symbols must be numbers or UTF-8 text, not {values.type}.") from None
    values = pc.if_else(pc.equal(values, ""), None, values)
    is_ascii = pc.all(pc.string_is_ascii(values)).as_py()  # compiling the pattern takes half a millisecond
    if not is_ascii and pc.any(has_mark := pc.match_substring_regex(values, r"\p{Mn}").fill_null(False)).as_py():
        # Some programs write é in decomposed form: e followed by a combining accent.
        composed = [unicodedata.normalize("NFC", text) for text in values.filter(has_mark).to_pylist()]
        values = pc.replace_with_mask(values, has_mark, pa.array(composed, pa.string()))
    has_text = pc.all(pc.match_substring_regex(values, _INTEGER_PATTERN)).as_py() is False  # None if all are null
    return values if has_text else values.cast(pa.int64())


def convert_mixed_values(values: Iterable[object]) -> pa.Array:
    """Converts Python values to one Arrow array, of strings if they have no common type."""
    items = list(values)
    try:
        return pa.array(items, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        distinct = list(dict.fromkeys(items))
        floats = [x for x in distinct if isinstance(x, float)]
        float_strings = canonicalize_symbols(pa.array(floats, pa.float64())).cast(pa.string()).to_pylist()
        strings = {x: None if x is None else str(x) for x in distinct} | dict(zip(floats, float_strings, strict=True))
        return pa.array(list(map(strings.__getitem__, items)), pa.string())


def unify_symbol_types(*arrays: pa.Array) -> list[pa.Array]:
    """Casts arrays of canonical symbols to strings if their types differ."""
    return [array.cast(pa.string()) for array in arrays] if len({array.type for array in arrays}) > 1 else list(arrays)


def argsort_symbols(symbols: pa.Array) -> NDArray[np.intp]:
    """Returns the indices that sort symbols canonically: integers by value, then text by code point, then null."""
    keys = {"symbol": symbols}
    if symbols.type == pa.string():
        integers = pc.if_else(pc.match_substring_regex(symbols, _INTEGER_PATTERN), symbols, None)
        keys = {"number": integers.cast(pa.int64())} | keys
    return np.array(pc.sort_indices(pa.table(keys), [(key, "ascending") for key in keys]).to_numpy(), np.intp)


def convert_to_python(symbols: pa.Array) -> list[Symbol]:
    """Converts canonical symbols to Python values. The decimal string of an integer becomes an int."""
    items: list[Symbol] = symbols.to_pylist()
    if symbols.type != pa.string():
        return items
    matches = pc.match_substring_regex(symbols, _INTEGER_PATTERN).to_pylist()
    return [int(item) if is_integer else item for item, is_integer in zip(items, matches, strict=True)]


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The M symbols of a categorical emission, in the order of its probability columns."""

    array: pa.Array

    def __len__(self) -> int:
        return len(self.array)

    @cached_property
    def symbols(self) -> list[Symbol]:
        return convert_to_python(self.array)

    def find_out_of_vocabulary(self, symbols: pa.Array) -> NDArray[np.bool_]:
        """Returns a mask of the canonical `symbols` that are out of vocabulary."""
        return np.equal(self.look_up_columns(symbols), len(self))

    def look_up_columns(self, symbols: pa.Array) -> NDArray[np.intp]:
        """Returns the column of each canonical symbol: M if it is out of vocabulary, and M + 1 if it is missing."""
        columns = np.array(
            pc.index_in(*unify_symbol_types(symbols, self.array)).fill_null(len(self)).to_numpy(), np.intp
        )
        if symbols.null_count:
            columns[symbols.is_null().to_numpy(zero_copy_only=False)] = len(self) + 1
        return columns
