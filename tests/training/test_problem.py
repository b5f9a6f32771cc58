"""The template model: its topology, its constraints and its vocabulary."""

import numpy as np
import pytest

import spark_bw as bw
from tests.corpora import read_shared_lines
from tests.reference import CHAIN, EMISSIONS, assert_close, build_categorical_dict, build_model, build_small_model

pytestmark = pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")


def test_topology_sets_structural_zeros():
    data = [[0] * a + [1] * b + [2] * c for a, b, c in np.random.default_rng(0).integers(2, 9, (50, 3))]
    hmm = bw.fit(data, states=3, topology="left-to-right", end=True)
    assert hmm.start.tolist() == [1, 0, 0] and np.array_equal(hmm.transitions > 0, [[1, 1, 0], [0, 1, 1], [0, 0, 1]])
    assert hmm.decode(data)[0].tolist() == data[0]
    banded = bw.fit(data, states=5, topology="banded:1", restarts=2)
    assert np.array_equal(banded.transitions > 0, abs(np.arange(5) - np.arange(5)[:, None]) <= 1)


def test_dwell_gives_long_segments_on_a_genome():
    genome = ["".join(read_shared_lines("ecoli_536.fna.gz")[1:])]
    hmm = bw.fit(genome, states=3, tokens="dna", dwell=5000)
    lengths = np.diff(np.flatnonzero(np.diff(hmm.decode(genome)[0])))
    print(f"{len(lengths)} segments, mean {lengths.mean():.0f}, median {np.median(lengths):.0f}")
    assert np.diag(hmm.transitions).min() >= 1 - 1 / 5000 and len(lengths) > 50 and np.median(lengths) > 1000


def test_end_with_frozen_transitions_is_refused():
    with pytest.raises(bw.InputError, match="frozen"):
        bw.fit([[0, 1]], init=build_small_model(), end=True, freeze="transitions")


def test_each_distinct_integer_gets_one_column(fit):
    hmm = fit([[7, 200000, -1], [-1, 7]], states=2, max_iter=2)
    assert hmm.emissions[0].symbols == [-1, 7, 200000] and hmm.emissions[0].probabilities.shape == (2, 3)


def test_rare_symbols_count_as_unknown():
    data = [["a"] * 6 + ["b"] * 2 + ["c", "d"]]
    assert bw.fit(data, states=1, max_symbols=1).emissions[0].symbols == ["a"]
    emission = bw.fit(data, states=1, min_count=2, plain=True).emissions[0]
    assert emission.symbols == ["a", "b"] and emission.unknown_symbols == 2
    assert_close(emission.masses, [[0.6, 0.2, 0.2]])


def test_new_symbols_extend_the_vocabulary_of_the_initial_model():
    hmm = bw.fit([[0, 1, "new", 2]] * 10, init=build_model(*CHAIN, build_categorical_dict(EMISSIONS)))
    assert hmm.emissions[0].symbols == [0, 1, 2, "new"] and hmm.emissions[0].probabilities[:, 3].max() > 0.2


def test_frequent_new_symbol_evicts_the_rarest_from_a_full_vocabulary():
    initial = bw.fit([["a", "a", "b", "b", "c", "d"]] * 10, states=1, max_symbols=3)
    retrained = bw.fit([["a", "a", "b", "b", "z", "z", "z", "c"]] * 10, init=initial, max_symbols=3, smoothing=0)
    assert retrained.emissions[0].symbols == ["a", "b", "z"]
    assert_close(retrained.emissions[0].masses, [[2 / 8, 2 / 8, 3 / 8, 1 / 8]])


def test_frozen_emissions_count_new_symbols_as_unknown():
    initial = bw.fit(["a b a c"] * 5, states=2)
    retrained = bw.fit(["a z a b"] * 5, init=initial, freeze="emissions")
    assert np.array_equal(retrained.emissions[0].masses, initial.emissions[0].masses)


@pytest.mark.parametrize(("start", "transitions"), [([0, 1], CHAIN[1]), (CHAIN[0], [[0.5, 0.5], [1, 0]])])
def test_topology_that_contradicts_the_initial_model_is_refused(start, transitions):
    initial = build_model(start, transitions, build_categorical_dict(EMISSIONS))
    with pytest.raises(bw.InputError, match="--topology left-to-right forbids"):
        bw.fit([[0, 1]], init=initial, topology="left-to-right")
