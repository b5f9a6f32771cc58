"""A custom emission family: exponentially distributed waiting times."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import spark_bw as bw


@bw.register_family
@dataclass(frozen=True, eq=False)
class Exponential(bw.Emission):
    """The fields are the parameters, and their names are the keys in the model file.

    N is the number of states, D of columns and T of steps. NaN in `values` is a missing value.
    """

    family = "exponential"
    means: np.ndarray  # (N, D)

    @classmethod
    def blank(cls, states: int, data: Any, components: int) -> "Exponential":
        """Gives every state the mean of the data."""
        return cls(np.tile(data.moments.mean, (states, 1)))

    def log_likelihoods(self, values: np.ndarray) -> np.ndarray:
        """Returns log-densities of shape (T, N) for `values` of shape (T, D)."""
        return np.nansum(-values[:, None] / self.means - np.log(self.means), axis=2)

    def statistics(self, values: np.ndarray, gamma: np.ndarray) -> np.ndarray:
        """Returns the count and the sum of the observed values, weighted by the posteriors `gamma` (T, N)."""
        return np.stack([gamma.T @ ~np.isnan(values), gamma.T @ np.nan_to_num(values)])

    def updated(self, statistics: np.ndarray, prior: Any) -> "Exponential":
        """Runs the M-step. A state with no data keeps its means."""
        counts, sums = statistics
        return replace(self, means=np.divide(sums, counts, out=self.means.copy(), where=sums > 0))

    def sample(self, states: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Draws one observation from each of `states`, of shape (T, D)."""
        return random.exponential(self.means[states])


if __name__ == "__main__":
    waiting_times = [np.random.default_rng(seed).exponential(np.repeat([1, 30, 1, 30], 25)) for seed in range(30)]
    model = bw.fit(waiting_times, states=2, emissions="exponential", engine="spark")
    print(model)
