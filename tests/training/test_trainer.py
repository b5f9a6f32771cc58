"""Training from end to end: weights, groups, unknown symbols, missing values and invalid input."""

import numpy as np
import pandas as pd
import pytest

import spark_bw as bw
from tests.reference import (
    assert_close,
    build_small_model,
    build_sticky_model,
    flatten_parameters,
    sample_ragged_sequences,
)

pytestmark = pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")


def sample_zipf_sequences(sequence_count, seed):
    return list(np.random.default_rng(seed).zipf(1.3, (sequence_count, 12)) % 10**6)


@pytest.mark.parametrize("plain", [True, False])
def test_integer_weights_equal_copies(fit, plain):
    data = sample_ragged_sequences(build_sticky_model(), 40, 30)
    copied = fit(data + data[:10] * 2, states=3, plain=plain, max_iter=5)
    weighted = fit([*data, [99]], states=3, plain=plain, max_iter=5, weight=[3] * 10 + [1] * 30 + [0])
    assert_close(flatten_parameters(weighted), flatten_parameters(copied))


@pytest.mark.parametrize("weight", [1 / 1200, 1.5])
def test_scale_of_fractional_weights_does_not_change_the_model(weight):
    data = sample_zipf_sequences(100, 0)
    assert_close(
        flatten_parameters(bw.fit(data, states=1, weight=[weight] * 100)),
        flatten_parameters(bw.fit(data, states=1)),
        1e-3,
    )


def test_by_trains_a_model_for_each_group(fit, tmp_path):
    slow, fast = build_sticky_model(stay=0.9), build_sticky_model(stay=0.1)
    models = fit(slow.sample(40, 30) + fast.sample(40, 30), states=3, by=["slow"] * 40 + [7] * 40, restarts=2, tol=1e-3)
    models.save(tmp_path / "set.json")
    test_data = slow.sample(10, 30, seed=1) + fast.sample(10, 30, seed=1)
    classification = bw.load(tmp_path / "set.json").classify(test_data)
    assert classification.groups == [7, "slow"] and classification.best == ["slow"] * 10 + [7] * 10
    assert_close(classification.log_likelihoods[:, 1], models["slow"].score(test_data))


def test_unknown_mass_does_not_bias_classification_towards_a_small_group():
    models = bw.fit(
        sample_zipf_sequences(2000, 0) + sample_zipf_sequences(20, 1), states=1, by=["large"] * 2000 + ["small"] * 20
    )
    assert models.classify(sample_zipf_sequences(300, 2)).best.count("large") > 150


def test_listed_symbol_absent_from_new_data_scores_like_an_unseen_one():
    initial = bw.fit([*sample_zipf_sequences(300, 0), ["once"]], states=1)
    absent, unseen = bw.fit(sample_zipf_sequences(300, 1), init=initial).score([["once"], ["never"]])
    assert absent == pytest.approx(unseen, abs=0.1)


def test_empty_string_is_a_missing_observation():
    assert build_small_model().score([[0, "", 2]]) == pytest.approx([-2.064001], abs=1e-6)
    assert bw.fit([["a", "", "b"]], states=1).emissions[0].symbols == ["a", "b"]
    with pytest.raises(bw.InputError, match="index 1: it has no value to group by"):
        bw.fit([[0], [1]], states=1, by=["x", ""])


def test_missing_steps_do_not_raise_the_percentile_of_an_anomaly():
    hmm = bw.fit(build_sticky_model().sample(200, 20), states=2)
    assert hmm.percentile([["z", "z"], ["z", "z", *[None] * 60]]).tolist() == [0, 0]
    gaussian = bw.fit(np.random.default_rng(0).normal(size=(50, 10, 2)), states=1)
    assert gaussian.percentile([np.vstack([[9.0, np.nan], np.full((200, 2), np.nan)])]).tolist() == [0]


def test_one_step_sequences_train_with_a_warning():
    with pytest.warns(bw.TrainingWarning, match="one step long"):
        bw.fit([[0], [1], [0]], states=2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (["ACGT" * 10, "TTGA" * 10], "--tokens chars"),
        (pd.Series(["home", "cart"] * 20), "one word"),
        ([pd.DataFrame({"page": ["a", "b"] * 20, "user": [f"u{k}" for k in range(40)]})], "'user' .* looks like an id"),
        ([pd.DataFrame({"reading": np.arange(200) % 60})], "--value reading:poisson"),
    ],
)
def test_implausible_categorical_data_in_memory_is_refused(data, message):
    with pytest.raises(bw.InputError, match=message):
        bw.fit(data, states=2)
    assert len(bw.fit(data, states=1, emissions="categorical").states) == 1


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {"states": 2}, "no sequences"),
        ([[], []], {"states": 2}, "no sequences"),
        ([[None, None]], {"states": 2}, "is missing"),
        ([[0]], {}, "--states"),
        ([[0]], {"states": 5000}, "limit of 2048"),
        ([[0]], {"states": 2.5}, "must be an integer"),
        ([[0]], {"states": 2, "max_itr": 1}, "Did you mean 'max_iter'"),
        ([[0]], {"states": 2, "tol": -1}, "--tol cannot be -1"),
        ([[0]], {"states": 3, "init": build_small_model()}, "has 2 states"),
        ([[0]], {"init": build_small_model(), "emissions": "poisson"}, "cannot become poisson"),
        ([[0], [1]], {"states": 2, "weight": [1, -1]}, "index 1: its weight"),
        ([[0]], {"states": 2, "freeze": "start"}, "--init"),
        ([np.arange(200_000)], {"states": 2000}, "--max-symbols"),
    ],
)
def test_invalid_options_and_data_are_refused(data, options, message):
    with pytest.raises(bw.InputError, match=message):
        bw.fit(data, **options)
