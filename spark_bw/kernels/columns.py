"""Converts a table with a row per step to the columns of a result."""

from spark_bw.kernels.compilation import kernel
from spark_bw.kernels.memory_layout import Array

_TILE_ROWS = 128  # of the table, which stay in cache while each column is copied


@kernel
def transpose_with_argmax(table: Array, columns: Array, best_columns: Array, maxima: Array) -> None:
    """Copies `table` (T, N) to `columns` (N, T), and finds each row's first maximum. `maxima` (T,) gets its value."""
    for begin in range(0, len(table), _TILE_ROWS):
        rows, best, largest = table[begin : begin + _TILE_ROWS], best_columns[begin:], maxima[begin:]
        for state in range(len(columns)):
            column = columns[state][begin:]
            for t in range(len(rows)):
                column[t] = rows[t, state]
            for t in range(len(rows)):
                is_larger = (state == 0) | (column[t] > largest[t])
                best[t], largest[t] = (state, column[t]) if is_larger else (best[t], largest[t])
