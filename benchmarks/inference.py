"""`score`, `posteriors` and `decode` on one core, against hmmlearn's faster mode.

A full run takes an estimated 3 minutes.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import geometric_mean

import numpy as np
from harness import Row, Settings, measure_seconds, run_sections
from hmmlearn_baseline import METHOD_NAMES, build_baseline, stack_sequences
from threadpoolctl import threadpool_limits
from workloads import build_random_model, sample_sequences

import spark_bw as bw

SHAPES = [(2, 4), (4, 16), (8, 64), (16, 1000), (64, 1000), (256, 1000)]  # states and symbols
FAMILIES = ("categorical", "gaussian", "gaussian-full", "gaussian_mixture", "poisson")


def measure_speedup(model: bw.HMM, method_name: str, sequences: list[np.ndarray], baseline_steps: float) -> float:
    """Returns hmmlearn's time per observation, on the first `baseline_steps` steps, over ours on all `sequences`."""
    step_count = sum(map(len, sequences))
    fraction = min(baseline_steps / step_count, 1)
    head = sequences[: max(round(fraction * len(sequences)), 1)]
    values, lengths = stack_sequences([head[0][: int(baseline_steps)]] if len(head) == 1 else head)
    calls = [partial(getattr(model, method_name), sequences, threads=1)]
    for implementation in ("scaling", "log") if step_count <= 1000 else ("scaling",):
        calls.append(
            partial(getattr(build_baseline(model, implementation), METHOD_NAMES[method_name]), values, lengths)
        )
    repeats = int(np.clip(3e5 / step_count / model.parameters.states, 1, 10))
    # The calls are interleaved, since a shared machine's speed drifts.
    seconds = np.min([[measure_seconds(call, repeats) for call in calls] for _ in range(3)], axis=0)
    return float(seconds[1:].min() / len(values) / (seconds[0] / step_count))


def compare_state_counts(step_count: float, shapes: Sequence[tuple[int, int]], settings: Settings) -> Iterator[Row]:
    """Larger models get fewer steps, which bounds the time and the size of the posteriors."""
    yield f"up to {step_count:,.0f} steps, by states", *(states for states, _ in shapes), "geometric mean"
    speedups: dict[str, list[float]] = {}
    for states, symbol_count in shapes:
        model = build_random_model(states, symbol_count)
        sequences = sample_sequences(model, settings.scale_size(min(step_count, 3e9 / states**2)))
        for label, data in (("", sequences), (" of one sequence", [np.concatenate(sequences)])):
            for name in METHOD_NAMES:
                speedup = measure_speedup(model, name, data, min(2e8 / states**2, 1e6))
                speedups.setdefault(f"`{name}`{label}", []).append(speedup)
    for label, row in speedups.items():
        yield label, *(f"{speedup:.0f}" for speedup in row), f"{geometric_mean(row):.1f}"


def compare_short_calls(settings: Settings) -> Iterator[Row]:
    yield "least speedup on one sequence of 10, 100 or 1,000 steps", *(f"`{name}`" for name in METHOD_NAMES)
    for family in FAMILIES:
        models = [build_random_model(*shape, family) for shape in ((2, 2), (5, 3), (12, 8), (40, 5))]
        cases = [(model, model.sample(1, steps)) for model in models for steps in (10, 100, 1000)]
        least = [min(measure_speedup(model, name, data, 1000) for model, data in cases) for name in METHOD_NAMES]
        yield f"`{family}`", *(f"{speedup:.2f}" for speedup in least)


SECTIONS = {
    "short": compare_short_calls,
    "medium": partial(compare_state_counts, 1e5, SHAPES[:4]),
    "large": partial(compare_state_counts, 1e7, SHAPES),
}

if __name__ == "__main__":
    with threadpool_limits(1):
        run_sections(__doc__, SECTIONS)
