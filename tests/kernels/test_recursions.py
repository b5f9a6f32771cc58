"""The SIMD recursions against the reference implementations, for every panel size and code size."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spark_bw as bw
from tests.corpora import ROOT
from tests.reference import (
    assert_close,
    assert_matches_reference,
    draw_model_dict,
    solve_by_enumeration,
    solve_by_recursion,
)


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.integers(1, 4), st.booleans(), st.booleans())
def test_inference_matches_path_enumeration(seed, states, has_end, extreme_values):
    rng = np.random.default_rng(seed)
    sequences = [[[0, 1, 2, 0, 1, 2, None][k] for k in rng.integers(7, size=rng.integers(1, 5))] for _ in range(3)]
    assert_matches_reference(draw_model_dict(rng, states, 3, has_end, extreme_values), sequences, solve_by_enumeration)


@pytest.mark.parametrize("states", [2, 3, 4, 5, 6, 7, 8, 9, 17, 33])
@pytest.mark.parametrize("extreme_values", [False, True])
def test_every_panel_size_matches_reference_on_ragged_sequences(states, extreme_values):
    rng = np.random.default_rng(states)
    lengths = [1, 2, 15, 16, 17, 31, 32, 33, 48, *rng.integers(1, 70, 10)]
    sequences = [rng.integers(5, size=length).tolist() for length in lengths]
    with np.errstate(invalid="ignore"):
        assert_matches_reference(
            draw_model_dict(rng, states, 5, states % 2 == 1, extreme_values), sequences, solve_by_recursion
        )


@pytest.mark.parametrize("symbol_count", [300, 70_000])
def test_16_and_32_bit_codes_give_correct_scores_and_counts(symbol_count):
    rng = np.random.default_rng(symbol_count)
    hmm = bw.HMM.from_dict(draw_model_dict(rng, 1, symbol_count))
    data = np.append(np.arange(symbol_count), rng.integers(symbol_count, size=1000))
    assert_close(
        hmm.score([data, data[:9]]), [np.log(hmm.emissions[0].probabilities[0, x]).sum() for x in (data, data[:9])]
    )
    assert_close(hmm.expected_counts([data]).emissions[0][0], np.bincount(data))


@pytest.mark.parametrize("bandwidth", [1, 5])
def test_banded_transitions_match_reference(bandwidth):
    rng, states = np.random.default_rng(0), 50
    model = draw_model_dict(rng, states, 4)
    band = np.array(model["transitions"]) * (abs(np.arange(states) - np.arange(states)[:, None]) <= bandwidth)
    model["transitions"] = (band / band.sum(1, keepdims=True)).tolist()
    assert_matches_reference(
        model, [rng.integers(4, size=length).tolist() for length in (40, 25, 3)], solve_by_recursion
    )


def test_kernels_restore_the_flush_to_zero_flag():
    bw.HMM.from_dict(draw_model_dict(np.random.default_rng(0), 2, 2)).posteriors([[0, 1]])
    assert np.float64(1e-300) * 1e-20 > 0


@pytest.mark.cluster
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="compiles for another x86 CPU")
def test_kernels_without_avx512_match_reference():
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"}
    name = test_every_panel_size_matches_reference_on_ragged_sequences.__name__
    test_ids = [f"{__file__}::{name}[True-{states}]" for states in (3, 17)]
    subprocess.run([sys.executable, "-m", "pytest", "-n", "0", *test_ids], env=environment, cwd=ROOT, check=True)
