"""The underflow guard and the log-space fallback, on sequences for which scaling alone gives wrong results."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spark_bw as bw
from spark_bw.inference import log_space
from tests.reference import assert_matches_reference, build_categorical_dict, build_model_dict, solve_by_recursion

LEFT_TO_RIGHT_CHAIN = [1, 0], [[0.99, 0.01], [0, 1]]
IDENTITY_CHAIN = [0.5, 0.5], [[1, 0], [0, 1]]
EMISSION = build_categorical_dict([[0.9, 0.1], [0.1, 0.9]])


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.integers(2, 5), st.booleans())
def test_sequences_that_underflow_match_reference(seed, states, is_identity):
    """Long runs of one symbol make a state's α underflow, and later runs need that state."""
    rng = np.random.default_rng(seed)
    transitions = np.eye(states) + (0 if is_identity else np.triu(rng.choice([0, 1e-2, 1e-200], (states, states)), 1))
    transitions /= transitions.sum(1, keepdims=True)
    emissions = np.eye(states) + rng.choice([1e-1, 1e-3, 1e-25], (states, states))
    emissions /= emissions.sum(1, keepdims=True)
    model = build_model_dict(np.ones(states) / states, transitions, build_categorical_dict(emissions))
    sequences = [np.repeat(rng.integers(states, size=3), rng.integers(5, 400, 3)).tolist() for _ in range(2)]
    assert_matches_reference(model, sequences, solve_by_recursion, atol=1e-9)


@pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")
@pytest.mark.parametrize(
    ("chain", "sequence", "expected"),
    [
        (LEFT_TO_RIGHT_CHAIN, [1] * 400 + [0] * 800, -1017.371539),
        (IDENTITY_CHAIN, [1] * 400 + [0] * 1200 + [1] * 400, -1969.193840),
    ],
)
def test_log_likelihood_is_exact_when_an_underflowed_state_is_needed_later(fit, chain, sequence, expected):
    model = build_model_dict(*chain, EMISSION)
    trained = fit([sequence, [0, 1]], init=model, plain=True, max_iter=1)
    hmm = bw.HMM.from_dict(model)
    assert hmm.score([sequence])[0] == pytest.approx(expected, abs=1e-6)
    assert trained.training.history[0] - hmm.score([[0, 1]])[0] == pytest.approx(expected, abs=1e-6)
    assert_matches_reference(model, [sequence], solve_by_recursion, atol=1e-9)


@pytest.mark.parametrize("prefix_length", [0, 700, 1023, 1900])
@pytest.mark.parametrize("chain", [LEFT_TO_RIGHT_CHAIN, IDENTITY_CHAIN])
def test_underflow_across_window_boundaries_matches_reference(chain, prefix_length, monkeypatch):
    monkeypatch.setattr(log_space, "WINDOW_CELLS", 2000)
    sequence = [None] * prefix_length + [1] * 400 + [0] * 2400 + [1] * 400
    assert_matches_reference(build_model_dict(*chain, EMISSION), [sequence], solve_by_recursion, atol=1e-9)
