"""Log-densities and weighted moments under each state, for the numeric families.

`values` has shape (T, D) and `gamma` has shape (T, N). The kernels are imported lazily, so that loading and
printing a model does not import Numba.
"""

__lazy_modules__ = ["spark_bw.kernels.densities", "spark_bw.kernels.memory_layout"]

import math
from collections.abc import Callable

import numpy as np

from spark_bw.data.summaries import Array, Moments, divide_safely
from spark_bw.kernels.densities import add_moments
from spark_bw.kernels.memory_layout import allocate_aligned, to_time_major


def has_missing(values: Array) -> bool:
    # Both functions return a NaN if there is one. The first has the lower fixed cost, and the second is faster.
    return values.size > 0 and math.isnan(values.flat[values.argmax()] if values.size < 256 else values.max())


def _sum_powers(values: Array, gamma: Array, centers: Array) -> Array:
    """Returns Σ γ (x - centers)^k over the observed values, for k = 0, 1, 2, of shape (3, N, D)."""
    values = to_time_major(values, 0.0)
    gamma = to_time_major(gamma, 0.0)
    sums = np.zeros((3, *centers.shape))
    add_moments(values, gamma, centers, sums, None)
    if has_missing(sums):  # the faster specialization of the kernel propagates NaN
        sums[:] = 0
        add_moments(values, gamma, centers, sums, True)
    return sums


def compute_moments(values: Array, gamma: Array, approximate_means: Array) -> Moments:
    """Computes moments of shape (N, D).

    They are summed about `approximate_means`, and again about the computed means if cancellation loses 3 digits.
    """
    centers = np.array(approximate_means, order="C")
    for _ in range(3):
        count, first_moment, second_moment = _sum_powers(values, gamma, centers)
        shift = divide_safely(first_moment, count)
        centers = centers + shift
        if not np.count_nonzero(shift * first_moment > 0.999 * second_moment):
            break
    return Moments(count, centers, np.maximum(second_moment - shift * first_moment, 0))


def compute_weighted_sums(values: Array, gamma: Array) -> Array:
    """Returns Σ γ and Σ γ x over the observed values, of shape (2, N, D)."""
    return _sum_powers(values, gamma, np.zeros((gamma.shape[1], values.shape[1])))[:2]


def compute_log_densities(kernel: Callable[..., None], values: Array, *parameters: Array | None) -> Array:
    """Returns log-densities of shape (T, N) from a kernel in `kernels.densities`. The first parameter has N rows."""
    columns = to_time_major(values, 0.0)
    arrays = [None if parameter is None else np.array(parameter, float, order="C") for parameter in parameters]
    assert arrays[0] is not None
    log_densities = allocate_aligned(len(arrays[0]), columns.shape[1])
    kernel(columns, *arrays, log_densities)
    return log_densities.T[: len(values)]
