"""One EM iteration on one core, for each emission family, against hmmlearn's faster mode.

A full run takes an estimated 15 minutes.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import geometric_mean

import numpy as np
from harness import Row, Settings, measure_iteration, measure_pass, measure_seconds, run_sections
from hmmlearn_baseline import measure_baseline_iteration
from threadpoolctl import threadpool_limits
from workloads import build_random_model, sample_sequences

# A shape is the number of states, and the number of symbols or dimensions.
CATEGORICAL_SHAPES = [(2, 4), (4, 16), (8, 64), (16, 1000), (32, 300), (64, 1000), (256, 1000)]
UNALIGNED_SHAPES = [  # state counts that are not powers of two
    (3, 1000), (5, 4), (6, 30), (9, 64), (12, 200), (17, 4), (24, 64), (33, 64), (49, 100), (65, 30), (129, 500),
]  # fmt: skip
NUMERIC_SHAPES = [(3, 1), (3, 39), (8, 12), (16, 3), (32, 1), (32, 39)]
NUMERIC_FAMILIES = ("gaussian", "gaussian-full", "gaussian_mixture", "poisson", "bernoulli")


def choose_step_count(family: str, states: int, size: int) -> float:
    """Returns a data size that is inversely proportional to a step's estimated cost, within bounds."""
    emission_cost = 0 if family == "categorical" else size * (1 + size / 8 * (family == "gaussian-full"))
    step_count = 2.5e7 / (3 + 0.1 * states**2 + 0.3 * states * emission_cost) * (4 if states > 60 else 1)
    return np.clip(step_count, 20_000, 1.5e6 if family == "categorical" else 5e5)


def measure_family(family: str, shapes: Sequence[tuple[int, int]], settings: Settings) -> Iterator[Row]:
    is_categorical = family == "categorical"
    size_name = "symbols" if is_categorical else "dimensions"
    yield f"`{family}`: states", size_name, "ns per observation", "hmmlearn", "speedup"
    speedups = []
    for states, size in shapes:
        step_count = settings.scale_size(choose_step_count(family, states, size))
        sequences = sample_sequences(build_random_model(states, size, family, seed=1), step_count)
        model = build_random_model(states, size, family)
        # hmmlearn has no Bernoulli family, so its Poisson model of the same shape is the baseline.
        baseline_model = build_random_model(states, size, "poisson") if family == "bernoulli" else model
        baseline_sequences = sequences[: max(len(sequences) // 8, 12)]
        seconds = baseline_seconds = np.inf
        for _ in range(2):  # interleaved, since a shared machine's speed drifts
            seconds = min(seconds, measure_iteration(model, sequences, repeats=2))
            for implementation in ("scaling",) if is_categorical else ("scaling", "log"):
                baseline_seconds = min(
                    baseline_seconds, measure_baseline_iteration(baseline_model, baseline_sequences, implementation)
                )
        speedups.append(baseline_seconds / seconds)
        yield states, size, f"{seconds * 1e9:,.1f}", f"{baseline_seconds * 1e9:,.0f}", f"{speedups[-1]:.1f}"
    # A time is a difference of two measurements, so on tiny data it can be negative.
    yield "geometric mean", "", "", "", f"{geometric_mean(speedups):.1f}" if min(speedups) > 0 else "undefined"


def measure_matrix_product(settings: Settings) -> Iterator[Row]:
    """Measures the CPU's arithmetic limit. An observation needs 3 N² multiply-adds."""
    matrix = np.ones((1024, 1024))
    yield "operation", "multiply-adds per ns"
    yield "NumPy's float64 matrix product", f"{1024**3 / measure_seconds(lambda: matrix @ matrix, 9) / 1e9:.1f}"


def measure_long_sequence(settings: Settings) -> Iterator[Row]:
    """Compares two threads with one, on a single sequence."""
    model = build_random_model(8, 4)
    data = [model.sample(1, settings.scale_size(1e8))[0].astype(np.uint8)]
    yield f"one sequence of {len(data[0]):,} steps", "seconds on one thread", "on two", "speedup"
    for name, measure in (
        ("an iteration", lambda threads: measure_pass(data, model, 3, threads=threads)),
        ("`score`", lambda threads: measure_seconds(partial(model.score, data, threads=threads), 2)),
        ("`decode`", lambda threads: measure_seconds(partial(model.decode, data, threads=threads), 2)),
    ):
        one, two = measure(1), measure(2)
        yield name, f"{one:.2f}", f"{two:.2f}", f"{one / two:.2f}"


SECTIONS = {
    "long-sequence": measure_long_sequence,
    "matrix-product": measure_matrix_product,
    "categorical": partial(measure_family, "categorical", CATEGORICAL_SHAPES),
    "categorical-unaligned": partial(measure_family, "categorical", UNALIGNED_SHAPES),
    **{family: partial(measure_family, family, NUMERIC_SHAPES) for family in NUMERIC_FAMILIES},
}

if __name__ == "__main__":
    with threadpool_limits(1):
        run_sections(__doc__, SECTIONS)
