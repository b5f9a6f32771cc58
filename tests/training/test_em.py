"""The EM loop: published results, convergence and momentum."""

import numpy as np
import pytest
from hmmlearn.hmm import CategoricalHMM
from hypothesis import given, settings
from hypothesis import strategies as st

import spark_bw as bw
from spark_bw.training.callbacks import Callback
from tests.corpora import read_shared_lines, require_shared_file
from tests.reference import (
    CHAIN,
    assert_close,
    build_categorical_dict,
    build_model,
    build_small_model,
    build_sticky_model,
    draw_model_dict,
    flatten_parameters,
    sample_ragged_sequences,
)

pytestmark = pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")


def test_biofam_matches_the_published_log_likelihood(fit):
    history = fit(
        read_shared_lines("biofam.txt"),
        init=require_shared_file("biofam_start.json"),
        plain=True,
        max_iter=150,
        tol=0,
        partitions=1,
    ).training.history
    assert_close(
        [history[k] for k in (0, 1, 10, 150)],
        [-32369.2449814575, -23722.4714717190, -17006.1132864101, -16781.9914893669],
        1e-11,
    )


def test_ice_cream_matches_the_published_spreadsheet(fit):
    """The observations, the initial model and the results are from Jason Eisner's teaching spreadsheet (2002).

    The expected values were computed to 10 decimals with hmmlearn, and agree with every published digit.
    """
    observations = [2, 3, 3, 2, 3, 2, 3, 2, 2, 3, 1, 3, 3, 1, 1, 1, 2, 1, 1, 1, 3, 1, 2, 1, 1, 1, 2, 3, 3, 2, 3, 2, 2]
    emission = build_categorical_dict([[0.7, 0.2, 0.1], [0.1, 0.2, 0.7]], symbols=[1, 2, 3])
    initial = build_model([0.5, 0.5], [[0.8, 0.1], [0.1, 0.8]], emission, end=[0.1, 0.1], states=["cold", "hot"])
    hmm = fit([observations], init=initial, plain=True, max_iter=10, tol=0)
    assert_close([hmm.training.history[k] for k in (0, 1, 10)], [-41.5378178211, -36.7422925932, -35.3342724478], 1e-11)
    assert_close(hmm.emissions[0].probabilities[0], [0.6407041022, 0.1480871011, 0.2112087967])
    assert hmm.states == ["cold", "hot"] and hmm.training.updates == 10


@pytest.mark.parametrize("partitions", [1, 5])
def test_updates_match_hmmlearn(fit, partitions):
    initial = bw.HMM.from_dict(draw_model_dict(np.random.default_rng(0), 5, 6))
    data = sample_ragged_sequences(build_sticky_model(), 200, 60)
    reference = CategoricalHMM(5, n_iter=4, tol=-np.inf, init_params="", implementation="log")
    reference.startprob_, reference.transmat_ = initial.start, initial.transitions
    reference.emissionprob_ = initial.emissions[0].probabilities
    reference.fit(np.concatenate(data)[:, None], [len(sequence) for sequence in data])
    hmm = fit(data, init=initial, plain=True, max_iter=4, tol=0, partitions=partitions)
    assert_close(hmm.start, reference.startprob_)
    assert_close(hmm.transitions, reference.transmat_)
    assert_close(hmm.emissions[0].probabilities, reference.emissionprob_)
    assert_close(hmm.training.history[:4], list(reference.monitor_.history))


@pytest.mark.parametrize("plain", [True, False])
def test_error_names_the_sequence_with_probability_zero(fit, plain):
    with pytest.raises(bw.InputError, match=r"sequence at index 1: .*probability zero"):
        fit(
            [[0, 1, 1, 0], [0, 2]],
            init=build_model(*CHAIN, build_categorical_dict([[0.6, 0.4, 0], [0.3, 0.7, 0]])),
            plain=plain,
        )


def test_tolerance_is_per_observation(fit):
    data = sample_ragged_sequences(build_small_model(), 30, 30)
    original, replicated = (fit(data * copies, init=build_small_model(), plain=True, tol=3e-4) for copies in (1, 50))
    assert original.training.updates == replicated.training.updates > 1 and original.training.stop_reason == "converged"
    assert_close(flatten_parameters(original), flatten_parameters(replicated))


def test_default_tolerance_is_the_same_on_large_data():
    data = build_sticky_model(2, 4, stay=0.6).sample(17_000, 1000)
    default, explicit = (bw.fit(data, states=2, restarts=1, **options).training for options in ({}, {"tol": 1e-6}))
    assert default.tol == 1e-6 and default.history == explicit.history


@pytest.mark.parametrize("plain", [True, False])
def test_max_iter_stops_training_with_a_warning(fit, plain):
    data = sample_ragged_sequences(build_sticky_model(), 50, 30)
    with pytest.warns(bw.TrainingWarning, match="max_iter"):
        hmm = fit(data, states=3, plain=plain, max_iter=2, tol=1e-12)
    assert (hmm.training.stop_reason, hmm.training.updates) == ("max_iter", 2)
    assert hmm.training.log_likelihood == pytest.approx(hmm.score(data).sum(), rel=1e-12)


@pytest.mark.filterwarnings("error")
def test_requested_number_of_updates_gives_no_warning():
    training = bw.fit(sample_ragged_sequences(build_sticky_model(), 50, 30), states=3, max_iter=2, tol=0).training
    assert (training.updates, training.warnings, training.tol) == (2, [], 0)


def test_training_continues_while_the_prior_lowers_the_likelihood(fit):
    data = sample_ragged_sequences(build_sticky_model(), 20, 20)
    maximum_likelihood = bw.fit(data, states=3, plain=True, tol=1e-10)
    history = fit(data, init=maximum_likelihood, smoothing=20, tol=1e-4).training.history
    assert history[2] < history[1] < history[0]


class ObjectiveRecorder(Callback):
    def __init__(self):
        self.objectives = []

    def on_iteration(self, stage, em_states):
        self.objectives.append(em_states[0].objective)


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.booleans(), st.sampled_from([None, 3]), st.sampled_from([0, 0.1, 5]))
def test_momentum_is_monotonic_and_keeps_zeros_and_frozen_values(seed, end, dwell, smoothing):
    rng = np.random.default_rng(seed)
    content = draw_model_dict(rng, 3, 4, end)
    content["transitions"][0][:2] = [sum(content["transitions"][0][:2]), 0]
    initial, callback = bw.HMM.from_dict(content), ObjectiveRecorder()
    freeze = ["transitions[1,2]", "emissions[2,3]", "start"]
    hmm = bw.fit(
        sample_ragged_sequences(build_sticky_model(3, 4), 30, 30, seed),
        init=initial,
        freeze=freeze,
        dwell=dwell,
        smoothing=smoothing,
        max_iter=40,
        callback=callback,
    )
    assert (np.diff(callback.objectives) > -1e-9).all()
    assert hmm.transitions[0, 1] == 0 and hmm.transitions[1, 2] == initial.transitions[1, 2]
    assert hmm.emissions[0].probabilities[2, 3] == initial.emissions[0].probabilities[2, 3]
    assert np.array_equal(hmm.start, initial.start)
    assert_close([*hmm.parameters.transition_matrix.sum(1), *hmm.emissions[0].masses.sum(1)], 1)


def test_momentum_halves_the_pass_count():
    data = sample_ragged_sequences(build_small_model(), 300, 60)
    initial = bw.HMM.from_dict(draw_model_dict(np.random.default_rng(0), 3, 3))
    textbook, accelerated = (
        bw.fit(data, init=initial, plain=plain, tol=1e-7, max_iter=5000).training for plain in (True, False)
    )
    rejected_count = accelerated.passes - len(accelerated.history)
    assert (
        np.flatnonzero(np.array(accelerated.history) > textbook.history[-1])[0] + rejected_count < textbook.passes / 2
    )
