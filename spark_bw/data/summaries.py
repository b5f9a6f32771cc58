"""Model-independent summaries of one channel, which are additive over blocks."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from spark_bw.data.symbols import argsort_symbols, unify_symbol_types
from spark_bw.errors import InputError
from spark_bw.options import MAX_SYMBOLS

Array = NDArray[Any]
_RELATIVE_VARIANCE_FLOOR = 1e-9  # a fraction of the column's variance


def has_no_zeros(array: Array) -> bool:
    """Returns `array.all()`, in a fifth of its time for the small arrays of a model."""
    return bool(np.count_nonzero(array) == array.size)


def divide_safely(numerator: Array | float, denominator: Array, default: Array | float = 0.0) -> Array:
    """Returns numerator / denominator where the denominator is positive, and `default` elsewhere."""
    if has_no_zeros(is_positive := denominator > 0):
        return numerator / denominator
    return np.where(is_positive, numerator / np.where(is_positive, denominator, 1.0), default)


@dataclass(frozen=True)
class Moments:
    """Weighted central moments. Unlike raw power sums, they lose no precision when the mean is large.

    Attributes:
        count: The total weight of the observed values, in the shape of `mean`.
        mean: The weighted mean, of shape (D,) or (N, D).
        scatter: The weighted sum of squared deviations from `mean`, in its shape, or (N, D, D) for full covariances.
    """

    count: Array
    mean: Array
    scatter: Array

    def __add__(self, other: "Moments") -> "Moments":
        count, delta = self.count + other.count, other.mean - self.mean
        fraction = divide_safely(other.count, count)
        weighted = delta * fraction * self.count
        correction = weighted * delta if self.scatter.ndim == delta.ndim else weighted[..., None] * delta[..., None, :]
        # Updating the mean that has the larger weight minimizes the rounding error.
        mean_from_other = other.mean - delta * divide_safely(self.count, count)
        mean = np.where(fraction > 0.5, mean_from_other, self.mean + delta * fraction)
        return Moments(count, mean, self.scatter + other.scatter + correction)


@dataclass(frozen=True)
class NumberSummary:
    """The summary of a numeric channel. Every array has shape (D,).

    Attributes:
        moments: The weighted count, mean and scatter of each column.
        difference_weight: The total weight of the steps whose value differs from the previous step's.
        log_difference_sum: The weighted sum of the logarithms of those absolute differences.
    """

    moments: Moments
    difference_weight: Array
    log_difference_sum: Array

    def __add__(self, other: "NumberSummary") -> "NumberSummary":
        differences = (
            self.difference_weight + other.difference_weight,
            self.log_difference_sum + other.log_difference_sum,
        )
        return NumberSummary(self.moments + other.moments, *differences)

    @property
    def observed_weight(self) -> Array:
        """The total weight of the observed values in each column."""
        return self.moments.count

    @cached_property
    def variance(self) -> Array:
        """The variance of each column. For a constant column it is the squared value, or 1 if that is 0."""
        variance = divide_safely(self.moments.scatter, self.moments.count)
        squared_mean = self.moments.mean**2
        return np.where(variance > 1e-28 * squared_mean, variance, np.where(squared_mean > 0, squared_mean, 1.0))

    @cached_property
    def variance_floor(self) -> Array:
        """The lower bound on a state's variance in each column."""
        return _RELATIVE_VARIANCE_FLOOR * self.variance

    @cached_property
    def local_variance(self) -> Array:
        """The within-state variance, estimated from the differences between consecutive steps.

        For Gaussian noise, the geometric mean of the absolute differences is σ / 1.335.
        """
        geometric_mean = np.exp(divide_safely(self.log_difference_sum, self.difference_weight, -np.inf))
        return np.clip((1.335 * geometric_mean) ** 2, self.variance_floor, self.variance)


@dataclass(frozen=True)
class SymbolSummary:
    """The summary of a categorical channel.

    Attributes:
        symbols: The distinct canonical symbols that occur.
        counts: The weighted count of each symbol.
    """

    symbols: pa.Array
    counts: Array

    def __add__(self, other: "SymbolSummary") -> "SymbolSummary":
        encoded = pc.dictionary_encode(pa.concat_arrays(unify_symbol_types(self.symbols, other.symbols)))
        if len(encoded.dictionary) > MAX_SYMBOLS:
            raise InputError(
                f"The data has more than the limit of {MAX_SYMBOLS:,} distinct symbols. "
                "If they are ids or measurements, select another column (--value) or family (--emissions)."
            )
        counts = np.bincount(encoded.indices.to_numpy(), np.concatenate([self.counts, other.counts]))
        return SymbolSummary(encoded.dictionary, counts)

    @property
    def observed_weight(self) -> Array:
        """The total weight of the observed values, of shape (1,)."""
        return self.counts.sum(-1, keepdims=True)

    def sort_symbols(self) -> "SymbolSummary":
        if self.symbols.type == pa.int64() and (np.diff(self.symbols.to_numpy()) > 0).all():
            return self
        order = argsort_symbols(self.symbols)
        return SymbolSummary(self.symbols.take(order), self.counts[order])


Summary = NumberSummary | SymbolSummary
