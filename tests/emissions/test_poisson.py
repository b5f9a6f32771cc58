import numpy as np

import spark_bw as bw
from tests.emissions.cases import build_true_model
from tests.reference import assert_close, assert_matches_reference, build_model, solve_by_enumeration

# The number of major earthquakes in each year from 1900 to 2006. The counts were published by Zucchini, MacDonald and
# Langrock. The expected log-likelihoods were computed with hmmlearn, and agree with every digit of tables 4.1 and
# 4.2 in Zucchini and MacDonald's book, as quoted in lecture slides.
EARTHQUAKE_COUNTS = [
    13, 14, 8, 10, 16, 26, 32, 27, 18, 32, 36, 24, 22, 23, 22, 18, 25, 21, 21, 14, 8, 11, 14, 23, 18, 17, 19, 20,
    22, 19, 13, 26, 13, 14, 22, 24, 21, 22, 26, 21, 23, 24, 27, 41, 31, 27, 35, 26, 28, 36, 39, 21, 17, 22, 17, 19,
    15, 34, 10, 15, 22, 18, 15, 20, 15, 22, 19, 16, 30, 27, 29, 23, 20, 16, 21, 21, 25, 16, 18, 15, 18, 14, 10, 15,
    8, 15, 6, 11, 8, 7, 18, 16, 13, 12, 13, 20, 15, 16, 12, 18, 15, 16, 13, 15, 16, 11, 11,
]  # fmt: skip


def fit_earthquakes(transitions, rates):
    """Runs 300 plain EM updates from a uniform initial distribution."""
    emission = {"family": "poisson", "rates": [[rate] for rate in rates]}
    initial = build_model(np.ones(len(rates)) / len(rates), transitions, emission)
    hmm = bw.fit([EARTHQUAKE_COUNTS], init=initial, plain=True, max_iter=300, tol=0)
    assert hmm.training.observations == 107
    return hmm, [hmm.training.history[update] for update in (0, 1, 300)]


def test_two_state_earthquake_model_matches_published_fit():
    hmm, log_likelihoods = fit_earthquakes([[0.9, 0.1], [0.1, 0.9]], [10, 30])
    assert_close(log_likelihoods, [-413.2754196229, -343.7602341119, -341.8787010117], 1e-11)
    assert_close(hmm.emissions[0].rates[:, 0], [15.421, 26.018], atol=1e-3)


def test_three_state_earthquake_model_matches_published_fit():
    hmm, log_likelihoods = fit_earthquakes([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8]], [10, 20, 30])
    assert_close(log_likelihoods, [-342.9078075573, -332.1214297900, -328.5274833802], 1e-11)
    assert_close(hmm.emissions[0].rates[:, 0], [13.134, 19.713, 29.710], atol=1e-3)
    assert_close([hmm.free_parameters, hmm.training.aic, hmm.training.bic], [11, 679.055, 708.456], atol=1e-3)


def test_large_count_does_not_underflow():
    sequences = [np.array([[1, 10**6], [3, 2]])]
    assert_matches_reference(build_true_model("poisson").to_dict(), sequences, solve_by_enumeration, atol=1e-8)
