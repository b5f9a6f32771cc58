"""A stable sort of rows by several columns.

It is a radix sort whose digits are as wide as a 64-bit word allows: each pass packs a digit above the row's position,
and sorts the words with NumPy's vectorized sort. That is several times as fast as Arrow's comparison of rows.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_bw.kernels.memory_layout import Array

_SIGN_BIT = np.uint64(1 << 63)


def _convert_to_unsigned(column: pa.Array | Array) -> list[Array]:
    """Returns uint64 keys, the least significant first, whose order is that of `column`. Text is only grouped."""
    if isinstance(column, pa.Array):
        if pa.types.is_decimal128(column.type) and not column.null_count:
            words = np.frombuffer(column.buffers()[1], np.uint64)[2 * column.offset :][: 2 * len(column)]
            return [words[::2], words[1::2] ^ _SIGN_BIT]
        if pa.types.is_temporal(column.type):
            column = column.view(pa.int64() if column.type.bit_width == 64 else pa.int32())
        if pa.types.is_decimal(column.type) or pa.types.is_boolean(column.type):
            column = pc.rank(column, tiebreaker="dense")
        elif column.null_count or not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            column = pc.dictionary_encode(column).indices.fill_null(-1)
    values = np.asarray(column)
    if values.dtype.kind == "f":
        bits = (values.astype(np.float64) + 0.0).view(np.int64)  # the sum turns -0.0 into 0.0
        values = bits ^ ((bits >> 63) & np.int64(2**63 - 1))
    return [values if values.dtype == np.uint64 else values.astype(np.int64, copy=False).view(np.uint64) ^ _SIGN_BIT]


def _pack_digits(columns: Sequence[pa.Array | Array], digit_bits: int) -> Iterator[Array]:
    """Yields the concatenated bits of the columns' ranges in digits of `digit_bits`, the least significant first."""
    digit, used_bits = np.zeros(0, np.uint64), 0
    for keys in (keys for column in reversed(columns) for keys in _convert_to_unsigned(column)):
        if not used_bits and (keys[1:] >= keys[:-1]).all() and not len(digit):
            continue  # the input order already breaks ties in this way
        keys = keys - keys.min()
        varying_bits = int(np.bitwise_or.reduce(keys))
        shift = max((varying_bits & -varying_bits).bit_length() - 1, 0)
        while shift < varying_bits.bit_length():
            bit_count = min(digit_bits - used_bits, varying_bits.bit_length() - shift)
            part = ((keys >> np.uint64(shift)) & np.uint64((1 << bit_count) - 1)) << np.uint64(used_bits)
            digit = digit | part if used_bits else part
            shift, used_bits = shift + bit_count, (used_bits + bit_count) % digit_bits
            if not used_bits:
                yield digit
    if used_bits:
        yield digit


def argsort_columns(columns: Sequence[pa.Array | Array]) -> Array | None:
    """Returns the indices that sort rows by `columns`, the first being the primary key; None if no row moves.

    The sort is stable. Equal values of a text column, or of one with nulls, become adjacent in an arbitrary order.
    """
    if (row_count := len(columns[0])) < 2:
        return None
    index_bits, order = (row_count - 1).bit_length(), None
    for digit in _pack_digits(columns, 64 - index_bits):
        words = digit if order is None else digit[order]
        if (words[1:] >= words[:-1]).all():
            continue
        words = words << np.uint64(index_bits)
        words |= np.arange(row_count, dtype=np.uint64)
        words.sort()
        words &= np.uint64((1 << index_bits) - 1)
        order = words.view(np.int64) if order is None else order[words.view(np.int64)]
    return order
