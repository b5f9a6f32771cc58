"""The E-step with the Gaussian density inside the recursions."""

import numpy as np
import pytest

import spark_bw as bw
from spark_bw.inference import fused_density
from tests.emissions.cases import estimate_gaussian
from tests.reference import assert_close, build_model_dict, compute_log_densities, draw_model_dict, solve_by_recursion

pytestmark = pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")


@pytest.fixture
def fused_results(monkeypatch):
    """Lowers the size limit, and records whether each fused pass was accurate."""
    results, build_statistics = [], fused_density.ExpandedDensity.build_statistics

    def record_result(density, buffers):
        results.append((statistics := build_statistics(density, buffers)) is not None)
        return statistics

    monkeypatch.setattr(fused_density, "MIN_FUSED_STEPS", 4)
    monkeypatch.setattr(fused_density.ExpandedDensity, "build_statistics", record_result)
    return results


def assert_update_matches_reference(content, sequences):
    entry = content["emissions"][0]
    results = [solve_by_recursion(content, compute_log_densities(entry, steps)) for steps in sequences]
    model = bw.fit(sequences, init=content, plain=True, max_iter=1, tol=0)
    assert_close(model.training.history[0], sum(result.score for result in results), 1e-12)
    assert_close(model.start, np.mean([result.gamma[0] for result in results], 0), 1e-10)
    gamma = np.vstack([result.gamma for result in results])
    for name, expected in estimate_gaussian(entry, np.vstack(sequences), gamma).items():
        assert_close(getattr(model.emissions[0], name), expected, 1e-9, 0)


@pytest.mark.parametrize(("states", "dimensions", "offset"), [(1, 1, 0), (3, 2, 1e6), (9, 5, 0)])
def test_update_matches_reference_on_ragged_and_windowed_sequences(fused_results, states, dimensions, offset):
    rng = np.random.default_rng(states)
    means = offset + rng.normal(size=(states, dimensions))
    entry = {"family": "gaussian", "means": means, "variances": rng.uniform(0.5, 2, means.shape)}
    chain = draw_model_dict(rng, states, 2)
    lengths = [2100, 1, 2, 3, 16, 17, 33, *rng.integers(1, 40, 14)]
    sequences = [offset + rng.normal(size=(length, dimensions)) for length in lengths]
    assert_update_matches_reference(build_model_dict(chain["start"], chain["transitions"], entry), sequences)
    assert fused_results and all(fused_results)


@pytest.mark.parametrize(
    ("distance", "deviation", "has_missing"), [(1e3, 1, False), (20, 1e-2, False), (3, 1, True)], ids=str
)
def test_cancellation_and_missing_values_use_the_exact_density(fused_results, distance, deviation, has_missing):
    rng = np.random.default_rng(0)
    entry = {"family": "gaussian", "means": [[1], [distance]], "variances": [[1], [1]]}
    sequences = [rng.choice([1, distance], (30, 1)) + deviation * rng.normal(size=(30, 1)) for _ in range(4)]
    sequences[2][5] = np.nan if has_missing else 1
    assert_update_matches_reference(build_model_dict([0.5, 0.5], [[0.7, 0.3], [0.4, 0.6]], entry), sequences)
    assert not any(fused_results)


def test_unreachable_state_keeps_its_parameters(fused_results):
    entry = {"family": "gaussian", "means": [[0], [3]], "variances": [[1], [2]]}
    sequence = np.random.default_rng(0).normal(size=(50, 1)).astype(np.float32)
    model = bw.fit([sequence], init=build_model_dict([1, 0], [[1, 0], [0, 1]], entry), plain=True, max_iter=1)
    assert_close(model.emissions[0].means, [[sequence.astype(float).mean()], [3]])
    assert_close(model.emissions[0].variances, [[sequence.astype(float).var()], [2]])
    assert all(fused_results) and fused_results
