"""The M-step: rows with no counts, constraints, and the number of free parameters."""

import numpy as np
import pytest
from scipy.optimize import minimize

import spark_bw as bw
from tests.reference import (
    CHAIN,
    EMISSIONS,
    assert_close,
    build_categorical_dict,
    build_model,
    build_small_model,
    build_sticky_model,
    sample_ragged_sequences,
)

pytestmark = pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")


def test_row_with_no_counts_keeps_its_values(fit):
    hmm = fit(
        [[0, 0, 0, 1]], init=build_model(*CHAIN, build_categorical_dict([[1, 0], [0, 1]])), plain=True, max_iter=1
    )
    assert_close(hmm.transitions, [[2 / 3, 1 / 3], [0.35, 0.65]])


def test_one_step_sequences_update_the_initial_distribution_but_not_the_transitions(fit):
    hmm = fit([[0], [2], [1]], init=build_small_model(), plain=True, max_iter=1)
    assert_close(hmm.start, [0.653704, 0.346296], atol=1e-6)
    assert hmm.transitions.tolist() == CHAIN[1]


@pytest.mark.parametrize("options", [{"freeze": "transitions[0,1]"}, {"dwell": 20}])
def test_constrained_update_matches_a_numerical_optimizer(options):
    initial = build_model(
        [1 / 3] * 3, np.full((3, 3), 0.01) + 0.97 * np.eye(3), build_sticky_model().to_dict()["emissions"][0]
    )
    data = sample_ragged_sequences(build_sticky_model(stay=0.5), 50, 40)
    counts = initial.expected_counts(data).transitions[0] / 100
    bounds = [(0.95, 1), (1e-9, 1), (1e-9, 1)] if "dwell" in options else [(1e-9, 1), (0.01, 0.01), (1e-9, 1)]
    optimum = minimize(lambda p: -counts @ np.log(p), initial.transitions[0], bounds=bounds, tol=1e-14,
                    constraints={"type": "eq", "fun": lambda p: p.sum() - 1})  # fmt: skip
    assert_close(bw.fit(data, init=initial, plain=True, max_iter=1, **options).transitions[0], optimum.x, atol=1e-6)


def test_free_parameters_exclude_frozen_values_and_structural_zeros():
    data = [[0, 1, 2, 2]]
    assert bw.fit(data, init=build_small_model(), freeze="start,transitions", max_iter=1).free_parameters == 4
    assert build_model([1, 0], [[0.8, 0.2], [0, 1]], build_categorical_dict(EMISSIONS)).free_parameters == 5
    frozen = bw.fit(data, init=build_small_model(), freeze="emissions", max_iter=1)
    assert frozen.free_parameters == 3 and frozen.emissions[0].probabilities.tolist() == EMISSIONS
