"""Log-densities and weighted moments, vectorised over time.

Values are (D, T) and results (N, T), with T a multiple of TILE_STEPS; see `memory_layout.to_time_major`.
A NaN is a missing value and adds nothing, except in the kernels for full covariances, which take complete values.
"""

import math

import numpy as np

from spark_bw.kernels import simd
from spark_bw.kernels.compilation import kernel
from spark_bw.kernels.memory_layout import LANES, TILE_STEPS, Array
from spark_bw.kernels.simd import fill_vector, load_vector, store_vector

SLICE_STEPS = 16 * TILE_STEPS  # steps per chunk of a sum, so that a chunk fits in the L1 cache
_LOG_FACTORIALS = np.array([math.lgamma(k + 1) for k in range(2048)])


@kernel
def compute_quadratic_logs(
    values: Array, centres: Array, curvatures: Array, constants: Array, column_constants: Array | None, logs: Array
) -> None:
    """Sets logs[i, t] = constants[i] + Σ_d (column_constants[i, d] + curvatures[i, d] (values[d, t] - centres[i, d])²).

    With `column_constants` None it is twice as fast, but a missing value makes the result NaN.
    """
    steps = values.shape[1]
    for t in range(0, steps, LANES):
        for i in range(len(logs)):
            total = fill_vector(constants[i])
            for d in range(len(values)):
                residual = load_vector(values, d, t) - fill_vector(centres[i, d])
                new_total = simd.multiply_add(residual * fill_vector(curvatures[i, d]), residual, total)
                if column_constants is None:
                    total = new_total
                else:
                    new_total = new_total + fill_vector(column_constants[i, d])
                    total = simd.select_if_equal(residual, residual, new_total, total)
            store_vector(total, logs, i, t)


@kernel
def compute_linear_logs(values: Array, logs_at_zero: Array, slopes: Array, constants: Array, logs: Array) -> None:
    """Sets logs[i, t] = Σ_d (constants[i, d] + slopes[i, d] values[d, t]); a value of 0 adds logs_at_zero[i, d]."""
    steps, zero = values.shape[1], fill_vector(0.0)
    for t in range(0, steps, LANES):
        for i in range(len(logs)):
            total = zero
            for d in range(len(values)):
                x = load_vector(values, d, t)
                term = simd.multiply_add(x, fill_vector(slopes[i, d]), fill_vector(constants[i, d]))
                term = simd.select_if_greater(x, zero, term, fill_vector(logs_at_zero[i, d]))
                total = simd.select_if_equal(x, x, total + term, total)
            store_vector(total, logs, i, t)


@kernel
def add_log_factorials(values: Array, sums: Array) -> None:
    """Adds Σ_d log(values[d, t]!) to sums[t]."""
    for d in range(len(values)):
        for t in range(len(sums)):
            x = values[d, t] if values[d, t] > 0 else 0.0
            sums[t] += _LOG_FACTORIALS[int(x)] if x < len(_LOG_FACTORIALS) and x == int(x) else math.lgamma(x + 1)


@kernel
def add_moments(values: Array, gamma: Array, centres: Array, sums: Array, has_missing: bool | None) -> None:
    """Adds Σ_t gamma[i, t] (values[d, t] - centres[i, d])^k to sums[k, i, d], for k = 0, 1, 2.

    With `has_missing` None it is twice as fast, but a missing value makes the result NaN.
    """
    steps, zero = values.shape[1], fill_vector(0.0)
    for begin in range(0, steps, SLICE_STEPS):
        end = min(begin + SLICE_STEPS, steps)
        # Cache blocking: three rows of gamma share each row of values, and all four fit in the L1 cache.
        for block_index in range(-(-len(gamma) // 3) * len(values)):
            state_block, d = divmod(block_index, len(values))
            for i in range(3 * state_block, min(3 * state_block + 3, len(gamma))):
                count = first_moment = second_moment = zero
                centre = fill_vector(centres[i, d])
                for t in range(begin, end, LANES):
                    weight = load_vector(gamma, i, t)
                    residual = load_vector(values, d, t) - centre
                    if has_missing is not None:
                        weight = simd.select_if_equal(residual, residual, weight, zero)
                        residual = simd.select_if_equal(residual, residual, residual, zero)
                        count = count + weight
                    first_moment = first_moment + weight * residual
                    second_moment = simd.multiply_add(weight * residual, residual, second_moment)
                sums[1, i, d] += simd.sum_lanes(first_moment)
                sums[2, i, d] += simd.sum_lanes(second_moment)
                if has_missing is not None:
                    sums[0, i, d] += simd.sum_lanes(count)
                elif d:
                    sums[0, i, d] = sums[0, i, 0]
                else:
                    for t in range(begin, end, LANES):
                        count = count + load_vector(gamma, i, t)
                    sums[0, i, d] += simd.sum_lanes(count)


@kernel
def compute_whitened_logs(
    values: Array, centres: Array, whiteners: Array, constants: Array, buffer: Array, logs: Array
) -> None:
    """Sets logs[i, t] = constants[i] - |whiteners[i] @ (values[:, t] - centres[i])|² / 2.

    Each whitener is lower triangular, and `buffer` is (D + 1, SLICE).
    """
    steps = values.shape[1]
    for t in range(0, steps, LANES):
        for i in range(len(logs)):
            squared_norm = fill_vector(0.0)
            for a in range(len(values)):
                residual = load_vector(values, a, t) - fill_vector(centres[i, a])
                store_vector(residual, buffer, 0, a * LANES)
                z = residual * fill_vector(whiteners[i, a, a])
                for b in range(a):
                    residual = load_vector(buffer, 0, b * LANES)
                    z = simd.multiply_add(residual, fill_vector(whiteners[i, a, b]), z)
                squared_norm = simd.multiply_add(z, z, squared_norm)
            total = simd.multiply_add(squared_norm, fill_vector(-0.5), fill_vector(constants[i]))
            store_vector(total, logs, i, t)


@kernel
def add_scatter(values: Array, gamma: Array, centres: Array, buffer: Array, scatter: Array) -> None:
    """Adds the lower triangle of Σ_t gamma[i, t] y yᵀ to scatter[i], where y = values[:, t] - centres[i].

    `buffer` is (D + 1, SLICE).
    """
    steps = values.shape[1]
    for begin in range(0, steps, SLICE_STEPS):
        length = min(SLICE_STEPS, steps - begin)
        for i in range(len(gamma)):
            for a in range(len(values)):
                for t in range(0, length, LANES):
                    residual = load_vector(values, a, begin + t) - fill_vector(centres[i, a])
                    store_vector(residual, buffer, a, t)
                    store_vector(residual * load_vector(gamma, i, begin + t), buffer, len(values), t)
                for b in range(a + 1):
                    total = fill_vector(0.0)
                    for t in range(0, length, LANES):
                        weighted = load_vector(buffer, len(values), t)
                        total = simd.multiply_add(weighted, load_vector(buffer, b, t), total)
                    scatter[i, a, b] += simd.sum_lanes(total)
