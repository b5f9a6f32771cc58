import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

import spark_bw as bw
from tests import reference
from tests.corpora import read_shared_lines
from tests.reference import (
    CHAIN,
    EMISSIONS,
    assert_close,
    build_categorical_dict,
    build_model,
    build_small_model,
    build_sticky_model,
)


def test_an_empty_sequence_scores_zero_and_has_an_empty_path():
    data = [[0, 2], [], [1]]
    assert_close(build_small_model().score(data), [-2.233992, 0, -1.309333], atol=1e-6)
    assert [len(path) for path in build_small_model().decode(data)] == [2, 0, 1]
    assert build_small_model().posteriors(data)[1].shape == (0, 2)
    assert len(build_small_model().score([])) == 0 and build_small_model().decode([[]])[0].tolist() == []


@pytest.mark.parametrize("sequence", [[0, None, 2], [0, float("nan"), 2], np.array([0, np.nan, 2]), ["0", None, 2]])
def test_a_missing_step_still_takes_a_transition(sequence):
    assert build_small_model().score([sequence])[0] == pytest.approx(-2.064001, abs=1e-6)


def test_an_impossible_sequence_has_no_path():
    hmm = build_model(*CHAIN, build_categorical_dict([[0.6, 0.4, 0], [0.3, 0.7, 0]]))
    assert hmm.score([[0, 1, 1, 0], [0, 2], [9]]).tolist()[1:] == [-np.inf, -np.inf]
    assert hmm.decode([[0, 1, 1, 0], [0, 2]])[1] is None


def test_unseen_symbols_are_improbable_not_impossible():
    hmm = bw.fit([[0, 1, 3, 0, 1], [0, 3, 3, 1], [0, 0, 1, 3]] * 5, states=2)
    two, four, *known = hmm.score([[0, 2], [0, 4], [0, 0], [0, 1], [0, 3]])
    assert two == four and -np.inf < two < min(known)


def test_the_unknown_mass_is_shared_among_unlisted_symbols():
    emission = build_categorical_dict([[0.5, 0.1]]) | {"unknown": [0.4], "unknown_symbols": 100}
    assert build_model([1], [[1]], emission).score([["new"]])[0] == pytest.approx(np.log(0.004))


def test_viterbi_filtering_and_forecast():
    (path,), (score,) = build_small_model().decode([[0, 2, 2]], with_scores=True)
    assert path.tolist() == [0, 1, 1] and score == pytest.approx(-3.621071, abs=1e-6)
    assert build_small_model().filter([[1, 2, 2]])[0][0, 0] == pytest.approx(0.777778, abs=1e-6)
    assert build_small_model().posteriors([[1, 2, 2]])[0][0, 0] == pytest.approx(0.566732, abs=1e-6)
    assert_close(build_small_model().forecast([[0, 2]]).emissions[0][0, 0], [0.347794, 0.249559, 0.402647], atol=1e-6)


def test_forecasts_agree_with_enumeration():
    content = reference.draw_model_dict(np.random.default_rng(1), 3, 3, end=True)
    found = bw.HMM.from_dict(content).forecast([[2, 0], []], steps=2)
    opened = {key: value for key, value in content.items() if key != "end"}
    now, *later = (
        reference.solve_by_enumeration(
            opened, reference.compute_log_densities(content["emissions"][0], [2, 0] + [None] * k)
        )
        for k in range(3)
    )
    assert_close(found.states[0], [truth.gamma[-1] for truth in later])
    assert_close(found.end[0], [1 - np.exp(truth.score - now.score) for truth in later])
    assert_close(found.states[1, 0], content["start"])


def test_an_open_sequence_has_no_end_term():
    hmm = build_model([1], [[0.75]], build_categorical_dict([[1.0]]), end=[0.25])
    assert_close(hmm.score([[0, 0], [0, 0]], complete=[True, False]), np.log([0.75 * 0.25, 0.75]))


def test_forward_backward_for_study():
    content = reference.draw_model_dict(np.random.default_rng(2), 3, 3, end=True)
    logs = reference.compute_log_densities(content["emissions"][0], [0, 2, None, 1])
    found, truth = (
        bw.HMM.from_dict(content).forward_backward([0, 2, None, 1]),
        reference.solve_by_enumeration(content, logs),
    )
    assert_close(found.log_alpha[0], np.log(content["start"]) + logs[0])
    assert_close(found.log_beta[-1], np.log(content["end"]))
    assert_close(np.logaddexp.reduce(found.log_alpha + found.log_beta, 1), [truth.score] * 4)
    assert_close(found.gamma, truth.gamma)
    assert_close(found.xi.sum(0), truth.xi_sum)


FORMS = {
    "lists": [[0, 2, 1], [1]],
    "tuples from a generator": (each for each in [(0, 2, 1), (1,)]),
    "text": [" 0\t2  1 ", "1"],
    "arrays": [np.array([0, 2, 1], np.int8), np.array([1], np.uint64)],
    "columns": [np.array([[0], [2], [1]]), np.array([[1]])],
    "floats": [[0.0, 2.0, 1.0], [1.0]],
    "mixed": [[0, "2", 1.0], ["1"]],
    "arrow": pa.array([[9], [0, 2, 1], [1]], pa.large_list(pa.int16()))[1:],
    "chunked arrow": pa.chunked_array([[["0", "2", "1"]], [["1"]]]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data(form):
    truths = [
        reference.solve_by_enumeration(build_small_model().to_dict(), np.log(EMISSIONS).T[each]).score
        for each in ([0, 2, 1], [1])
    ]
    assert_close(build_small_model().score(FORMS[form]), truths)


def test_lengths_and_characters():
    assert_close(build_small_model().score(np.array([0, 2, 1]), lengths=[2, 1]), [-2.233992, -1.309333], atol=1e-6)
    assert_close(build_small_model().score(["02", "1"], tokens="chars"), [-2.233992, -1.309333], atol=1e-6)
    assert build_small_model().score(["00"])[0] == -np.inf  # not the symbol 0


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("0 1 2", {}, r"\[data\]"),
        (np.array([0, 1]), {}, "lengths="),
        (np.zeros((3, 2)), {}, "lengths="),
        ([0, 1], {}, "list or an array"),
        (np.array([0, 1]), {"lengths": [5]}, "add up to"),
        ([[[0, 1], [1, 2]]], {}, "takes 1 values"),
        ({"a": [0]}, {}, "collection of sequences"),
        ([[0]], {"token": "chars"}, "Did you mean 'tokens'"),
        ([[0]], {"order": "time"}, "DataFrame"),
    ],
)
def test_bad_data_is_refused_with_the_fix(data, options, message):
    with pytest.raises(bw.InputError, match=message):
        build_small_model().score(data, **options)


def test_results_do_not_depend_on_threads():
    hmm = build_sticky_model(8, 16)
    data = reference.sample_ragged_sequences(hmm, 3000, 300)
    assert np.array_equal(hmm.score(data, threads=1), hmm.score(data, threads=3))
    assert np.array_equal(
        hmm.expected_counts(data, threads=1).transitions, hmm.expected_counts(data, threads=3).transitions
    )


def test_samples_follow_the_model():
    sequences, paths = build_small_model().sample(20_000, 2, seed=1, with_states=True)
    joint = np.einsum("i,ia,ij,jb->iajb", CHAIN[0], EMISSIONS, CHAIN[1], EMISSIONS)
    (a, b), (i, j) = np.array(sequences).T, np.array(paths).T
    assert (
        stats.chisquare(np.bincount(np.ravel_multi_index((i, a, j, b), joint.shape)), 20_000 * joint.ravel()).pvalue
        > 1e-3
    )
    assert np.array_equal(sequences, build_small_model().sample(20_000, 2, seed=1))
    ending = build_model([1], [[0.75]], build_categorical_dict([[1.0]], ["a"]), end=[0.25]).sample(20_000, 100)
    assert np.mean([len(each) for each in ending]) == pytest.approx(4, rel=0.03) and ending[0][0] == "a"


def test_percentiles_rank_among_the_training_scores():
    data = reference.sample_ragged_sequences(build_sticky_model(), 9000, 40)
    hmm = bw.fit(data, states=3)
    each = hmm.score(data) / [len(sequence) for sequence in data]
    assert_close(hmm.percentile(data), 100 * stats.rankdata(each, "max") / len(data), atol=1.1)
    assert np.mean(hmm.percentile(data) < 1) == pytest.approx(0.01, abs=0.002)


def test_evaluation_beside_baselines():
    cycles = [[(first + t) % 4 for t in range(20)] for first in range(4)] * 50
    flat = build_model([1], [[1]], build_categorical_dict([[0.4, 0.3, 0.2, 0.1]]))
    hmm, unigram, bigram = flat.evaluate(cycles, train=cycles, top=(1, 3))
    assert hmm.perplexity == pytest.approx((0.4 * 0.3 * 0.2 * 0.1) ** -0.25) and hmm.accuracy == {1: 0.25, 3: 0.75}
    assert unigram.perplexity == pytest.approx(4, rel=1e-3) and unigram.accuracy[1] == pytest.approx(0.25)
    assert bigram.perplexity == pytest.approx(4 ** (1 / 20), rel=1e-2) and bigram.accuracy[1] == pytest.approx(
        19.25 / 20
    )
    assert build_small_model().evaluate([[0, 2]])[0].perplexity == pytest.approx(np.exp(2.233992 / 2), rel=1e-6)


def test_anomalies_in_hdfs_logs():
    hmm = bw.fit(read_shared_lines("hdfs_train.txt"), states=8, end=True)
    sequences, labels = zip(*(line.split(",") for line in read_shared_lines("hdfs_labelled.csv")[1:]), strict=True)
    each, odd = hmm.score(sequences) / [len(sequence.split()) for sequence in sequences], np.array(labels) == "1"
    area = stats.mannwhitneyu(each[~odd], each[odd]).statistic / odd.sum() / (~odd).sum()
    print(f"ROC AUC {area:.4f}")
    assert area >= 0.99


@pytest.mark.parametrize(
    "emission",
    [build_categorical_dict(EMISSIONS), {"family": "gaussian", "means": [[0], [2]], "variances": [[1], [1]]}],
)
def test_weights_change_no_result_about_a_sequence(emission):
    hmm, data = build_model(*CHAIN, emission), [[0, 2, 2], [1, 0], [2] * 5000]
    for method in (hmm.score, hmm.posteriors, hmm.filter, hmm.decode):
        for weighted, unweighted in zip(method(data, weight=[3, 0, 0]), method(data), strict=True):
            assert np.array_equal(weighted, unweighted)
    assert hmm.expected_counts(data, weight=[3, 0, 0]).occupancy.sum() == pytest.approx(9)


def test_forecast_in_memory_ranks_the_top_symbols():
    forecast = build_small_model().forecast([[0, 2]], top=2)
    assert forecast.top_symbols[0].tolist() == [[[2, 0]]]
    assert_close(forecast.top_probabilities[0], [[[0.402647, 0.347794]]], atol=1e-6)
