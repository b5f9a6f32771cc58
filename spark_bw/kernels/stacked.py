"""Log-likelihoods and statistics for a stack of models, in which each segment of steps has its own model.

`terms` is (models, N, F, 5): the p, q, c0, c1 and c2 of each term c0 + (x - p) (c1 + c2 (y - q)) of a log-density.
`pairs` is (F, 2): the rows of `values` that are each term's x and y. Rows have LANES elements of padding at the end.
"""

from typing import NamedTuple

import numpy as np

from spark_bw.kernels import simd
from spark_bw.kernels.compilation import inline_kernel, kernel
from spark_bw.kernels.memory_layout import LANES, Array
from spark_bw.kernels.simd import Vector, fill_vector, load_vector, store_vector

LANE_INDICES = np.arange(LANES, dtype=float)


class StackedRuns(NamedTuple):
    """Segments of the data, and their columns in a table of shape (N, steps)."""

    models: Array
    data_begins: Array
    table_begins: Array
    lengths: Array


@inline_kernel
def _load_residuals(values: Array, row: int, begin: int, count: int, center: float) -> Vector:
    """Returns values minus `center`, and NaN after the first `count` lanes."""
    residuals = load_vector(values, row, begin) - fill_vector(center)
    return simd.select_if_greater(fill_vector(count), load_vector(LANE_INDICES, 0), residuals, fill_vector(np.nan))


@kernel
def add_term_logs(values: Array, pairs: Array, terms: Array, runs: StackedRuns, logs: Array) -> None:
    """Adds the log-density of each step in each state to `logs`. A term with a missing value adds nothing."""
    for k in range(len(runs.models)):
        model, begin, length = runs.models[k], runs.data_begins[k], runs.lengths[k]
        for i in range(len(logs)):
            for f in range(len(pairs)):
                term = terms[model, i, f]
                p, q, constant = term[0], term[1], fill_vector(term[2])
                slope, curvature = fill_vector(term[3]), fill_vector(term[4])
                for t in range(0, length, LANES):
                    x = _load_residuals(values, pairs[f, 0], begin + t, length - t, p)
                    y = load_vector(values, pairs[f, 1], begin + t) - fill_vector(q)
                    addend = constant + x * (slope + curvature * y)
                    addend = simd.select_if_equal(x, fill_vector(0.0), constant, addend)  # the slope can be infinite
                    total = load_vector(logs, i, runs.table_begins[k] + t)
                    store_vector(simd.select_if_equal(x, x, total + addend, total), logs, i, runs.table_begins[k] + t)


@kernel
def add_term_sums(values: Array, pairs: Array, terms: Array, runs: StackedRuns, gamma: Array, sums: Array) -> None:
    """Adds Σ γ, Σ γ (x - p) and Σ γ (x - p) (y - q), over the observed values, to `sums` of shape (3, models, N, F)."""
    for k in range(len(runs.models)):
        model, begin, length = runs.models[k], runs.data_begins[k], runs.lengths[k]
        for i in range(len(gamma)):
            for f in range(len(pairs)):
                count = first = second = fill_vector(0.0)
                for t in range(0, length, LANES):
                    x = _load_residuals(values, pairs[f, 0], begin + t, length - t, terms[model, i, f, 0])
                    y = load_vector(values, pairs[f, 1], begin + t) - fill_vector(terms[model, i, f, 1])
                    weight = load_vector(gamma, i, runs.table_begins[k] + t)
                    count = simd.select_if_equal(x, x, count + weight, count)
                    first = simd.select_if_equal(x, x, first + weight * x, first)
                    second = simd.select_if_equal(x, x, second + weight * x * y, second)
                sums[0, model, i, f] += simd.sum_lanes(count)
                sums[1, model, i, f] += simd.sum_lanes(first)
                sums[2, model, i, f] += simd.sum_lanes(second)


@kernel
def add_symbol_logs(codes: Array, logs_by_code: Array, runs: StackedRuns, logs: Array) -> None:
    """Adds each step's row of `logs_by_code`, of shape (models, codes, N), to `logs`."""
    for k in range(len(runs.models)):
        for t in range(runs.lengths[k]):
            for i in range(len(logs)):
                logs[i, runs.table_begins[k] + t] += logs_by_code[runs.models[k], codes[runs.data_begins[k] + t], i]


@kernel
def add_symbol_sums(codes: Array, runs: StackedRuns, gamma: Array, sums: Array) -> None:
    """Adds each step's γ to its row of `sums`, of shape (models, codes, N)."""
    for k in range(len(runs.models)):
        for t in range(runs.lengths[k]):
            for i in range(len(gamma)):
                sums[runs.models[k], codes[runs.data_begins[k] + t], i] += gamma[i, runs.table_begins[k] + t]


@kernel
def select_quantiles(values: Array, ranks: Array, counts: Array, fractions: Array, quantiles: Array) -> None:
    """Sets quantiles[g, q] to the first of row g's counts[g] `values` whose rank reaches fractions[q] of the last.

    `values` and `fractions` ascend, and `ranks` has the cumulative weights of each row.
    """
    for g in range(len(counts)):
        index, last = 0, max(counts[g] - 1, 0)
        for q in range(len(fractions)):
            while index < last and ranks[g, index] < fractions[q] * ranks[g, last]:
                index += 1
            quantiles[g, q] = values[g, index]
