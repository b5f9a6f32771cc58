"""Validation, estimation and extrapolation of parameter arrays, chiefly rows of probabilities that sum to 1."""

import numpy as np
from numpy.typing import ArrayLike

from spark_bw.data.summaries import Array, divide_safely, has_no_zeros
from spark_bw.errors import InputError

_ROW_SUM_TOLERANCE = 0.02 + 1e-9  # allows for rounded probabilities in a manually written model file


def parse_array(
    value: ArrayLike, name: str, *shape: int | None, minimum: float = -np.inf, maximum: float = np.inf
) -> Array:
    """Validates the value of the model file's key `name` and returns it in float64. None in `shape` is any size."""
    expected = " x ".join(str(size or "any number of") for size in shape)
    try:
        array = np.array(value)
        if array.dtype.kind not in "iuf":
            raise ValueError
    except ValueError:
        raise InputError(f"'{name}' must hold {expected} numbers, in rows of equal length.") from None
    if array.ndim != len(shape) or any(size not in (None, array.shape[axis]) for axis, size in enumerate(shape)):
        raise InputError(f"'{name}' must hold {expected} numbers, but holds {' x '.join(map(str, array.shape)) or 1}.")
    if (invalid := np.argwhere(~(np.isfinite(array) & (array >= minimum) & (array <= maximum)))).size:
        raise InputError(
            f"'{name}' has {array[tuple(invalid[0])]} at index {invalid[0].tolist()}, which is out of its range: "
            f"it must be finite and in [{minimum:g}, {maximum:g}]."
        )
    return array.astype(float)


def validate_rows(rows: Array, name: str) -> Array:
    """Normalizes rows that sum to about 1, and rejects other rows. A row within 1e-10 of 1 keeps its exact values."""
    sums = rows.sum(-1, keepdims=True)
    if (invalid := np.flatnonzero(abs(sums - 1) > _ROW_SUM_TOLERANCE)).size:
        subject = f"Row {invalid[0]} of {name}" if rows.ndim > 1 else name
        raise InputError(f"{subject} sums to {sums.flat[invalid[0]]:.6g}, not 1. Correct it so that it sums to 1.")
    return np.where(abs(sums - 1) > 1e-10, rows / sums, rows)


def compute_logs(probabilities: Array) -> Array:
    """Returns logarithms, with -inf for 0 and no warning."""
    with np.errstate(divide="ignore"):
        return np.log(probabilities)


def _find_free(rows: Array, frozen: Array | None) -> Array:
    """Returns a mask of the probabilities that are neither structural zeros nor frozen."""
    return rows > 0 if frozen is None else (rows > 0) & ~frozen


def estimate_rows(counts: Array, current: Array, smoothing: float = 0.0, frozen: Array | None = None) -> Array:
    """Runs the M-step for rows of probabilities.

    Zeros and frozen entries of `current` keep their values. The free entries divide the remaining mass in proportion
    to their counts plus equal parts of `smoothing`. A row with no counts keeps its values.
    """
    if frozen is None and (not smoothing or has_no_zeros(current)):
        counts, free_mass = counts + smoothing / current.shape[-1] if smoothing else counts * (current > 0), 1.0
    else:
        is_free = _find_free(current, frozen)
        counts = is_free * (counts + smoothing / np.maximum(is_free.sum(-1, keepdims=True), 1))
        free_mass = 1.0 if frozen is None else np.maximum(1 - (current * frozen).sum(-1, keepdims=True), 0)
    totals = np.add.reduce(counts, -1, keepdims=True)
    if has_no_zeros(totals):
        rows = counts / totals if frozen is None else counts / totals * free_mass
    else:
        rows = divide_safely(counts * free_mass, totals, current)
    return rows if frozen is None else np.where(frozen, current, rows)


def compute_log_prior(rows: Array, smoothing: float, frozen: Array | None = None, rank: int = 2) -> Array | float:
    """Returns the log-density of the Dirichlet prior of `estimate_rows`, up to a constant.

    One model's rows have `rank` axes. For a stack of models, the result has an entry for each.
    """
    if not smoothing:
        return 0.0
    if frozen is None and has_no_zeros(rows):
        row_terms = np.add.reduce(np.log(rows), -1) / rows.shape[-1]
    else:
        is_free = _find_free(rows, frozen)
        row_terms = divide_safely(np.log(np.where(is_free, rows, 1.0)).sum(-1), is_free.sum(-1))
    total: Array = smoothing * row_terms.sum(tuple(range(1 - rank, 0)))
    return total


def count_parameters(rows: Array, frozen: Array | None = None) -> int:
    """Returns the degrees of freedom: one less than the number of free entries, in each row that has any."""
    return int(np.maximum(_find_free(rows, frozen).sum(-1) - 1, 0).sum())


def align_to_stack(value: Array | float, array: Array) -> Array | float:
    """Returns a number, or one number for each model of a stack, in a shape that broadcasts against `array`."""
    return value.reshape((-1,) + (1,) * (array.ndim - 1)) if isinstance(value, np.ndarray) else value


def extrapolate_linearly(current: Array, previous: Array, step: Array | float) -> Array:
    extrapolated: Array = current + align_to_stack(step, current) * (current - previous)
    return extrapolated


def extrapolate_values(current: Array, previous: Array, step: Array | float) -> Array:
    """Extrapolates non-negative values by `step` times their change, in square-root space.

    No value falls below 1% of `current`, and zeros stay zeros unless `step` is negative.
    """
    roots = np.sqrt(current)
    extrapolated = np.maximum(extrapolate_linearly(roots, np.sqrt(previous), step), 0.1 * roots)
    return np.square(extrapolated if isinstance(step, float) and step < 0 else extrapolated * (current > 0))


def extrapolate_rows(current: Array, previous: Array, step: Array | float, frozen: Array | None = None) -> Array:
    """Applies `extrapolate_values` to rows of probabilities, and normalizes them."""
    rows = extrapolate_values(current, previous, step)
    return rows / rows.sum(-1, keepdims=True) if frozen is None else estimate_rows(rows, current, 0.0, frozen)


def sum_weighted_logs(weights: Array, logs: Array) -> float:
    """Returns the sum of weights times logs, where a zero weight cancels a log of -inf."""
    return float((weights[weights > 0] * logs[weights > 0]).sum())
