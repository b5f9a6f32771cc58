"""The interface through which a stack of models reads a numeric family: a log-density that is quadratic in the values.

In a *stack*, every array of an emission has a leading axis with an entry for each model, and every array of the
data's summary has the shape (models, 1, D). The M-step, prior and momentum of the built-in families accept stacks.
"""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from spark_bw.data.summaries import Array
from spark_bw.emissions.protocol import Emission, Prior, SufficientStatistics


class QuadraticTerms(NamedTuple):
    """The log-density Σ constants + r[a] (slopes + curvatures r[b]), over F pairs (a, b) of columns; r = x - centers.

    The arrays have a row for each state, or for each component of each state. A term with a missing value is 0.
    """

    centers: Array  # (..., rows, D)
    constants: Array  # (..., rows, F)
    slopes: Array | float = 0.0
    curvatures: Array | float = 0.0


class QuadraticEmission(Emission):
    """A numeric family whose models can be trained in stacks."""

    has_separable_columns: ClassVar[bool] = (
        True  # otherwise a stack takes no step in which only some values are missing
    )

    @abstractmethod
    def build_terms(self) -> QuadraticTerms:
        """Returns the log-density, without the term of `compute_base_logs`."""

    @abstractmethod
    def convert_sums(self, count: Array, first: Array, second: Array) -> SufficientStatistics:
        """Returns the statistics for Σ γ, Σ γ r[a] and Σ γ r[a] r[b], each of shape (..., rows, F)."""

    def list_column_pairs(self) -> Array:
        """Returns each term's pair of columns, of shape (F, 2)."""
        return np.arange(self.dimensions).repeat(2).reshape(-1, 2)

    def get_component_weights(self) -> Array | None:
        """Returns a mixture's weights, of shape (..., N, C)."""
        return None

    def find_degenerate(self, prior: Prior, occupancy: Array) -> Array:
        """Returns a mask, with the stack's axis first, that is set wherever `list_warnings` has a message."""
        return np.zeros(occupancy.shape, bool)

    @staticmethod
    def compute_base_logs(values: Array) -> Array | None:
        """Returns the term of the log-density that no parameter affects: (T,) for `values` of shape (T, D)."""
        return None


def draw_shifts(states: Array, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Returns (N, D) shifts of the means in standard deviations, of length below 0.8, and 0 outside `states`."""
    shifts = np.zeros(shape[-2:])
    shifts[states] = rng.normal(size=(len(states), shape[-1]))
    scaled: Array = 0.8 * shifts / np.sqrt(1 + (shifts**2).sum(1, keepdims=True))
    return scaled
