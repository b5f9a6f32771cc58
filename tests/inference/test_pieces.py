"""The E-step on pieces of a sequence equals the textbook recursions on the whole sequence."""

from functools import reduce
from operator import add

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import spark_bw as bw
from spark_bw.data.block import Block
from spark_bw.data.channel import Symbols
from spark_bw.inference import pieces
from tests.reference import (
    assert_close,
    build_categorical_dict,
    build_model_dict,
    build_sticky_model,
    compute_log_densities,
    draw_model_dict,
    solve_by_recursion,
)

EMISSION = build_categorical_dict([[0.9, 0.1], [0.1, 0.9]])
WEAK_EMISSION = build_categorical_dict([[0.51, 0.49], [0.49, 0.51]])
WEIGHT = 2.5


def build_block(steps):
    symbols = Symbols.from_values(np.asarray(steps))
    return Block(np.array([0, len(steps)]), (symbols,), np.array([WEIGHT]), np.zeros(1, bool), np.zeros(1, np.int64))


def compute_counts_in_pieces(content, sequence, splits):
    model, blocks = bw.HMM.from_dict(content).parameters, list(map(build_block, np.split(sequence, splits)))
    transfers = [pieces.compute_transfer(block, model, piece_count=1000) for block in blocks]
    if not (boundaries := pieces.connect_pieces(transfers, model, is_open=False)):
        return None
    return reduce(add, (pieces.compute_piece_counts(b, model, v) for b, v in zip(blocks, boundaries, strict=True)))


def assert_pieces_match_reference(content, sequence, splits, may_refuse=False):
    counts = compute_counts_in_pieces(content, sequence, splits)
    expected = solve_by_recursion(content, compute_log_densities(content["emissions"][0], sequence))
    if expected.score == -np.inf:
        assert counts is None
        return
    if may_refuse:
        assume(counts is not None)
    assert_close(counts.log_likelihood, WEIGHT * expected.score, rtol=1e-12)
    assert_close(counts.start, WEIGHT * expected.gamma[0])
    assert_close(counts.end, WEIGHT * expected.gamma[-1])
    assert_close(counts.transitions, WEIGHT * expected.xi_sum)
    symbol_count = len(content["emissions"][0]["symbols"])
    emission_counts = counts.emissions[0].to_dense(symbol_count)[:, :-1]
    assert_close(emission_counts, WEIGHT * expected.gamma.T @ np.eye(symbol_count)[sequence])


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.integers(1, 5), st.booleans(), st.booleans(), st.sampled_from([5, 300]))
def test_random_models_and_splits_match_reference(seed, states, has_end, is_extreme, length):
    rng = np.random.default_rng(seed)
    splits = np.unique(rng.integers(1, length, 3))
    with np.errstate(invalid="ignore"):
        assert_pieces_match_reference(
            draw_model_dict(rng, states, 3, has_end, is_extreme), rng.integers(3, size=length), splits, is_extreme
        )


@pytest.mark.parametrize(
    "transitions", [[[0.9999, 0.0001], [0.0002, 0.9998]], [[0, 1], [1, 0]], [[0.999, 0.001], [0, 1]], [[1, 0], [0, 1]]]
)
def test_chains_that_do_not_mix_match_reference(transitions):
    sequence = np.random.default_rng(0).integers(2, size=1500)
    assert_pieces_match_reference(build_model_dict([0.3, 0.7], transitions, WEAK_EMISSION), sequence, [500, 1000])


@pytest.mark.parametrize("splits", [[200], [400], [390, 410, 1100]])
def test_state_that_underflows_at_a_boundary_is_recovered(splits):
    model = build_model_dict([1, 0], [[0.99, 0.01], [0, 1]], EMISSION)
    assert_pieces_match_reference(model, np.repeat([1, 0], [400, 1200]), splits)


def test_boundary_vector_that_would_underflow_is_refused():
    """Both states are equally probable, but α at the boundary favours one by a factor of 9 ** 400."""
    model = build_model_dict([0.5, 0.5], np.eye(2), EMISSION)
    assert compute_counts_in_pieces(model, np.repeat([1, 0], 400), [400]) is None


def test_mixing_chain_has_a_transfer_of_rank_one():
    block = build_block(np.random.default_rng(0).integers(6, size=100_000))
    left, right = pieces.compute_transfer(block, build_sticky_model().parameters, piece_count=2)
    assert (left.shape, right.shape) == ((3, 1), (1, 3))


def test_full_transfer_is_computed_only_if_there_are_enough_pieces():
    model = bw.HMM.from_dict(build_model_dict([0.5, 0.5], np.eye(2), EMISSION)).parameters
    block = build_block([0, 1] * 2000)
    assert pieces.compute_transfer(block, model, piece_count=15) is None
    assert pieces.compute_transfer(block, model, piece_count=16).left.shape == (2, 2)
