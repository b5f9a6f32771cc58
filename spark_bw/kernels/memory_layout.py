"""The memory layout of matrices, tables and sequences for the SIMD kernels. `frames.py` defines frame and quad."""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba.core import codegen, config
from numpy.typing import NDArray

Array = NDArray[Any]
Index = int | np.intp  # kernels pass np.intp, because Numba compiles a callee again for each integer literal
_CPU_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512f" in _CPU_FEATURES else 8  # the doubles in two registers
QUAD = 4
PERIOD = 16  # the steps between two rescalings, and those whose codes are looked up at once
MAX_PANEL_STATES = 8 if LANES == 16 else 6  # the vectors of sums that fit in the registers, beside their operands
TABLE_REPLICAS = 4  # of a small accumulator table; see `frames.add_frame`
ALL_SEGMENTS = slice(None)
TILE_STEPS = 32  # the time-major kernels, which vectorise over time, take multiples of this

# Freeing a block this large raises glibc's mmap threshold, so that it reuses smaller ones. Otherwise each table would
# be a new mapping, whose page faults cost as much as the arithmetic.
np.empty(30 << 20, np.uint8)


def allocate_aligned(rows: int, columns: int = 1, value: float | None = None) -> Array:
    """Returns a float64 table aligned to a cache line, because a vector access that spans two lines costs double."""
    buffer = np.empty(rows * columns + 8)
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(buffer)) % 64 // 8
    table = buffer[offset : offset + rows * columns].reshape(rows, columns)
    if value is not None:
        table.fill(value)
    return table


def make_read_only(array: Array) -> Array:
    """Returns a read-only view. Numba compiles separately for read-only arrays, such as Arrow's, so pass only those."""
    view = array.view()
    view.flags.writeable = False
    return view


def pad_columns(array: Array, column_count: int, value: float = 0.0) -> Array:
    """Returns an aligned copy of `array`, extended to `column_count` columns with `value`."""
    table = allocate_aligned(len(array), column_count, value if array.shape[1] < column_count else None)
    table[:, : array.shape[1]] = array
    return table


def pad_to_quads(count: int) -> int:
    return -(-count // QUAD) * QUAD


def round_up_to_tiles(steps: int) -> int:
    return -(-steps // TILE_STEPS) * TILE_STEPS


def to_time_major(array: Array, value: float) -> Array:
    """Returns a (T, K) array as a contiguous (K, T) one, padded with `value` to a multiple of TILE_STEPS steps.

    A writable array that has this layout, as the E-step's arrays do, is not copied.
    """
    if len(array) % TILE_STEPS:
        return pad_columns(array.T, round_up_to_tiles(len(array)), value)
    return np.ascontiguousarray(array.T, float) if array.flags.writeable else np.array(array.T, float, order="C")


class PanelMatrix(NamedTuple):
    """Matrices with a column for each state, stored by *panels*: groups of adjacent columns, each (rows, size)."""

    values: Array  # (models, rows * states padded to quads)
    panels: Array  # (panels, 4): the size, the first column, and the start and stop of the band of non-zero rows
    row_count: int


@cache
def _plan_panels(row_count: int, states: int) -> tuple[Array, Array]:
    """Returns the `panels` of a dense matrix, and the flat index in the matrix of each of its `values`."""
    columns = np.array_split(np.arange(states), -(-states // MAX_PANEL_STATES))
    indices = np.concatenate([(np.arange(row_count)[:, None] * states + panel).ravel() for panel in columns])
    panels = np.array([(len(panel), panel[0], 0, row_count) for panel in columns], np.int64)
    return panels, np.resize(indices.astype(np.int32), pad_to_quads(row_count * states))


def pack_panels(matrices: Array, zero: float = 0.0) -> PanelMatrix:
    """Packs one matrix, or a stack of them. `zero` is the value of an impossible transition: -inf in log space."""
    row_count, states = matrices.shape[-2:]
    panels, indices = _plan_panels(row_count, states)
    if len(panels) > 1 and matrices.min() == zero:
        is_possible = (matrices != zero).reshape(-1, row_count, states).any(0)
        is_used = np.logical_or.reduceat(is_possible, panels[:, 1], axis=1)
        panels = np.column_stack([panels[:, :2], is_used.argmax(0), row_count - is_used[::-1].argmax(0)])
    return PanelMatrix(matrices.reshape(-1, row_count * states).take(indices, axis=1), panels, row_count)


class Segments(NamedTuple):
    """Sequences, or windows of long sequences, sorted by descending length. All but `weights` are int64."""

    begins: Array  # the index of the first step
    lengths: Array  # at least 1
    entry_rows: Array  # the row of the entry table that holds the state distribution before the first emission
    exit_rows: Array  # the row of the exit table that holds β at the last step
    weights: Array

    def slice_range(self, indices: slice) -> "Segments":
        return self if indices is ALL_SEGMENTS else Segments(*[column[indices] for column in self])


class Likelihoods(NamedTuple):
    """The emission likelihoods of a batch of segments, in one of two layouts.

    By code, `table` is (codes, padded states), and `codes` has each step's row; it has at least PERIOD steps.
    By step, it is (states, steps), each
    segment is padded to quads of steps, and the last quad is unused.
    """

    table: Array
    codes: Array  # unsigned integers of any size, as read-only bytes, so that the kernels are compiled once
    code_size: int  # in bytes; 0 if the table is by step
    model_rows: int = 0  # by code, the rows of each model in a stack

    @staticmethod
    def from_codes(table: Array, codes: Array, model_rows: int = 0) -> "Likelihoods":
        codes = codes if len(codes) >= PERIOD else np.append(codes, np.zeros(PERIOD, codes.dtype))
        return Likelihoods(table, make_read_only(codes.view(np.uint8)), codes.itemsize, model_rows)

    @staticmethod
    def from_steps(table: Array) -> "Likelihoods":
        return Likelihoods(table, _NO_CODES, 0)


_NO_CODES = make_read_only(np.empty(0, np.uint8))
