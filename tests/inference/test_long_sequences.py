"""Sequences that are split into windows."""

import tracemalloc

import numpy as np
import pytest

import spark_bw as bw
from spark_bw.inference import forward, lane_plan, viterbi
from tests.reference import (
    assert_close,
    assert_matches_reference,
    build_categorical_dict,
    build_model_dict,
    build_sticky_model,
    draw_model_dict,
    solve_by_recursion,
)


@pytest.mark.parametrize(("states", "has_end"), [(2, False), (3, True), (9, False)])
def test_windowed_inference_matches_reference(states, has_end):
    rng = np.random.default_rng(states)
    sequences = [rng.integers(4, size=length).tolist() for length in (9000, 3072, 2049, 7)]
    assert_matches_reference(draw_model_dict(rng, states, 4, has_end), sequences, solve_by_recursion, atol=1e-9)


def test_slowly_mixing_chain_matches_reference():
    model = build_model_dict(
        [0.5, 0.5], [[0.9999, 0.0001], [0.0002, 0.9998]], build_categorical_dict([[0.51, 0.49], [0.49, 0.51]])
    )
    assert_matches_reference(
        model, [np.random.default_rng(0).integers(2, size=40_000).tolist()], solve_by_recursion, atol=1e-9
    )


def test_periodic_chain_matches_reference():
    model = build_model_dict([0.3, 0.7], [[0, 1], [1, 0]], build_categorical_dict([[0.501, 0.499], [0.499, 0.501]]))
    assert_matches_reference(
        model, [np.random.default_rng(0).integers(2, size=40_000).tolist()], solve_by_recursion, atol=1e-9
    )


def test_impossible_long_sequence_matches_reference():
    model = build_model_dict(
        [0.5, 0.5], [[0.5, 0.5], [0.5, 0.5]], build_categorical_dict([[0.5, 0.5, 0], [0.2, 0.8, 0]])
    )
    with np.errstate(invalid="ignore"):
        assert_matches_reference(model, [[0, 1] * 2000 + [2] + [1] * 2000, [0] * 5000], solve_by_recursion, atol=1e-9)


def test_windowed_gaussian_inference_and_forecast_are_correct():
    model = build_model_dict(
        [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], {"family": "gaussian", "means": [[0], [2]], "variances": [[1], [3]]}
    )
    sequence = np.random.default_rng(0).normal(1, 2, (6000, 1))
    assert_matches_reference(model, [sequence], solve_by_recursion, atol=1e-9)
    hmm = bw.HMM.from_dict(model)
    assert_close(hmm.forecast([sequence]).states[0, 0], hmm.filter([sequence])[0][-1] @ hmm.transitions)


@pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")
def test_peak_memory_is_far_below_length_times_states():
    hmm, sequence = build_sticky_model(16, 16), np.random.default_rng(0).integers(16, size=4_000_000, dtype=np.uint8)
    for data in (sequence[:5000], sequence):  # the first iteration compiles the kernels
        tracemalloc.start()
        bw.fit([data], init=hmm, plain=True, max_iter=1), hmm.decode([data]), hmm.forecast([data])
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < len(sequence) * 16 * 8 / 10


def test_incorrect_boundary_estimates_are_recomputed(monkeypatch):
    monkeypatch.setattr(forward.WindowBoundaries, "estimate_from_tails", lambda boundaries: True)
    rng = np.random.default_rng(0)
    assert_matches_reference(
        draw_model_dict(rng, 3, 4), [rng.integers(4, size=5000).tolist()], solve_by_recursion, atol=1e-9
    )


def test_incorrect_viterbi_estimates_are_recomputed(monkeypatch):
    monkeypatch.setattr(viterbi, "estimate_boundaries", lambda *_: True)
    monkeypatch.setattr(viterbi, "HEAD_STEPS", 1)
    rng = np.random.default_rng(1)
    model = build_model_dict(
        [0.5, 0.5], [[0.99, 0.01], [0.02, 0.98]], {"family": "gaussian", "means": [[0], [0.3]], "variances": [[1], [1]]}
    )
    assert_matches_reference(model, [rng.normal(0.15, 1, (9000, 1))], solve_by_recursion, atol=1e-9)


@pytest.mark.parametrize("family", ["categorical", "gaussian"])
def test_one_sequence_on_threads_matches_reference_and_one_thread(monkeypatch, family):
    monkeypatch.setattr(lane_plan, "SHARD_CELLS", 1000)
    monkeypatch.setattr(lane_plan, "WINDOW_STEPS", 128)
    rng = np.random.default_rng(2)
    model, sequence = draw_model_dict(rng, 3, 4), rng.integers(4, size=7000)
    if family == "gaussian":
        model["emissions"] = [{"family": family, "means": [[0], [1], [3]], "variances": [[1], [2], [1]]}]
        sequence = rng.normal(1, 2, (7000, 1))
    assert_matches_reference(model, [sequence.tolist()], solve_by_recursion, atol=1e-9)
    hmm = bw.HMM.from_dict(model)
    one, many = (bw.fit([sequence], init=hmm, plain=True, max_iter=2, tol=0, threads=count) for count in (1, 3))
    assert one.to_dict() | {"training": None} == many.to_dict() | {"training": None}


def test_ties_between_paths_break_alike_whatever_the_neighbours():
    emission = build_categorical_dict([[0.6, 0.3, 0.1], [0.1, 0.3, 0.6]])
    hmm = bw.HMM.from_dict(build_model_dict([0.5, 0.5], [[0.7, 0.3], [0.3, 0.7]], emission))
    rng = np.random.default_rng(0)
    sequences = [rng.integers(3, size=length) for length in [3000] * 17 + [40_000, 2048, 5]]
    for sequence, path in zip(sequences, hmm.decode(sequences), strict=True):
        assert np.array_equal(path, hmm.decode([sequence])[0])
