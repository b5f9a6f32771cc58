"""The Gaussian family, and the priors and floors that it shares with the full-covariance and mixture families."""

import numpy as np
import pytest

import spark_bw as bw
from tests.emissions.cases import build_true_model
from tests.reference import (
    CHAIN,
    assert_close,
    assert_matches_reference,
    build_model,
    build_model_dict,
    flatten_parameters,
    solve_by_enumeration,
    solve_by_recursion,
)

pytestmark = pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")


def build_unit_variance_entry(means):
    return {"family": "gaussian", "means": [[mean] for mean in means], "variances": [[1]] * len(means)}


def test_outlier_does_not_underflow():
    hmm = build_model(*CHAIN, build_unit_variance_entry([0, 3]))
    assert hmm.score([[0, 60, 3]])[0] == pytest.approx(-1629.632393, abs=1e-6)


def test_observation_that_fits_only_an_unreachable_state_does_not_underflow():
    content = build_model_dict([1, 0], [[0.5, 0.5], [0, 1]], build_unit_variance_entry([0, 60]))
    assert bw.HMM.from_dict(content).score([[60, 60]])[0] == pytest.approx(-1802.531024, abs=1e-6)
    assert_matches_reference(content, [np.array([[60.0], [60], [60], [0], [0], [0], [0]])], solve_by_enumeration)


def test_high_dimensional_density_does_not_underflow():
    entry = {"family": "gaussian", "means": np.outer([0, 0.1], np.ones(900)), "variances": np.ones((2, 900))}
    sequences = [np.random.default_rng(0).normal(size=(20, 900))]
    assert_matches_reference(build_model_dict(*CHAIN, entry), sequences, solve_by_recursion)


@pytest.mark.parametrize(
    ("sequence", "variance"), [(1e9 + np.array([-1, 0, 1, 2]), 1.25), (np.array([300, 310, 320, 330], np.int16), 125)]
)
def test_statistics_are_centered_and_in_float64(sequence, variance):
    hmm = bw.fit([sequence], init=build_model([1], [[1]], build_unit_variance_entry([0])), plain=True, max_iter=1)
    assert hmm.emissions[0].variances[0, 0] == pytest.approx(variance, rel=1e-9)


def test_variance_prior_follows_the_scale_of_the_data():
    hmm = bw.fit([[-2e-4, -1e-4, 1e-4, 2e-4] * 25], states=1)
    assert hmm.emissions[0].variances[0, 0] == pytest.approx(2.5e-8, rel=0.01)


def test_variance_prior_ignores_the_distance_between_states():
    hmm = bw.fit([np.repeat([0, 1e4, 0, 1e4], 200) + np.random.default_rng(0).normal(size=800)], states=2)
    assert_close(hmm.emissions[0].variances, 1, atol=0.2)


@pytest.mark.parametrize("family", ["gaussian", "gaussian-full", "gaussian_mixture"])
def test_training_is_equivariant_to_column_scaling(family):
    sequences, scales = build_true_model(family).sample(30, 40), np.array([2.0**-20, 1, 2.0**20])
    original = bw.fit(sequences, states=2, emissions=family, restarts=1)
    scaled = bw.fit([sequence * scales for sequence in sequences], states=2, emissions=family, restarts=1)
    assert_close(scaled.transitions, original.transitions, 1e-8)
    assert_close(scaled.emissions[0].means / scales, original.emissions[0].means, 1e-8, 1e-10)


def test_unused_state_keeps_its_parameters_and_warns():
    initial = build_model(*CHAIN, build_unit_variance_entry([0, 900]))
    with pytest.warns(bw.TrainingWarning, match="unused: 1"):
        (emission,) = bw.fit([[-1.0, 0, 1, 2]], init=initial, plain=True, max_iter=1).emissions
    assert_close([emission.means[:, 0], emission.variances[:, 0]], [[0.5, 900], [1.25, 1]])


@pytest.mark.parametrize(
    ("family", "slope"), [("gaussian", 0), ("gaussian-full", 0), ("gaussian_mixture", 0), ("gaussian-full", 2)]
)
def test_warning_names_a_constant_or_collinear_column(family, slope):
    column = np.random.default_rng(0).normal(size=300)
    with pytest.warns(bw.TrainingWarning, match=r"floor.*'1'|'1'.*floor"):
        hmm = bw.fit([np.column_stack([column, 7 + slope * column])], states=2, emissions=family, restarts=2)
    assert np.isfinite(flatten_parameters(hmm)).all() and np.isfinite(hmm.training.log_likelihood)
