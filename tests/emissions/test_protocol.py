"""Custom families, domain checks, and models whose channels have different families."""

import runpy

import numpy as np
import pytest

import spark_bw as bw
from tests.corpora import ROOT
from tests.emissions.cases import CASES
from tests.reference import (
    CHAIN,
    assert_close,
    assert_matches_reference,
    build_model,
    compute_log_densities,
    solve_by_recursion,
)

pytestmark = pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")


@pytest.fixture
def exponential_family():
    """Registers the example's family from a module that executors cannot import."""
    runpy.run_path(str(ROOT / "examples" / "exponential_family.py"))


def test_custom_family_trains_and_loads(fit, exponential_family):
    sequences = [np.random.default_rng(seed).exponential(np.repeat([1, 30, 1, 30], 25)) for seed in range(30)]
    hmm = bw.HMM.from_dict(fit(sequences, states=2, emissions="exponential", restarts=3).to_dict())
    assert_close(hmm.emissions[0].means[:, 0], [1, 30], 0.1)


def test_custom_family_rejects_a_ragged_array_by_name(exponential_family):
    with pytest.raises(bw.InputError, match=r"'means' must hold .* rows of equal length"):
        build_model(*CHAIN, {"family": "exponential", "means": [[1], [2, 3]]})


@pytest.mark.parametrize(
    ("family", "value"),
    [
        ("gaussian", np.inf),
        ("gaussian", -1e155),
        ("poisson", -1),
        ("poisson", 0.5),
        ("bernoulli", 2),
        ("gaussian", "x"),
    ],
)
def test_invalid_value_is_rejected_with_its_sequence_and_step(family, value):
    with pytest.raises(bw.InputError, match=r"index 1: at step 2"):
        bw.fit([[0, 1], [1, 0, value]], states=2, emissions=family)


def test_channels_of_different_families_are_independent_given_the_state():
    channels = {"categorical": 0, "gaussian-full": slice(1, 4), "poisson": slice(4, 6)}  # each one's columns
    hmm = build_model(*CHAIN, *(CASES[family].entry for family in channels))
    is_missing = np.random.default_rng(0).random((30, 6)) < 0.1
    sequences = [np.where(is_missing, None, sequence) for sequence in hmm.sample(60, 30)]
    log_densities = [
        sum(compute_log_densities(CASES[family].entry, sequence[:, columns]) for family, columns in channels.items())
        for sequence in sequences[:4]
    ]
    assert_matches_reference(hmm.to_dict(), sequences[:4], solve_by_recursion, log_densities)
    trained = bw.fit(sequences, states=2, value=["0", "1..3:gaussian-full", "4,5:poisson"], restarts=3)
    assert list(map(type, trained.emissions)) == list(map(type, hmm.emissions))
    assert trained.score(sequences).sum() > hmm.score(sequences).sum()
