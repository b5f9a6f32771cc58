"""A cache of how a model's own symbols are encoded. With it, a query builds no dictionary."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pyarrow as pa

from spark_bw.data.channel import Symbols
from spark_bw.data.symbols import Vocabulary
from spark_bw.io.sequences import SHORT_STEPS
from spark_bw.kernels.memory_layout import Array

MAX_INTEGER = 1 << 20  # of a vocabulary that gets a lookup table
MIN_TRIMMED_SYMBOLS = 1024  # a likelihood table has a row for each dictionary entry, so short data trims a larger one
_SLICE_STEPS = 1 << 16  # a slice of this many steps stays in cache


class KnownSymbols:
    """`encode_text` is the general encoder of text, whose results for the vocabulary this caches."""

    def __init__(self, vocabulary: Vocabulary, encode_text: Callable[[pa.Array], Symbols]) -> None:
        self._vocabulary, self._encode_text = vocabulary, encode_text
        self._all_columns = np.arange(len(vocabulary))
        self._code_dtype = np.min_scalar_type(len(vocabulary) - 1)

    @cached_property
    def _column_by_text(self) -> dict[str, int]:
        symbols = self._encode_text(text := self._vocabulary.array.cast(pa.string()))
        columns = symbols.look_up_columns(self._vocabulary)[symbols.codes].tolist()
        return {key: column for key, column in zip(text.to_pylist(), columns, strict=True) if column < len(columns)}

    @cached_property
    def _column_by_integer(self) -> Array | None:
        """The column of each integer from 0 to the largest symbol, or M; None if the symbols are not such integers."""
        if self._vocabulary.array.type != pa.int64():
            return None
        integers = self._vocabulary.array.to_numpy()
        if integers.min() < 0 or integers.max() > MAX_INTEGER:
            return None
        table = np.full(integers.max() + 1, len(integers))
        table[integers] = self._all_columns
        return table.astype(np.min_scalar_type(table.max()))

    @cached_property
    def _are_symbols_columns(self) -> bool:
        return np.array_equal(self._vocabulary.array, self._all_columns)

    def _look_up_integers(self, integers: Array, table: Array) -> Array | None:
        columns = np.empty(len(integers), table.dtype)
        for begin in range(0, len(integers), _SLICE_STEPS):
            values, output = integers[begin : begin + _SLICE_STEPS], columns[begin : begin + _SLICE_STEPS]
            values = values if values.dtype == np.int32 else values.astype(np.int64, copy=False)
            unsigned = values.view(np.uint32 if values.itemsize == 4 else np.uint64)  # a negative value becomes large
            if unsigned[unsigned.argmax()] >= len(table):  # on a short array, `argmax` is much faster than `max`
                return None
            if self._are_symbols_columns:
                output[:] = values
            elif table.take(values, out=output, mode="clip")[output.argmax()] >= len(self._vocabulary):
                return None
        return columns

    def _find_columns(self, values: Array) -> Array | None:
        is_integer = values.dtype.kind in "iu"
        if is_integer and self._column_by_integer is not None:
            return self._look_up_integers(values, self._column_by_integer)
        if len(values) > SHORT_STEPS:
            return None
        keys = map(str, values.tolist()) if is_integer else values.tolist()
        try:
            return np.fromiter(map(self._column_by_text.__getitem__, keys), self._code_dtype, len(values))
        except (KeyError, TypeError):
            return None

    def encode_values(self, values: Array) -> Symbols | None:
        """Encodes integers or strings. Returns None if one is not in the vocabulary, or if Arrow would be faster."""
        vocabulary = self._vocabulary
        if values.dtype.kind not in "iuOU" or not len(vocabulary) or (codes := self._find_columns(values)) is None:
            return None
        if len(vocabulary) <= max(MIN_TRIMMED_SYMBOLS, len(values) // 4):
            return Symbols(
                vocabulary.array, codes.astype(self._code_dtype, copy=False), (vocabulary, self._all_columns)
            )
        if len(values) > SHORT_STEPS:
            return None
        columns, codes = np.unique(codes, return_inverse=True)
        return Symbols(vocabulary.array.take(columns), codes.astype(np.uint16), (vocabulary, columns.astype(np.intp)))
